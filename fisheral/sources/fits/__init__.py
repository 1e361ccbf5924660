"""A parametric model at a point estimate, and the search for that estimate."""
