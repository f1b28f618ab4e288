"""Types, protocols and settings that every other package shares."""
