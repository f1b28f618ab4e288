"""Passes Python objects, and what a script has changed in its modules, to the roles."""
