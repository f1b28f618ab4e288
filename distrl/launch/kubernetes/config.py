"""Checks a run's config as far as that can be done without its image, and works out what its pods need."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from distrl.core.algorithm import framework_of
from distrl.core.errors import ConfigError, NeedsTensorFlow
from distrl.core.experiment import Runtime
from distrl.launch.checks import check_env, warn
from distrl.launch.kubernetes.manifests import REPLAY_MEMORY
from distrl.launch.plan import REPLAY_PORT

if TYPE_CHECKING:
    from distrl.config.gin.resolve import GinConfig
    from distrl.config.run_spec import PolicySpec, RunSpec

# A pod can wait minutes for a node and an image, and sees all of its node's cores whatever it has asked for.
CLUSTER_DEFAULTS = {"connect_timeout": 1800, "final_eval_timeout": 600, "linger_seconds": 300, "learner_threads": 2}
_WORKER_CORES = 4  # Unless Runtime.env_workers says how many processes there are.
_LARGEST_CONFIG = 200_000  # `kubectl apply` copies an object into an annotation, which holds 256 KiB.
_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_GIB = _UNITS["Gi"]
_EMPTY_SERVER_BYTES = _GIB  # It measures 500 MB after a restore. The rest is for weights, messages and probes.
_SNAPSHOTS_AT_ONCE = 3
_LARGE_REQUEST = 8 * _GIB  # More than a small node has free.


def _bound_value(config: "GinConfig", key: str) -> Any:
    return config.bindings[key].value if key in config.bindings else None


def fields_from(config: "GinConfig", run_spec: "RunSpec | None", num_gpus: int) -> dict[str, Any]:
    """Returns the fields of `manifests.Run` that follow from the config. `num_gpus` is the flag's value."""

    def number(parameter: str, otherwise: float) -> float:
        value = _bound_value(config, f"Runtime.{parameter}")
        return value if isinstance(value, int | float) else otherwise

    if number("one_process", False):
        raise ConfigError("Runtime.one_process is set, and each role here has a pod. Set it to False.")
    text = config.text()
    if (size := len(json.dumps(text))) > _LARGEST_CONFIG:
        raise ConfigError(f"The config has {size:,} bytes, and {_LARGEST_CONFIG:,} fit. Keep data in the image.")
    if num_gpus and (bound := number("learner_gpus", num_gpus)) != num_gpus:
        raise ConfigError(f"--num_gpus is {num_gpus}, but Runtime.learner_gpus is {bound}. Give only one.")
    has_env_workers = _bound_value(config, "Experiment.vectorization") == "subprocess"
    takes_clients = _bound_value(config, "Runtime.client_listen") == "all"
    is_external = run_spec and run_spec.env.is_external
    recorders = _bound_value(config, "Experiment.record") or ()
    return {
        "config": text,
        "repeatable": bool(number("repeatable", False)),
        "on_torch": _is_on_torch(config, run_spec),
        "num_gpus": num_gpus or int(number("learner_gpus", 0)),
        "learner_cores": int(number("learner_threads", CLUSTER_DEFAULTS["learner_threads"])),
        "env_cores": int(number("env_workers", _WORKER_CORES)) if has_env_workers else 1,
        "connect_timeout": number("connect_timeout", CLUSTER_DEFAULTS["connect_timeout"]),
        "has_eval": _bound_value(config, "Experiment.num_eval_envs") != 0 and not is_external,
        "metrics_port": _metrics_port(config),
        "client_port": int(number("client_port", Runtime.client_port)) if takes_clients else None,
        "env_hosts": int(number("env_hosts", 0)),
        "infers_on_gpu": _bound_value(config, "Runtime.inference_device") == "gpu",
        "workers": int(number("learner_workers", 1)),
        # A value that only the image can work out may include the collectors.
        "collectors_record": not isinstance(recorders, list | tuple) or any(role != "eval" for role in recorders),
    }


def _is_on_torch(config: "GinConfig", run_spec: "RunSpec | None") -> bool:
    """Returns whether the learner trains on torch. Without a run spec, it goes by the classes that the config names."""
    from distrl.config.gin.registry import find_configurable
    from distrl.config.gin.statements import names_in

    backend = run_spec.backend if run_spec else _bound_value(config, "Runtime.backend")
    if backend not in (None, "auto"):
        return bool(backend == "torch")
    names = [name for name in names_in(list(config.bindings.values())) - config.unknown if not name.startswith("%")]
    return any(getattr(find_configurable(name, "").wrapped, "needs_torch", None) is True for name in names)


def _metrics_port(config: "GinConfig") -> int | None:
    """Returns the port that other pods may scrape, if there is one."""
    port = _bound_value(config, "Runtime.prometheus_port")
    if not isinstance(port, int | float) or _bound_value(config, "Runtime.prometheus_listen") != "all":
        return None
    if port == REPLAY_PORT:
        raise ConfigError(
            f"Runtime.prometheus_port is {REPLAY_PORT}, which is Reverb's port, and must stay closed to other pods. "
            "Choose another, such as 9400."
        )
    return int(port)


def checked_config(
    files: Sequence[str], bindings: Sequence[str], num_learners: int
) -> tuple["GinConfig", "RunSpec | None"]:
    """Returns the config with a cluster's defaults, and its `RunSpec` if the env can be made here."""
    from distrl.config.gin.registry import import_installed
    from distrl.config.gin.statements import Binding, names_in, read_statements
    from distrl.config.run_settings import bind, checked

    config = checked(read_statements(files, bindings), import_installed)
    ours = [Binding("", "Runtime", parameter, value, "distrl k8s") for parameter, value in _defaults(config).items()]
    config = dataclasses.replace(config, bindings={binding.key: binding for binding in ours} | config.bindings)
    if not config.left_out:
        return config, check_env(config, num_learners, until="the pods start")
    unchecked = ["the env", *sorted(name.lstrip("%") for name in config.unknown)]
    if num_learners > 1:
        unchecked.append("--num_learners")
    settings = [b for key, b in config.bindings.items() if key != "Experiment.env" and b.owner not in config.unknown]
    if names_in(settings) & config.unknown:
        unchecked.append("all values")
    else:
        with contextlib.suppress(NeedsTensorFlow):  # What stands in for the env says so when it is called.
            bind(config)
    warn(f"cannot import {', '.join(config.left_out)} here. Not checked until the pods start: {', '.join(unchecked)}.")
    return config, None


def _defaults(config: "GinConfig") -> dict[str, Any]:
    """Returns the values of `Runtime` that a cluster needs, unless the user binds others."""
    defaults: dict[str, Any] = dict(CLUSTER_DEFAULTS)
    if _bound_value(config, "Runtime.env_hosts"):
        defaults["client_listen"] = "all"
    if _bound_value(config, "Runtime.prometheus_port") is not None:
        defaults["prometheus_listen"] = "all"
    return defaults


def check_sizes(volume_size: str, memory: str | None) -> None:
    _bytes("volume_size", volume_size)
    if memory is not None and _bytes("replay_memory", memory) < _EMPTY_SERVER_BYTES:
        raise ConfigError(f"--replay_memory is {memory}, but a server needs {_gib(_EMPTY_SERVER_BYTES)} or more.")


def replay_memory(run_spec: "RunSpec | None", given: str | None) -> str:
    """Returns the memory that each server requests. A pod that outgrows its request is the first to be evicted."""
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
    """Returns the size of each shard's volume. A size that the user has given stands, since images often compress."""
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
    """Returns the size of these policies' tables when they are full and nothing compresses."""
    total = 0
    for spec in specs:
        held_out = spec.replay.holding_out(run_spec.experiment.held_out_steps).held_out
        items = spec.replay.capacity + held_out
        total += _without_tensorflow(spec).replay_bytes * items // spec.replay.capacity
    return total


def _without_tensorflow(spec: "PolicySpec") -> "PolicySpec":
    """Returns `spec` with a policy that runs without TensorFlow, since an item's layout comes from one step.

    The stand-in's rows lack only what the real policy adds to each.
    """
    from distrl.algorithms.baseline import RandomPolicy
    from distrl.engine.policy import EnginePolicy

    if framework_of(spec.policy) or isinstance(spec.policy, EnginePolicy):
        return dataclasses.replace(spec, policy=RandomPolicy(spec.policy.spaces))
    return spec


def _bytes(flag: str, quantity: str) -> int:
    """Parses a Kubernetes quantity, such as 10Gi."""
    match = re.fullmatch(r"([1-9][0-9]{0,17})([MGT]i?)", quantity)
    if not match:
        raise ConfigError(f"--{flag} is {quantity!r}. Write it like 500Mi or 10Gi.")
    return int(match[1]) * _UNITS[match[2]]


def _gib(size: int) -> str:
    return f"{math.ceil(size / _GIB)}Gi"
