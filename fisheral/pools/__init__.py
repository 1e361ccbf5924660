"""A pool's information rows, read in chunks, and which of its candidates may be picked."""
