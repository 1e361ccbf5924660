"""Posteriors as sources: NUTS, its draws, and Gaussian processes."""
