"""Starts a run's roles: on this machine, in containers, or on Kubernetes."""
