"""Fits a checkpoint of an earlier release to today's networks, so that it acts and trains as it did."""

import dataclasses

import numpy as np

from distrl.core.types import Weights
from distrl.learning import rewards
from distrl.networks.normalizer import IS_NORMALIZED, IS_OLD, REACH
from distrl.saving.checkpoints import Checkpoint


def upgraded(checkpoint: Checkpoint, blank: Checkpoint) -> Checkpoint:
    """`blank` is one of an untrained policy with today's settings. What does not fit that is left for the caller."""
    if checkpoint.format > 2:
        return checkpoint
    state = _reward_state(checkpoint, blank) | checkpoint.state
    if checkpoint.format == 1:
        state = _observation_state(checkpoint, blank) | state
    return dataclasses.replace(checkpoint, state=state, weights=upgraded_weights(checkpoint, blank.weights))


def upgraded_weights(checkpoint: Checkpoint, blank: Weights) -> Weights:
    """Format 1 has no unit of rewards, and does not normalise whole numbers. In format 2, Dreamer has no unit."""
    if checkpoint.format > 2:
        return checkpoint.weights
    added = {name: blank[name] for name in (rewards.UNIT, rewards.OFFSET) if name in blank}
    if "train_step" in blank:  # Before format 3, a stock agent did not publish it.
        added["train_step"] = np.array(checkpoint.clock.train_steps, np.float32)
    if checkpoint.format == 2:
        return added | checkpoint.weights
    if "warming_up" in blank:  # The earliest files of DQN lack it.
        added["warming_up"] = np.array(not checkpoint.clock.train_steps, np.float32)
    for path in _whole_number_fields(blank):
        added |= {name: blank[name] for name in (f"{path}/mean", f"{path}/std")}
        added[f"{path}/{IS_NORMALIZED}"] = np.zeros((), np.float32)
    return added | checkpoint.weights


def _whole_number_fields(weights: Weights) -> list[str]:
    return [name.rpartition("/")[0] for name in weights if name.endswith(f"/{IS_NORMALIZED}")]


def _observation_state(checkpoint: Checkpoint, blank: Checkpoint) -> Weights:
    added: Weights = {}
    for path in _whole_number_fields(blank.weights):
        names = [f"moments/{path}/{part}" for part in ("count", "mean", "variance")]
        added |= {name: blank.state[name] for name in names if name in blank.state}
    for name in blank.state:
        field, _, part = name.rpartition("/")
        if part == IS_OLD and (f"{field}/count" in checkpoint.state or f"{field}/count" in added):
            added[name] = np.array(True)
            added[f"{field}/{REACH}"] = blank.state[f"{field}/{REACH}"]
    return added


def _reward_state(checkpoint: Checkpoint, blank: Checkpoint) -> Weights:
    added = {name: array for name, array in blank.state.items() if name.startswith("rewards/")}
    has_learned = checkpoint.clock.train_steps or checkpoint.origin or checkpoint.frozen  # In a unit of 1.
    if has_learned and rewards.PATIENCE in added:
        added[rewards.PATIENCE] = np.array(rewards.FIRST_PATIENCE)
    return added
