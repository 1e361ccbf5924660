"""Batches under constraints, and the bound on how much better any batch could be."""
