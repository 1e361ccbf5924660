"""Speed beside the fastest peers, as ratios in one run."""
