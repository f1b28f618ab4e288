"""Checks that an algorithm keeps the data contract. Each runs in this process, and raises `AssertionError`."""

from distrl.testing.checks import check_algorithm, check_boundaries, check_masks, check_resumption

__all__ = ["check_algorithm", "check_boundaries", "check_masks", "check_resumption"]
