"""Logged steps, from recordings, tables and Minari, as a learner's items."""
