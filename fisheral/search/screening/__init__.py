"""Exact greedy selection on a large pool, without reading the pool for each pick."""
