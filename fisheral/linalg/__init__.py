"""Dense linear algebra, written once for NumPy and JAX. Nothing here knows a design."""
