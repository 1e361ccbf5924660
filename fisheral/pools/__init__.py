"""The candidate pool as a search sees it: rows read in chunks, and which may be picked."""
