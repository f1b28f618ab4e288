"""Builds batches of envs from an `Experiment`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from distrl.core.errors import ConfigError, did_you_mean, missing_module
from distrl.core.experiment import Experiment
from distrl.core.process import usable_cores
from distrl.envs.batch import Envs, NativeEnvs, PlainEnvs
from distrl.envs.multi_agent import ParallelEnvs
from distrl.envs.names import resolve
from distrl.envs.places import Place
from distrl.envs.roster import is_parallel, is_turn_based
from distrl.envs.tuples import TupleAgents, has_paired_tuples, pays_each_agent
from distrl.envs.workers import SubprocessEnvs
from distrl.envs.wrappers import SpaceCheck

_BAD_ARGUMENTS = (gymnasium.error.Error, TypeError, ValueError, LookupError, AssertionError)


def make_envs(
    experiment: Experiment, size: int, workers: int | None = None, for_eval: bool = False, first_index: int = 0
) -> Envs:
    """Eval never uses a native vector env, which takes neither a time limit nor a seed for each env."""
    if experiment.vectorization == "native" and not for_eval:
        return _make_native(experiment, size, Place("collect", first_index))

    def make_share(share: range) -> Envs:
        return make_plain(experiment, len(share), for_eval, first_index + share.start)

    if experiment.vectorization == "subprocess":
        return SubprocessEnvs(make_share, size, workers or usable_cores())
    return make_share(range(size))


def make_plain(experiment: Experiment, size: int, for_eval: bool = False, first_index: int = 0) -> Envs:
    role = "eval" if for_eval else "collect"
    envs = [make_wrapped(experiment, Place(role, first_index + number)) for number in range(size)]
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < size:
        raise ConfigError(
            "Experiment.env returned the same env twice, but each call must make a new one. "
            "Write lambda: MyEnv(...), and not lambda: env."
        )
    return batch_of(envs, experiment, for_eval)


def batch_of(envs: list[Any], experiment: Experiment, for_eval: bool) -> Envs:
    max_steps = experiment.eval_max_episode_steps if for_eval else None
    # Each one takes the trial step, so that an env's episodes do not depend on its place in a batch.
    if has_paired_tuples(envs[0].observation_space, envs[0].action_space) and all(map(pays_each_agent, envs)):
        envs = [TupleAgents(env) for env in envs]
    if is_parallel(envs[0]):
        return ParallelEnvs(envs, experiment.info_metrics, max_steps, experiment.check_spaces)
    if experiment.check_spaces:
        envs = [SpaceCheck(env) for env in envs]
    if max_steps:
        envs = [gymnasium.wrappers.TimeLimit(env, max_steps) for env in envs]
    return PlainEnvs(envs, experiment.info_metrics)


def _first_line(error: Exception) -> str:
    line = str(error).split("\n")[0]
    return line if line and not isinstance(error, LookupError) else f"{type(error).__name__} {line}".strip()


def make_wrapped(experiment: Experiment, place: Place) -> Any:
    env = wrap(experiment.wrappers, _make_one(experiment, place))
    if is_turn_based(env):
        raise ConfigError(
            "The env is turn-based (PettingZoo's AEC API), but distrl needs agents that act at the same time. Use its "
            "parallel_env, as in 'module:parallel_env'. If it has none, and every agent acts once in each cycle, "
            "wrap it in pettingzoo.utils.aec_to_parallel."
        )
    return env


def wrap(wrappers: Sequence[Callable], env: Any) -> Any:
    for wrapper in wrappers:
        env = _wrapped(wrapper, env)
    return env


def _wrapped(wrapper: Any, env: Any) -> Any:
    kind = getattr(wrapper, "func", wrapper)
    name = getattr(kind, "__name__", repr(kind))
    if isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper) and not isinstance(env, gymnasium.Env):
        raise ConfigError(
            f"The wrapper {name} is for gymnasium envs, and this is a PettingZoo env. Take it out of "
            "Experiment.wrappers, or use a wrapper that takes a parallel env and returns one."
        )
    try:
        return wrapper(env)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise missing_module(f"The wrapper {name}", error) from None
    except _BAD_ARGUMENTS as error:
        cause = _first_line(error) if str(error) else "it does not fit this env's spaces"
        raise ConfigError(f"The wrapper {name} could not be applied: {cause}") from error


def resolve_env(name: str) -> Any:
    with _making(name):
        return resolve(name)


def _make_one(experiment: Experiment, place: Place) -> Any:
    arguments = experiment.env_arguments or {}
    with _making(experiment.env):
        source = experiment.env if callable(experiment.env) else resolve(str(experiment.env))
        if isinstance(source, str):
            asked = place.asked_for(_registered(source, "entry_point"))
            return _from_registry(gymnasium.make, source, **{"disable_env_checker": True, **asked, **arguments})
        env = source(**place.asked_for(source) | arguments)
    if not (isinstance(env, gymnasium.Env) or is_parallel(env) or is_turn_based(env)):
        raise ConfigError(
            f"Experiment.env returned {type(env).__name__}, but must return a gymnasium.Env or a PettingZoo "
            "parallel env."
        )
    return env


def _make_native(experiment: Experiment, size: int, place: Place) -> Envs:
    way_out = "Set Experiment.vectorization to 'plain' or 'subprocess'."
    env_id = resolve_env(experiment.env) if isinstance(experiment.env, str) else None
    if not isinstance(env_id, str):
        raise ConfigError(f"Only a registered env with one agent can have a vector version. {way_out}")
    if experiment.wrappers or experiment.check_spaces:
        raise ConfigError(f"An env's vector version takes neither wrappers nor check_spaces. {way_out}")
    arguments = {"num_envs": size, "vectorization_mode": "vector_entry_point", **(experiment.env_arguments or {})}
    try:
        with _making(experiment.env):
            asked = place.asked_for(_registered(env_id, "vector_entry_point"))
            env = _from_registry(gymnasium.make_vec, env_id, **asked | arguments)
    except ConfigError as error:
        raise ConfigError(f"{error} {way_out}") from None
    # The metadata is shared between instances, so the attribute is the better witness.
    mode = getattr(env, "autoreset_mode", env.metadata.get("autoreset_mode", "NextStep"))
    if getattr(mode, "value", mode) != "NextStep":
        raise ConfigError(f"The vector version of {experiment.env} resets by {mode}, not on the next step. {way_out}")
    if has_paired_tuples(env.single_observation_space, env.single_action_space) and pays_each_agent(env):
        raise ConfigError(f"{experiment.env} has several agents, and a vector version can have only one. {way_out}")
    return NativeEnvs(env, experiment.info_metrics)


def _registered(env_id: str, kind: str) -> Any:
    """The class or function behind an id, or None. Gymnasium takes an id without a version to mean the newest."""
    versions = [spec for known, spec in gymnasium.registry.items() if env_id in (known, known.rpartition("-v")[0])]
    entry = getattr(max(versions, key=lambda spec: spec.version or 0, default=None), kind, None)
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _from_registry(make: Any, env_id: str, /, **arguments: Any) -> Any:
    try:
        return make(env_id, **arguments)
    except gymnasium.error.UnregisteredEnv:
        hint = did_you_mean(env_id, gymnasium.registry) or " For an env of your own, write module:Id."
        raise ConfigError(f"No env is registered as {env_id!r}.{hint}") from None


@contextlib.contextmanager
def _making(env: Any) -> Iterator[None]:
    user = f"The env {env!r}" if isinstance(env, str) else "The env"
    try:
        yield
    except ConfigError:
        raise
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise missing_module(user, error) from None
    except _BAD_ARGUMENTS as error:
        raise ConfigError(f"{user} could not be made: {_first_line(error)}") from error
