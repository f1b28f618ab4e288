"""Writes a run's Kubernetes manifests, and fetches its results."""
