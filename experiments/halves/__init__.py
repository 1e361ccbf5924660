"""Experiments on "On Ensembles, I-Optimality, and Active Learning" (Journal of Statistical Theory
and Practice 15:66, 2021)."""
