"""`select`: check the input, join a source to a strategy, and forecast what the batch buys."""
