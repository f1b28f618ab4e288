"""Command-line entry points and the local supervisor."""
