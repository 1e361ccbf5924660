"""Exact designs under constraints, and a bound on how much better any batch could be.

`plan.plan` is the entry point of every search that minimises a criterion.
"""
