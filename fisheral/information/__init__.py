"""Design criteria, and how adding or removing a candidate changes all gains under them."""
