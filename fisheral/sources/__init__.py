"""What is known so far, and what each candidate would add to it."""
