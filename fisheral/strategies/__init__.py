"""The rules that choose a batch, one to a file."""
