"""The memory and the disk that a replay server needs on Kubernetes."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from distrl.core.errors import ConfigError
from distrl.launch.k8s_config import warn
from distrl.launch.manifests import REPLAY_MEMORY

if TYPE_CHECKING:
    from distrl.config.run_spec import PolicySpec, RunSpec

_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_GIB = _UNITS["Gi"]
_EMPTY_SERVER_BYTES = _GIB  # It measures 500 MB after a restore. The rest is for weights, messages and probes.
_SNAPSHOTS_AT_ONCE = 3
_LARGE_REQUEST = 8 * _GIB  # More than a small node has free.


def check_flags(volume_size: str, memory: str | None) -> None:
    _bytes("volume_size", volume_size)
    if memory is not None and _bytes("replay_memory", memory) < _EMPTY_SERVER_BYTES:
        raise ConfigError(f"--replay_memory is {memory}, but a server needs {_gib(_EMPTY_SERVER_BYTES)} or more.")


def replay_memory(run_spec: "RunSpec | None", given: str | None) -> str:
    """What each server requests. A pod that outgrows its request is the first to be evicted."""
    if given is not None:
        return given
    if run_spec is None:
        warn(
            f"replay's size is unknown without the env, so each server requests {REPLAY_MEMORY}. "
            "For large observations or a large capacity, set --replay_memory, such as --replay_memory=16Gi."
        )
        return REPLAY_MEMORY
    needed = _EMPTY_SERVER_BYTES + _table_bytes(run_spec, run_spec.trained.values())
    if needed > _LARGE_REQUEST:
        warn(
            f"each replay server requests {_gib(needed)}, for full tables that do not compress, and waits for a node "
            "that has as much free. Images often need a small part of that: --replay_memory sets another size."
        )
    return _gib(max(needed, _bytes("replay_memory", REPLAY_MEMORY)))


def replay_volume(run_spec: "RunSpec | None", volume_size: str, is_given: bool) -> str:
    """The size of each shard's volume. One that the user has given stands, since images often compress."""
    if run_spec is None or not run_spec.runtime.snapshot_replay:
        return volume_size
    saved = [spec for spec in run_spec.trained.values() if not spec.replay.is_queue]
    needed = _SNAPSHOTS_AT_ONCE * _table_bytes(run_spec, saved)
    if needed <= _bytes("volume_size", volume_size):
        return volume_size
    size = volume_size if is_given else _gib(needed)
    warn(
        f"replay's snapshots need {_gib(needed)} if they do not compress, and --volume_size is {volume_size}"
        f"{'' if is_given else ' by default'}. Each shard's volume gets {size}."
    )
    return size


def _table_bytes(run_spec: "RunSpec", specs: Iterable["PolicySpec"]) -> int:
    total = 0
    for spec in specs:
        held_out = spec.replay.holding_out(run_spec.experiment.held_out_steps).held_out
        items = spec.replay.capacity + held_out
        total += _without_tensorflow(spec).replay_bytes * items // spec.replay.capacity
    return total


def _without_tensorflow(spec: "PolicySpec") -> "PolicySpec":
    """An item's layout comes from one step of the policy. A stand-in's lacks only what the policy adds to each row."""
    from distrl.algorithms.baseline import RandomPolicy
    from distrl.engine.policy import EnginePolicy

    if spec.policy.needs_tensorflow or isinstance(spec.policy, EnginePolicy):
        return dataclasses.replace(spec, policy=RandomPolicy(spec.policy.spaces))
    return spec


def _bytes(flag: str, quantity: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,17})([MGT]i?)", quantity)
    if not match:
        raise ConfigError(f"--{flag} is {quantity!r}. Write it like 500Mi or 10Gi.")
    return int(match[1]) * _UNITS[match[2]]


def _gib(size: int) -> str:
    return f"{math.ceil(size / _GIB)}Gi"
