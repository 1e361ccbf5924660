"""The rules that choose a batch."""
