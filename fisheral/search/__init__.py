"""Greedy selection and Fedorov exchange over a pool of candidates.

The searches see only a `problem.DesignProblem`, and never a model. All of them run the one loop of
`sweep.py` on a shortlist of the pool: `greedy.py` builds a batch and `exchange.py` improves it.
`screening` and `lazy.py` prove that a shortlist's picks are those of the whole pool, and `planning`
tries several starts and bounds a batch's efficiency.
"""
