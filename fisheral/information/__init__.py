"""Design criteria, and how a pick changes every candidate's gain under them."""
