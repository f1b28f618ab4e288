"""Fits a checkpoint of an earlier release to today's networks, so that it acts and trains as it did."""

from distrl.saving.checkpoints import Checkpoint


def upgraded(checkpoint: Checkpoint, blank: Checkpoint) -> Checkpoint:
    """`blank` is one of an untrained policy with today's settings."""
    return checkpoint
