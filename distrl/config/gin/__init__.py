"""Reads gin files, checks them, and gives their bindings to gin."""
