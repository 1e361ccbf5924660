"""A user's function as a checked, differentiable model of a flat parameter vector."""
