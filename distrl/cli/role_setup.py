"""What a role does between its flags and its loop: it reads its settings, and makes its envs if it has any."""

import contextlib
import dataclasses
import logging
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.backends import current_backend
from distrl.backends.tensorflow.collectives import TensorFlowPeers
from distrl.backends.workers import Peers, WorkerPlace
from distrl.cli import flags
from distrl.clients.port import Port
from distrl.config import limits, run_settings
from distrl.config.build import RunSettings, env_errors_located, run_spec_for, run_spec_without_env
from distrl.config.gin.registry import modules_named
from distrl.config.gin.resolve import checked
from distrl.config.gin.statements import Binding, Statement, read_statements
from distrl.config.python import changes
from distrl.config.run_settings import bind, bind_without_env
from distrl.config.run_spec import RunSpec
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, RunError, as_run_error
from distrl.core.experiment import Experiment, Runtime
from distrl.core.lazy import is_whole_install, set_tensorflow_threads, tf
from distrl.core.settings import name_of
from distrl.core.specs import flat_spaces
from distrl.engine import python as engine
from distrl.envs.batch import Envs
from distrl.envs.make import make_envs
from distrl.envs.slots import first_collector_index, num_eval_envs
from distrl.learning import NeuralPolicy
from distrl.monitoring import metrics, prometheus
from distrl.monitoring.sinks import Sinks, listening
from distrl.roles.collect import clients
from distrl.roles.runner import RoleProcess
from distrl.system import env_isolation
from distrl.system.env_progress import EnvWatch
from distrl.system.machine import usable_cores
from distrl.system.notices import SETUP_VARIABLE, Topic
from distrl.system.stop import Ended, Stop

_GPUS = "CUDA_VISIBLE_DEVICES"

log = logging.getLogger(__name__)


def read_setup(values: Any, role: str, process: RoleProcess) -> RunSettings:
    """On a light install, the server and the learner start again in the engine."""
    stop, at_exit = process.stop, process.at_exit
    has_env, descriptor = role not in ("replay", "train"), os.environ.pop(SETUP_VARIABLE, None)
    given = None if descriptor else read_statements(values.gin_file, flags.bindings(values))
    if not has_env and engine.is_needed():
        engine.switch(f"distrl.cli.roles:{role}", modules_named(given or ()), log.info, stop.check)
    if role == "env" and given is not None:  # It needs no algorithm.
        given = [*read_statements([], ["Experiment.algorithm = @Random()"]), *given]
    gpus = os.environ.get(_GPUS)
    if role != "train":
        os.environ[_GPUS] = ""
    # The user's modules and networks may start TensorFlow at any point, so the counts are set as soon as each is known.
    set_tensorflow_threads(*((usable_cores(), 2) if role == "train" else (1, 1)))
    with contextlib.nullcontext() if has_env else env_isolation.folder_kept():
        setup = _bound(int(descriptor) if descriptor else None, given or [], role, stop)
    if role == "collect" and setup.runtime.inference_device == "gpu":
        _use_gpu(gpus)
    stop.reclaim_signals()
    env_isolation.revive_logging()
    limits.check_counts(setup.experiment)
    if role == "train" and setup.runtime.learner_threads:
        set_tensorflow_threads(setup.runtime.learner_threads, inter_op=2)
    if setup.runtime.prometheus_port:
        prometheus.client()  # A missing extra is told before the slow part of the start.
    at_exit.callback(metrics.write_backlog)
    if setup.runtime.metrics_sinks:
        sinks = Sinks(role, setup.runtime.metrics_sinks)
        at_exit.callback(sinks.drain)
        at_exit.enter_context(listening(sinks.offer))
    return setup


def _bound(descriptor: int | None, statements: Sequence[Statement], role: str, stop: Stop) -> RunSettings:
    with EnvWatch(Runtime.env_timeout, stop.request).running() as watch, watch.with_backstop():
        given = statements if descriptor is None else run_settings.unpack(descriptor)
        if isinstance(given, RunSettings):
            return given
        if not changes.current().values:  # A config that a script's run has written lists its own.
            changes.install(changes.recorded(given))
        watch.timeout = bound_timeout(given)
        hosts = [one.value for one in given if isinstance(one, Binding) and one.key.endswith("Runtime.env_hosts")]
        if role in ("replay", "train") or (role == "collect" and hosts and isinstance(hosts[-1], int) and hosts[-1]):
            return bind_without_env(given)
        return bind(checked(given))


def bound_timeout(statements: Sequence[Statement]) -> float:
    """`Runtime.env_timeout`, before the imports that reading a config takes."""
    given = [s.value for s in statements if isinstance(s, Binding) and s.key.endswith("Runtime.env_timeout")]
    return given[-1] if given and isinstance(given[-1], int | float) and given[-1] > 0 else Runtime.env_timeout


def _use_gpu(visible: str | None) -> None:
    del os.environ[_GPUS]
    os.environ.update({} if visible is None else {_GPUS: visible})
    if not (is_whole_install() and tf.config.list_physical_devices("GPU")):
        raise ConfigError(
            "Runtime.inference_device is 'gpu', but this collector's TensorFlow finds none. It needs the whole install "
            "with the gpu extra, and a GPU that it may use. Or set it to 'cpu'."
        )


def take_place(
    runtime: Runtime, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, stop: Stop
) -> tuple[str, Peers | None]:
    """The name of a learner's devices, and its connections if it has other workers."""
    if runtime.learner_workers not in (1, place.count):
        raise ConfigError(
            f"Runtime.learner_workers is {runtime.learner_workers}, but --workers does not name as many. "
            "Remove the setting: by hand the flag is enough, and Compose has DISTRL_WORKERS."
        )
    device = current_backend().take_devices(runtime, place)
    if place.count == 1:
        return device, None
    set_tensorflow_threads(runtime.learner_threads or max(1, usable_cores() // place.on_host), inter_op=2)
    return device, TensorFlowPeers(place, listeners, run, runtime, stop)


def choose_learner_threads(run_spec: RunSpec) -> None:
    """Small products run best side by side on a thread each. Convolutions are large enough to share out."""
    policies = [spec.policy for spec in run_spec.trained.values()]
    is_heavy = any(isinstance(policy, NeuralPolicy) and policy.is_heavy for policy in policies)
    if not run_spec.runtime.learner_threads and not is_heavy:
        set_tensorflow_threads(max(1, usable_cores() // 2), inter_op=2)


@contextlib.contextmanager
def with_source(
    setup: RunSettings, task: int, port: int, root: Path, stop: Stop
) -> Iterator[tuple[RunSpec, list[Envs] | Port]]:
    """A collector's envs, or the port at which clients bring theirs, and the `RunSpec` that follows."""
    with contextlib.ExitStack() as stack:
        if setup.runtime.env_hosts:
            opened = stack.enter_context(clients.listening(setup, port, root, stop))
            description = clients.await_description(opened, setup.runtime.connect_timeout, stop)
            yield announced(run_spec_without_env(setup, description), []), opened
            return
        batches = stack.enter_context(collectors_envs(setup, task, stop))
        run_spec = run_spec_for(setup, batches[0])
        source: list[Envs] | Port = batches
        if run_spec.env.is_external:
            source = stack.enter_context(clients.listening(setup, port, root, stop))
        yield announced(run_spec, batches), source


def collectors_envs(setup: RunSettings, task: int, stop: Stop) -> contextlib.AbstractContextManager[list[Envs]]:
    size, groups = setup.experiment.num_envs, setup.policies.num_lineups
    first = first_collector_index(setup.experiment, setup.runtime, task, groups)
    return with_envs(setup, size, range(first, first + groups * size, size), False, stop)


@contextlib.contextmanager
def with_eval_envs(setup: RunSettings, stop: Stop) -> Iterator[tuple[RunSpec, dict[str, Envs]]]:
    """A batch for each of `Experiment.eval_envs()`."""
    experiment, size, batches = setup.experiment, num_eval_envs(setup.experiment), dict[str, Envs]()
    with contextlib.ExitStack() as stack:
        for place, (name, own) in enumerate(experiment.eval_envs().items()):
            made = with_envs(
                setup._replace(experiment=own), size, [place * size], True, stop, _eval_setting(experiment)
            )
            (batches[name],) = stack.enter_context(made)
        (first, envs), *others = batches.items()
        for name, other in others:
            if found := differences(_flat(other), _flat(envs)):
                words = in_words(found, f"in {first!r}")
                raise ConfigError(f"Experiment.eval_env {name!r} has other spaces: {words}. Give all the same.")
        run_spec = run_spec_for(setup, envs)
        if run_spec.env.is_external:
            raise Ended("this run's eval is its greedy clients.")
        has_own = bool(experiment.eval_env or experiment.eval_env_arguments)
        yield announced(dataclasses.replace(run_spec, has_eval_env=has_own), [*batches.values()]), batches


def _eval_setting(experiment: Experiment) -> str:
    return next((name for name in ("eval_env", "eval_env_arguments") if getattr(experiment, name)), "env")


def _flat(envs: Envs) -> dict[str, Any]:
    prefixes = {agent: f"{agent}/" * (len(envs.spaces) > 1) for agent in envs.spaces}
    return {path: x for agent, one in envs.spaces.items() for path, x in flat_spaces(one, prefixes[agent]).items()}


def announced(run_spec: RunSpec, batches: Sequence[Envs]) -> RunSpec:
    """Tells the launcher that this config can run. Returns `run_spec` with all that the other roles need of the env."""
    limits.check_collector(run_spec)
    if batches and not run_spec.has_eval_env:  # An eval env may start elsewhere than the data does.
        run_spec = dataclasses.replace(run_spec, env=run_spec.env.with_starts(run_spec.experiment, batches[0]))
    trained = {name: name_of(spec.algorithm) for name, spec in run_spec.trained.items()}
    count = sum(batch.size for batch in batches)
    words = f"made {count} env{'s' * (count > 1)}." if count else "knows the env's spaces."
    log.info(words, extra={"topic": Topic.ENVS_MADE, "trained": trained})
    return run_spec


@contextlib.contextmanager
def with_envs(
    setup: RunSettings, size: int, firsts: Sequence[int], for_eval: bool, stop: Stop, setting: str = "env"
) -> Iterator[list[Envs]]:
    """Makes a batch of envs for each first index."""
    with contextlib.ExitStack() as stack:
        watch, batches = stack.enter_context(EnvWatch(setup.runtime.env_timeout, stop.request).running()), []
        with _naming_the_counts(setup), env_errors_located(setup, setting), watch.with_backstop():
            for first in firsts:
                batches.append(make_envs(setup.experiment, size, setup.runtime, for_eval, first, tries_first=True))
                stack.callback(_close, batches[-1])
        stop.reclaim_signals()
        env_isolation.revive_logging()
        # With a reason to stop, the role exits even if an env hangs as it closes.
        try:
            yield batches
        except Exception as error:
            stop.request(as_run_error(error))
            raise
        stop.request(Ended("finished."))


def _close(envs: Envs) -> None:
    """The work is done, or has failed for a reason that must not be hidden."""
    try:
        envs.close()
    except (Exception, SystemExit) as error:
        log.warning(f"the env's close() failed: {type(error).__name__}: {error}")


@contextlib.contextmanager
def _naming_the_counts(setup: RunSettings) -> Iterator[None]:
    """A simulator that has run out of seats, ports or licences fails in a way of its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RunError) and error.exit_code != RunError.exit_code:
            raise
        each, in_eval = setup.experiment.num_envs * setup.policies.num_lineups, num_eval_envs(setup.experiment)
        cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
        raise RunError(
            f"The env could not be made: {cause.rstrip().rstrip('.')}. This run makes {each} in each collector and "
            f"{in_eval} in eval. If fewer can exist, lower Experiment.num_envs, and Experiment.num_eval_envs, "
            "where 0 turns eval off."
        ) from (error.__cause__ if isinstance(error, RunError) else error)
