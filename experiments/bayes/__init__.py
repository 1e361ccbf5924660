"""Experiments on selection under a whole posterior."""
