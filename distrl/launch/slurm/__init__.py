"""Writes a run's Slurm batch script, and runs the roles on each of its nodes."""
