"""The main loops of the four processes."""
