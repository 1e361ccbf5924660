"""Priors, posterior sampling, and what residuals tell of the noise and of the model."""
