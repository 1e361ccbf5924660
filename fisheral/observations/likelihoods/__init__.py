"""How a label is distributed, given the model's output."""
