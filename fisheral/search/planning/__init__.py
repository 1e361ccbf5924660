"""Exact designs under constraints, and a bound on how much better any batch could be.

`plan.plan` is the entry point. It works on a `problem.DesignProblem`, so that the same searches
serve parametric models and Gaussian processes.
"""
