"""Turns a role's flags into its settings, and prepares its process for them: devices, threads and metrics sinks."""

import contextlib
import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.backends import current_backend, use_backend
from distrl.backends.workers import Peers, WorkerPlace
from distrl.cli import flags
from distrl.config import limits, run_settings
from distrl.config.build import RunSettings
from distrl.config.earlier_defaults import with_earlier_defaults
from distrl.config.gin.registry import NotInstalled, modules_named
from distrl.config.gin.resolve import checked
from distrl.config.gin.statements import Statement, read_statements
from distrl.config.python import changes
from distrl.config.run_settings import bind, bind_without_env
from distrl.config.run_spec import RunSpec
from distrl.core.errors import ConfigError, NeedsTensorFlow
from distrl.core.experiment import Runtime
from distrl.core.lazy import keep_tensorflow_on_cpu, require_torch, set_role_threads
from distrl.engine import python as engine
from distrl.learning import NeuralPolicy
from distrl.monitoring import metrics, prometheus
from distrl.monitoring.sinks import delivering
from distrl.roles.runner import RoleProcess
from distrl.system import env_isolation
from distrl.system.env_progress import EnvWatch
from distrl.system.machine import usable_cores
from distrl.system.notices import SETUP_VARIABLE
from distrl.system.stop import Stop

log = logging.getLogger(__name__)


def read_settings(values: Any, role: str, root: Path, process: RoleProcess) -> RunSettings:
    """Returns the settings that the supervisor has passed on, or else those of the gin flags.

    On a light install, a learner that needs TensorFlow starts again in the engine instead.
    """
    descriptor = os.environ.pop(SETUP_VARIABLE, None)
    statements = [] if descriptor else read_statements(values.gin_file, flags.bindings(values))
    if role == "env":  # It needs no algorithm.
        statements = [*read_statements([], ["Experiment.algorithm = @Random()"]), *statements]
    # The user's modules and networks may start TensorFlow at any point, so the counts are set as soon as each is known.
    if role == "train":
        set_role_threads(usable_cores(), inter_op=2)
        settings = _bind_for_learner(descriptor, statements, process.stop)
    else:
        set_role_threads(1, inter_op=1)
        settings = _bind(descriptor, statements, role, process.stop)
    settings = settings if descriptor else with_earlier_defaults(settings, root)
    runtime = settings.runtime
    if runtime.one_process:
        raise ConfigError(f"Runtime.one_process is set, and distrl-{role} is one of several. Set it to False.")
    use_backend(settings.backend)
    if role == "collect" and runtime.inference_device == "gpu":
        current_backend().act_on_gpu()
    elif role != "train":
        keep_tensorflow_on_cpu()  # The GPUs stay visible, since the env may simulate on one.
    process.stop.reclaim_signals()
    env_isolation.revive_logging()
    limits.check_counts(settings.experiment)
    if role == "train" and runtime.learner_threads:
        set_role_threads(runtime.learner_threads, inter_op=2)
    _prepare_metrics(runtime, process.at_exit)
    return settings


def _bind_for_learner(descriptor: str | None, statements: Sequence[Statement], stop: Stop) -> RunSettings:
    """Builds the settings, or replaces this process with one of the engine if only that can train with them."""
    only_in_engine = (NeedsTensorFlow, NotInstalled) if engine.is_needed() else ()
    settings = None
    with contextlib.suppress(*only_in_engine), env_isolation.folder_kept():
        settings = _bind(descriptor, statements, "train", stop)
    if not settings or (settings.backend == "tensorflow" and engine.is_needed()):
        engine.switch("distrl.cli.roles:train", modules_named(statements), log.info, stop.check)
    if settings.backend == "torch":
        require_torch()
    return settings


def _bind(descriptor: str | None, statements: Sequence[Statement], role: str, stop: Stop) -> RunSettings:
    """Builds the settings, which imports the user's modules. An import that hangs counts as a hung env."""
    with EnvWatch(Runtime.env_timeout, stop.request).running() as watch, watch.with_backstop():
        given = run_settings.unpack(int(descriptor)) if descriptor else statements
        if isinstance(given, RunSettings):
            return given
        if not changes.current().values:  # A config that a script's run has written lists its own.
            changes.install(changes.recorded(given))
        watch.timeout = limits.bound_timeout(given)
        if role == "train" or (role == "collect" and limits.bound_number(given, "Runtime.env_hosts")):
            return bind_without_env(given)
        return bind(checked(given))


def _prepare_metrics(runtime: Runtime, at_exit: contextlib.ExitStack) -> None:
    """Starts the metrics sinks, and has the process deliver its last rows as it ends."""
    if runtime.prometheus_port:
        prometheus.client()  # A missing extra is reported before the slow part of the start.
    at_exit.callback(metrics.write_backlog)
    at_exit.enter_context(delivering(runtime.metrics_sinks))


def take_devices(
    runtime: Runtime, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, stop: Stop
) -> tuple[str, Peers | None]:
    """Takes a learner's devices. Returns their name, and its connections to its other workers if it has any."""
    if runtime.learner_workers not in (1, place.count):
        raise ConfigError(
            f"Runtime.learner_workers is {runtime.learner_workers}, but --workers does not name as many. "
            "Remove the setting: by hand the flag is enough, and Compose has DISTRL_WORKERS."
        )
    device = current_backend().take_devices(runtime, place)
    if place.count == 1:
        return device, None
    set_role_threads(runtime.learner_threads or max(1, usable_cores() // place.on_host), inter_op=2)
    return device, current_backend().connect_workers(place, listeners, run, runtime, stop)


def choose_learner_threads(run_spec: RunSpec) -> None:
    """Gives the learner half of the cores unless its networks are heavy, or `Runtime.learner_threads` is set.

    TensorFlow runs small matrix products best side by side on a thread each. Convolutions are large enough to split.
    """
    policies = [spec.policy for spec in run_spec.trained.values()]
    is_heavy = any(isinstance(policy, NeuralPolicy) and policy.is_heavy for policy in policies)
    if run_spec.backend == "tensorflow" and not run_spec.runtime.learner_threads and not is_heavy:
        set_role_threads(max(1, usable_cores() // 2), inter_op=2)
