"""Batches under constraints, and the proof of how good a batch is."""
