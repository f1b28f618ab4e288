"""The replay role: serves the tables, keeps the run's status, snapshots experience, and leaves last."""
