"""Logged steps, from recordings and from Minari, as a learner's items."""
