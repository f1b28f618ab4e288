"""What a role does between its flags and its loop: it reads its settings, and makes its envs if it has any."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from distrl.cli import flags
from distrl.config import gin_config, handoff, limits
from distrl.config.gin_files import Statement, read_statements
from distrl.config.imports import modules_named
from distrl.config.run_spec import RunSpec
from distrl.config.setup import Setup, env_errors_located, run_spec_for
from distrl.core import tenancy
from distrl.core.errors import RunError, as_run_error
from distrl.core.experiment import Runtime
from distrl.core.lazy import set_tensorflow_threads
from distrl.core.machine import usable_cores
from distrl.core.notices import SETUP_VARIABLE, Topic
from distrl.core.settings import name_of
from distrl.core.stop import Ended, Stop
from distrl.engine import python as engine
from distrl.envs.batch import Envs
from distrl.envs.make import make_envs
from distrl.envs.places import num_eval_envs
from distrl.learning import NeuralPolicy
from distrl.monitoring import metrics, prometheus
from distrl.monitoring.env_watch import EnvWatch, bound_timeout
from distrl.monitoring.sinks import Sinks

log = logging.getLogger(__name__)


def read_setup(values: Any, role: str, stop: Stop, at_exit: contextlib.ExitStack) -> Setup:
    """On a light install, the server and the learner start again in the engine."""
    has_env, descriptor = role in ("collect", "eval"), os.environ.pop(SETUP_VARIABLE, None)
    given = None if descriptor else read_statements(values.gin_file, flags.bindings(values))
    if not has_env and engine.is_needed():
        engine.switch(f"distrl.cli.roles:{role}", modules_named(given or ()), log.info, stop.check)
    if role != "train":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The user's modules and networks may start TensorFlow at any point, so the counts are set as soon as each is known.
    set_tensorflow_threads(*((usable_cores(), 2) if role == "train" else (1, 1)))
    with contextlib.nullcontext() if has_env else tenancy.folder_kept():
        setup = _bound(int(descriptor) if descriptor else None, given or [], has_env, stop)
    stop.reclaim_signals()
    tenancy.revive_logging()
    limits.check_counts(setup.experiment)
    if role == "train" and setup.runtime.learner_threads:
        set_tensorflow_threads(setup.runtime.learner_threads, inter_op=2)
    if setup.runtime.prometheus_port:
        prometheus.client()  # A missing extra is told before the slow part of the start.
    if setup.runtime.metrics_sinks:
        sinks = Sinks(role, setup.runtime.metrics_sinks)
        at_exit.callback(sinks.drain)
        at_exit.enter_context(metrics.listening(sinks.offer))
    return setup


def _bound(descriptor: int | None, statements: Sequence[Statement], has_env: bool, stop: Stop) -> Setup:
    with EnvWatch(Runtime.env_timeout, stop.request).running() as watch, watch.with_backstop():
        given = statements if descriptor is None else handoff.unpack(descriptor)
        if isinstance(given, Setup):
            return given
        watch.timeout = bound_timeout(given)
        return gin_config.bind(gin_config.checked(given)) if has_env else gin_config.bind_without_env(given)


def choose_learner_threads(run_spec: RunSpec) -> None:
    """Small products run best side by side on a thread each. Convolutions are large enough to share out."""
    policies = [spec.policy for spec in run_spec.trained.values()]
    is_heavy = any(isinstance(policy, NeuralPolicy) and policy.is_heavy for policy in policies)
    if not run_spec.runtime.learner_threads and not is_heavy:
        set_tensorflow_threads(max(1, usable_cores() // 2), inter_op=2)


@contextlib.contextmanager
def with_envs(
    setup: Setup, size: int, firsts: Sequence[int], for_eval: bool, stop: Stop
) -> Iterator[tuple[RunSpec, list[Envs]]]:
    """Makes a batch of envs for each first index, and the `RunSpec` that follows from their spaces."""
    with contextlib.ExitStack() as stack:
        watch, batches = stack.enter_context(EnvWatch(setup.runtime.env_timeout, stop.request).running()), []
        with _naming_the_counts(setup), env_errors_located(setup), watch.with_backstop():
            for first in firsts:
                workers = setup.runtime.env_workers
                batches.append(make_envs(setup.experiment, size, workers, for_eval, first, tries_first=True))
                stack.callback(_close, batches[-1])
        stop.reclaim_signals()
        tenancy.revive_logging()
        run_spec = run_spec_for(setup, batches[0])
        limits.check_collector(run_spec)
        trained = {name: name_of(spec.algorithm) for name, spec in run_spec.trained.items()}
        count = size * len(firsts)
        log.info(f"made {count} env{'s' * (count > 1)}.", extra={"topic": Topic.ENVS_MADE, "trained": trained})
        # With a reason to stop, the role exits even if an env hangs as it closes.
        try:
            yield run_spec, batches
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
def _naming_the_counts(setup: Setup) -> Iterator[None]:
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
