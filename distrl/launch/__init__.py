"""Starts a run's roles: on this machine, in containers, on Kubernetes or on Slurm."""
