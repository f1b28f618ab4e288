"""Runs the roles as processes on this machine."""
