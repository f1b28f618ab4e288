"""Gives a PPO or SAC policy the actor of one that learned from a dataset. Its critics start afresh."""

import dataclasses
import itertools
from typing import Any

from distrl.config.history import FlatSettings
from distrl.config.run_spec import PolicySpec
from distrl.core import nests
from distrl.learning.training import with_prefix
from distrl.saving.checkpoints import Checkpoint

_OFFLINE = ("BC", "IQL")


def can_take_actor(policy: Any, checkpoint: Checkpoint) -> bool:
    return checkpoint.algorithm in _OFFLINE and hasattr(policy, "actor_from")


def with_actor(blank: Checkpoint, policy: Any, source: Checkpoint) -> Checkpoint:
    """`blank` with the source's actor and statistics. Whether that fits is left for the caller."""
    actor = policy.actor_from(with_prefix(source.weights, "actor/"))
    state = blank.state | {f"weights/{name}": array for name, array in actor.items()}
    return dataclasses.replace(blank, state=state | with_prefix(source.state, "moments/observation"))


def settings_needed(spec: PolicySpec, blank: Checkpoint, source: Checkpoint) -> list[str]:
    """The bindings without which the same weights would act in another way."""
    ours, theirs = (_by_field(one) for one in (blank, source))
    needed = {field: text for field, text in theirs.items() if ours.get(field, text) != text}
    if needed.get("normalize_observations") == "'on'":
        needed["normalize_observations"] = "'running'"
    algorithm, is_continuous = spec.algorithm, not all(x.categorical for x in nests.leaves(spec.policy.spaces.action))
    if is_continuous and not getattr(algorithm, "bounded_mean", True):
        needed["bounded_mean"] = "True"
    if getattr(algorithm, "recurrent_core", None) or getattr(algorithm, "lstm_size", None):
        needed["recurrent_core"] = "None"
    return [f"{blank.algorithm}.{field} = {text}" for field, text in needed.items()]


def _by_field(checkpoint: Checkpoint) -> FlatSettings:
    layers = itertools.takewhile(checkpoint.weights.__contains__, (f"actor/{i}/bias" for i in itertools.count()))
    sizes = [len(checkpoint.weights[name]) for name in layers]
    return {key.partition(".")[2]: text for key, text in (checkpoint.meaning or {}).items()} | {
        "hidden_sizes": str(sizes)
    }
