"""Demos, examples and benchmarks. They use fisheral's public names only."""
