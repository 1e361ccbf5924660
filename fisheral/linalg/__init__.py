"""Dense linear algebra, mostly written once for both NumPy and JAX.

The design criteria and the searches are built on it, but nothing here refers to them.
"""
