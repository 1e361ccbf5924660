"""Greedy selection and Fedorov exchange over a pool of candidates.

The searches see only a criterion, an information factor and the candidates' rows, and never a
model. `greedy.greedy` builds a batch, `exchange.refine` improves it, and `planning` adds
constraints and a bound on its efficiency.
"""
