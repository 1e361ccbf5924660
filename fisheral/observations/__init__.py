"""What one label would tell: likelihoods, and the information rows of a table of candidates."""
