"""Migrations of stored formats: what an earlier release has stored acts, trains and compares as it did."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from distrl.config.gin.statements import Binding
from distrl.config.history import flat_settings, setting_differences, stored_bindings
from distrl.core.compare import Difference
from distrl.core.types import Weights
from distrl.learning import rewards
from distrl.networks.normalizer import IS_NORMALIZED, IS_OLD, REACH
from distrl.saving.checkpoints import Checkpoint

_MEANINGFUL_IN_FORMAT_1 = re.compile(r"\.\w*(activation\w*|observation_statistics)$|^(CNN|Attention|KerasEncoder)\b")
_NEW_DEFAULTS = [Difference("Experiment.eval_max_episode_steps", "None", "30000")]  # Since format 3, and before it.


def upgraded(checkpoint: Checkpoint, blank: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with the arrays that its format lacks.

    `blank` is that of an untrained policy under the present settings. The caller checks that the two fit.
    """
    if checkpoint.format > 2:
        return checkpoint
    state = _reward_state(checkpoint, blank) | checkpoint.state
    if checkpoint.format == 1:
        state = _observation_state(checkpoint, blank) | state
    return dataclasses.replace(checkpoint, state=state, weights=upgraded_weights(checkpoint, blank.weights))


def upgraded_weights(checkpoint: Checkpoint, blank: Weights) -> Weights:
    """Returns the checkpoint's weights with those that its format lacks.

    Format 1 has no unit of rewards, and does not normalise whole numbers. In format 2, Dreamer has no unit.
    """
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


def changed_meaning_in_config(bindings: Iterable[Binding], path: Path) -> list[Difference]:
    """Returns the settings that would give another meaning to a checkpoint of format 1, which does not store them.

    The config of its run does, where that has one algorithm. `path` is the checkpoint, or a folder that it is in.
    """
    root = next((folder for folder in (path, *path.parents[:4]) if (folder / "config.gin").is_file()), path)
    ours = flat_settings(bindings)
    theirs = flat_settings(stored_bindings(root))
    if any(side.get("Policies.algorithms", "None") not in ("None", "{}") for side in (ours, theirs)):
        return []
    keys = [key for key in ours.keys() & theirs.keys() if _MEANINGFUL_IN_FORMAT_1.search(key)]
    return [one for one in setting_differences(ours, theirs) if one.key in keys]


def without_new_defaults(changed: list[Difference]) -> list[Difference]:
    """Returns the changes from a config before format 3, less those that are only a new default."""
    return [one for one in changed if one not in _NEW_DEFAULTS]


def _whole_number_fields(weights: Weights) -> list[str]:
    return [name.rpartition("/")[0] for name in weights if name.endswith(f"/{IS_NORMALIZED}")]


def _observation_state(checkpoint: Checkpoint, blank: Checkpoint) -> Weights:
    """Returns the observation statistics that format 1 lacks, marked so that they work as they did then."""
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
    """Returns the state of the rewards' unit, for a checkpoint that has none."""
    added = {name: array for name, array in blank.state.items() if name.startswith("rewards/")}
    has_learned = checkpoint.clock.train_steps or checkpoint.origin or checkpoint.frozen  # In a unit of 1.
    if has_learned and rewards.PATIENCE in added:
        added[rewards.PATIENCE] = np.array(rewards.FIRST_PATIENCE)
    return added
