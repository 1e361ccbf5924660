"""Design criteria, and the information states that follow all gains as a design changes."""
