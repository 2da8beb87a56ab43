"""What the tests train, and the plain loop that says what must come out."""
