"""Makes, watches and closes the envs of a collector, of eval and of `distrl-env`, and builds their run spec."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from distrl.config import limits
from distrl.config.build import RunSettings, env_errors_located, run_spec_for
from distrl.config.run_spec import RunSpec
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, RunError, as_run_error
from distrl.core.settings import name_of
from distrl.core.specs import flat_spaces
from distrl.envs.batch import Envs
from distrl.envs.make import make_envs
from distrl.envs.slots import first_collector_index, num_eval_envs
from distrl.system import env_isolation
from distrl.system.env_progress import EnvWatch
from distrl.system.notices import Topic
from distrl.system.stop import Ended, Stop

log = logging.getLogger(__name__)


def open_collector_envs(settings: RunSettings, task: int, stop: Stop) -> contextlib.AbstractContextManager[list[Envs]]:
    """Opens a batch of envs for each lineup of the collector with this `task` number."""
    size = settings.experiment.num_envs
    lineups = settings.policies.num_lineups
    first = first_collector_index(settings.experiment, settings.runtime, task, lineups)
    return _open_envs(settings, size, range(first, first + lineups * size, size), stop)


@contextlib.contextmanager
def open_eval_envs(settings: RunSettings, stop: Stop) -> Iterator[tuple[RunSpec, dict[str, Envs]]]:
    """Yields eval's run spec, and a batch for each of `Experiment.eval_envs()`, by name."""
    experiment = settings.experiment
    size = num_eval_envs(experiment)
    env_setting = next((name for name in ("eval_env", "eval_env_arguments") if getattr(experiment, name)), "env")
    batches: dict[str, Envs] = {}
    with contextlib.ExitStack() as stack:
        for index, (name, own) in enumerate(experiment.eval_envs().items()):
            opened = _open_envs(settings._replace(experiment=own), size, [index * size], stop, True, env_setting)
            (batches[name],) = stack.enter_context(opened)
        (first_name, first), *others = batches.items()
        if first.is_made_once and settings.runtime.video_period:
            raise ConfigError(
                "A video needs a further env, so an instance or a batched simulator cannot be filmed. "
                "Set Runtime.video_period to None."
            )
        for name, other in others:
            if found := differences(_flat_spaces(other), _flat_spaces(first)):
                words = in_words(found, f"in {first_name!r}")
                raise ConfigError(f"Experiment.eval_env {name!r} has other spaces: {words}. Give all the same.")
        run_spec = dataclasses.replace(run_spec_for(settings, first), has_eval_env=env_setting != "env")
        if run_spec.env.is_external:
            raise Ended("this run's eval is its greedy clients.")
        yield announce(run_spec, [*batches.values()]), batches


def _flat_spaces(envs: Envs) -> dict[str, Any]:
    """Returns the spaces of all agents by path, which starts with the agent's name if there are several."""
    flat: dict[str, Any] = {}
    for agent, spaces in envs.spaces.items():
        flat |= flat_spaces(spaces, f"{agent}/" if len(envs.spaces) > 1 else "")
    return flat


def announce(run_spec: RunSpec, batches: Sequence[Envs]) -> RunSpec:
    """Tells the launcher that this config can run. Returns `run_spec` with all that the other roles need of the env."""
    limits.check_collector(run_spec)
    if batches and not run_spec.has_eval_env:  # An eval env may start elsewhere than the data does.
        run_spec = dataclasses.replace(run_spec, env=run_spec.env.with_starts(run_spec.experiment, batches[0]))
    trained = {name: name_of(spec.algorithm) for name, spec in run_spec.trained.items()}
    count = sum(batch.size for batch in batches)
    message = f"made {count} env{'s' * (count > 1)}." if count else "knows the env's spaces."
    log.info(message, extra={"topic": Topic.ENVS_MADE, "trained": trained})
    return run_spec


@contextlib.contextmanager
def _open_envs(
    settings: RunSettings,
    size: int,
    first_indices: Sequence[int],
    stop: Stop,
    for_eval: bool = False,
    env_setting: str = "env",
) -> Iterator[list[Envs]]:
    """Yields a batch of `size` envs for each first index, and watches them for hangs until they are closed.

    Errors name `env_setting` as the field of `Experiment` that the env came from.
    """
    batches: list[Envs] = []
    runtime = settings.runtime
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as making:
            if not runtime.one_process:  # There, an env may be stopped in a debugger, and its errors are its own.
                watch = stack.enter_context(EnvWatch(runtime.env_timeout, stop.request).running())
                making.enter_context(_advising_fewer_envs(settings))
                making.enter_context(watch.with_backstop())
            making.enter_context(env_errors_located(settings, env_setting))
            for first in first_indices:
                batch = make_envs(settings.experiment, size, runtime, for_eval, first, tries_first=True)
                stack.callback(_close, batch)
                batches.append(batch)
        if runtime.repeatable and not all(batch.is_ordered for batch in batches):
            raise ConfigError(
                "Runtime.repeatable is set, but this pool gives whichever envs finish first. Remove its batch_size."
            )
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
    """Closes envs, and only logs a failure: the work is done, or has failed for a reason that must not be hidden."""
    try:
        envs.close()
    except (Exception, SystemExit) as error:
        log.warning(f"the env's close() failed: {type(error).__name__}: {error}")


@contextlib.contextmanager
def _advising_fewer_envs(settings: RunSettings) -> Iterator[None]:
    """Adds the numbers of envs to an error of the env's own, which may be out of ports or licences."""
    try:
        yield
    except Exception as error:
        reason = as_run_error(error)
        if reason.exit_code != RunError.exit_code:
            raise
        in_collector = settings.experiment.num_envs * settings.policies.num_lineups
        raise RunError(
            f"The env could not be made: {str(reason).rstrip().rstrip('.')}. This run makes {in_collector} in each "
            f"collector and {num_eval_envs(settings.experiment)} in eval. If fewer can exist, lower "
            "Experiment.num_envs, and Experiment.num_eval_envs, where 0 turns eval off."
        ) from reason.__cause__
