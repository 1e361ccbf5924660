"""Neural networks as sources: half-sample ensembles and linearised networks."""
