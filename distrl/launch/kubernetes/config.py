"""The config of a run on Kubernetes, checked as far as it can be without the image that the roles will run in."""

import contextlib
import dataclasses
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from distrl.core.errors import ConfigError, NeedsTensorFlow
from distrl.launch.children import check_num_learners
from distrl.launch.kubernetes.manifests import PORT, REPLAY_MEMORY

if TYPE_CHECKING:
    from distrl.config.gin.resolve import GinConfig
    from distrl.config.run_spec import PolicySpec, RunSpec

# A pod can wait minutes for a node and an image, and sees all of its node's cores whatever it has asked for.
CLUSTER_DEFAULTS = {"connect_timeout": 1800, "final_eval_timeout": 600, "linger_seconds": 300, "learner_threads": 2}
WORKER_CORES = 4  # Unless Runtime.env_workers says how many processes there are.


def bound_value(config: "GinConfig", key: str) -> Any:
    return config.bindings[key].value if key in config.bindings else None


def has_workers(config: "GinConfig") -> bool:
    return bool(bound_value(config, "Experiment.vectorization") == "subprocess")


def collectors_may_record(config: "GinConfig") -> bool:
    """A value that only the image can work out counts as yes."""
    roles = bound_value(config, "Experiment.record") or ()
    return not isinstance(roles, list | tuple) or any(role != "eval" for role in roles)


def metrics_port(config: "GinConfig") -> int | None:
    """The port that other pods may scrape."""
    port = bound_value(config, "Runtime.prometheus_port")
    if not isinstance(port, int | float) or bound_value(config, "Runtime.prometheus_listen") != "all":
        return None
    if port == PORT:
        raise ConfigError(
            f"Runtime.prometheus_port is {PORT}, which is Reverb's port, and must stay closed to other pods. "
            "Choose another, such as 9400."
        )
    return int(port)


def checked_config(
    files: Sequence[str], bindings: Sequence[str], num_learners: int
) -> tuple["GinConfig", "RunSpec | None"]:
    """There is no `RunSpec` if the env cannot be made here."""
    from distrl.config.gin.registry import import_installed
    from distrl.config.gin.statements import Binding, names_in, read_statements
    from distrl.config.run_settings import bind, checked

    config = checked(read_statements(files, bindings), import_installed)
    ours = [Binding("", "Runtime", parameter, value, "distrl k8s") for parameter, value in _defaults(config).items()]
    config = dataclasses.replace(config, bindings={binding.key: binding for binding in ours} | config.bindings)
    if not config.left_out:
        return config, _check_env(config, num_learners)
    unchecked = [
        "the env",
        *sorted(name.lstrip("%") for name in config.unknown),
        *["--num_learners"] * (num_learners > 1),
    ]
    settings = [b for key, b in config.bindings.items() if key != "Experiment.env" and b.owner not in config.unknown]
    if names_in(settings) & config.unknown:
        unchecked.append("all values")
    else:
        with contextlib.suppress(NeedsTensorFlow):  # What stands in for the env says so when it is called.
            bind(config)
    warn(f"cannot import {', '.join(config.left_out)} here. Not checked until the pods start: {', '.join(unchecked)}.")
    return config, None


def _defaults(config: "GinConfig") -> dict[str, Any]:
    defaults: dict[str, Any] = dict(CLUSTER_DEFAULTS)
    if bound_value(config, "Runtime.env_hosts"):
        defaults["client_listen"] = "all"
    if bound_value(config, "Runtime.prometheus_port") is not None:
        defaults["prometheus_listen"] = "all"
    return defaults


def _check_env(config: "GinConfig", num_learners: int) -> "RunSpec | None":
    from distrl.config.build import make_run_spec
    from distrl.config.run_settings import bind

    if not bind(config).experiment.has_envs:  # The dataset is where the learner runs.
        return None
    try:
        run_spec = make_run_spec(config)
    except Exception as error:
        # An env that fails in its own way may only lack the image's files or devices.
        if isinstance(error, ConfigError) and not _lacks_a_module(error):
            raise
        unchecked = "the env and --num_learners are" if num_learners > 1 else "the env is"
        warn(f"{unchecked} not checked until the pods start, since the env cannot be made here: {error}")
        return None
    check_num_learners(num_learners, run_spec.trained)
    return run_spec


def _lacks_a_module(error: BaseException | None) -> bool:
    from gymnasium.error import DependencyNotInstalled

    while error and not isinstance(error, ImportError | DependencyNotInstalled):
        error = error.__context__
    return error is not None


def warn(message: str) -> None:
    print(f"distrl: {message}", file=sys.stderr)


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
