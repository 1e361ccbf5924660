"""Exact greedy selection on a large pool, without reading the whole pool for each pick.

`speculation` drives the search, `cached_scores` rules out candidates by a bound, `verification`
checks the others, and `schedule` weighs the costs of those steps.
"""
