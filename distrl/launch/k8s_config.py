"""The config of a run on Kubernetes, checked as far as it can be without the image that the roles will run in."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distrl.core.errors import ConfigError, NeedsTensorFlow
from distrl.launch.children import check_num_learners
from distrl.launch.manifests import PORT

if TYPE_CHECKING:
    from distrl.config.bindings import Resolved
    from distrl.config.run_spec import RunSpec

# A pod can wait minutes for a node and an image, and sees all of its node's cores whatever it has asked for.
CLUSTER_DEFAULTS = {"connect_timeout": 1800, "final_eval_timeout": 600, "linger_seconds": 300, "learner_threads": 2}
WORKER_CORES = 4  # Unless Runtime.env_workers says how many processes there are.


def bound_value(config: "Resolved", key: str) -> Any:
    return config.bindings[key].value if key in config.bindings else None


def has_workers(config: "Resolved") -> bool:
    return bool(bound_value(config, "Experiment.vectorization") == "subprocess")


def collectors_may_record(config: "Resolved") -> bool:
    """A value that only the image can work out counts as yes."""
    roles = bound_value(config, "Experiment.record") or ()
    return not isinstance(roles, list | tuple) or any(role != "eval" for role in roles)


def metrics_port(config: "Resolved") -> int | None:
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
) -> tuple["Resolved", "RunSpec | None"]:
    """There is no `RunSpec` if the env cannot be made here."""
    from distrl.config.gin_config import bind, checked
    from distrl.config.gin_files import Binding, read_statements
    from distrl.config.imports import import_installed
    from distrl.config.references import names_in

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


def _defaults(config: "Resolved") -> dict[str, Any]:
    defaults: dict[str, Any] = dict(CLUSTER_DEFAULTS)
    if bound_value(config, "Runtime.env_hosts"):
        defaults["client_listen"] = "all"
    if bound_value(config, "Runtime.prometheus_port") is not None:
        defaults["prometheus_listen"] = "all"
    return defaults


def _check_env(config: "Resolved", num_learners: int) -> "RunSpec | None":
    from distrl.config.gin_config import bind, make_run_spec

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
