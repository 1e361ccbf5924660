"""Greedy selection and Fedorov exchange on a pool. Nothing here knows a model."""
