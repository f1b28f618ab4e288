"""Measurements that are too slow or too noisy to be tests. Run one with `python -m benchmarks.NAME`."""
