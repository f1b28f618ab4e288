"""The libraries that train networks, each behind the same interface."""
