"""Heartbeats, the run's status, and metrics."""
