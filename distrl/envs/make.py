"""Builds batches of envs from an `Experiment`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from distrl.core.compare import differences, in_words
from distrl.core.curriculum import parameters_at
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.specs import flat_spaces
from distrl.envs.batch import AGENT, Envs, PlainEnvs, SyncEnvs
from distrl.envs.external import ClientEnvs, External
from distrl.envs.layers import (
    declared_limit,
    inner_envs,
    is_pool,
    layers_of,
    play_whole_games,
    refuse_running_statistics,
)
from distrl.envs.multi_agent import ParallelEnvs
from distrl.envs.names import resolve
from distrl.envs.parameters import follow_parameters
from distrl.envs.places import Place
from distrl.envs.roster import is_parallel, is_turn_based
from distrl.envs.scores import Scored, keep_score, keep_vector_score, refuse_hidden_score
from distrl.envs.spaces import to_spaces
from distrl.envs.streams import give_own_streams, seed_globals
from distrl.envs.trial import try_out, try_out_vector
from distrl.envs.tuples import TupleAgents, has_paired_tuples, pays_each_agent
from distrl.envs.vectors import NativeEnvs, is_vector, vector_batch, with_seeded_pool
from distrl.envs.workers import SubprocessEnvs
from distrl.envs.wrappers import SpaceCheck
from distrl.envs.wrapping import refusing, wrapped_layers
from distrl.system import env_progress
from distrl.system.machine import EnvGrowth, check_room_for_envs

_STARTING, _TRIAL = "its import or its constructor", "its first reset and step"
_LEAST_ENV_BYTES = 500


def make_envs(
    experiment: Experiment,
    size: int,
    runtime: Runtime | None = None,
    for_eval: bool = False,
    first_index: int = 0,
    tries_first: bool = False,
) -> Envs:
    """Eval never uses an env's vector version, which takes no seed for each env."""
    check_room_for_envs(size, size * _LEAST_ENV_BYTES)
    if experiment.vectorization == "native" and not for_eval:
        return _make_native(experiment, size, first_index)
    if experiment.vectorization != "subprocess":
        return make_plain(experiment, size, for_eval, first_index, tries_first)

    def make_share(share: range) -> SyncEnvs:
        envs = make_plain(experiment, len(share), for_eval, first_index + share.start, tries_first)
        if not isinstance(envs, SyncEnvs) or isinstance(envs, NativeEnvs):
            envs.close()
            raise ConfigError(
                "The env is a batch already, and needs no workers. Set Experiment.vectorization to 'plain'."
            )
        return envs

    with env_progress.during(_STARTING):
        names = list(experiment.info_reductions)
        return SubprocessEnvs(make_share, size, runtime or Runtime(), names, for_eval, first_index)


def make_plain(
    experiment: Experiment, size: int, for_eval: bool = False, first_index: int = 0, tries_first: bool = False
) -> Envs:
    """With `tries_first`, the first env takes a trial step before the others are made.

    A factory that returns a whole batch is called once, and its size stands.
    """
    envs: list[Any] = []
    growth = EnvGrowth(size)
    with contextlib.ExitStack() as unless_all_are_made:
        for number in range(size):
            place = _place(experiment, for_eval, first_index + number, size)
            with env_progress.during(_STARTING):
                envs.append(make_wrapped(experiment, place))
            if isinstance(envs[0], External):
                return ClientEnvs(
                    to_spaces(envs[0].observation_space, envs[0].action_space, False, experiment.max_items)
                )
            unless_all_are_made.callback(_close_quietly, envs[-1])
            if is_vector(envs[0]):
                break
            if tries_first and not number:
                with env_progress.during(_TRIAL):
                    try_out(envs[0], batch_of(envs[:1], experiment))
            growth.check(len(envs))
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            raise ConfigError(
                "Experiment.env returned the same env twice, but each call must make a new one. "
                "Write lambda: MyEnv(...), and not lambda: env."
            )
        if is_vector(envs[0]):
            batch = _vector(envs[0], experiment, place, functools.partial(make_wrapped, experiment))
            if tries_first:
                with env_progress.during(_TRIAL):
                    try_out_vector(envs[0], batch.spaces[AGENT])
        else:
            batch = batch_of(envs, experiment)
        if for_eval:
            batch.declared_limit = max(map(declared_limit, envs))
        unless_all_are_made.pop_all()
    return batch


def _place(experiment: Experiment, for_eval: bool, number: int, size: int) -> Place:
    seed = int(np.random.SeedSequence([experiment.seed, number]).generate_state(1)[0]) >> 2
    return Place("eval" if for_eval else "collect", number, size, seed)


def _vector(env: Any, experiment: Experiment, place: Place, make: Callable[[Place], Any]) -> Envs:
    if experiment.check_spaces:
        raise ConfigError("Experiment.check_spaces cannot look inside a vector env. Turn it off, or use the plain env.")
    # Making an env again can be slow, so it is done only where that is the way to seed it.
    takes_seed = place.role == "eval" and "distrl_seed" in _asked_for(experiment, place)
    can_remake = takes_seed or is_pool(layers_of(env)[0])
    remake = (lambda seed: make(place._replace(seed=seed))) if can_remake else None
    return vector_batch(env, remake, experiment.info_reductions)


def _close_quietly(env: Any) -> None:
    with contextlib.suppress(Exception), env_progress.during("close()"):
        env.close()


def batch_of(envs: list[Any], experiment: Experiment) -> SyncEnvs:
    return Scored.if_shaped(_unscored_batch(envs, experiment), envs)


def _unscored_batch(envs: list[Any], experiment: Experiment) -> SyncEnvs:
    # Each one takes the trial step, so that an env's episodes do not depend on its place in a batch.
    if has_paired_tuples(envs[0].observation_space, envs[0].action_space) and all(map(pays_each_agent, envs)):
        envs = [TupleAgents(env) for env in envs]
    if is_parallel(envs[0]) or is_turn_based(envs[0]):
        return ParallelEnvs(envs, experiment.info_reductions, experiment.check_spaces, experiment.max_items)
    if experiment.check_spaces:
        envs = [SpaceCheck(env) for env in envs]
    return PlainEnvs(envs, experiment.info_reductions, experiment.max_items)


def make_wrapped(experiment: Experiment, place: Place) -> Any:
    bare = _make_one(experiment, place)
    if isinstance(bare, External):
        if experiment.wrappers:
            raise ConfigError(
                "Wrappers cannot reach an outside simulator. Apply them there, not in Experiment.wrappers."
            )
        return bare
    layers = wrapped_layers(experiment.wrappers, bare)
    _prepare(layers, experiment, place, from_factory=len(layers_of(bare)))
    return layers[-1]


def _prepare(layers: list[Any], experiment: Experiment, place: Place, from_factory: int) -> None:
    """Has an env follow its parameters, and keeps its results right under its wrappers."""
    stacks = [*map(layers_of, inner_envs(layers[0])), layers]
    for stack in stacks:
        refuse_running_statistics(stack)
        if place.role == "eval":
            refuse_hidden_score(stack[0])
            play_whole_games(stack)
    if experiment.env_parameters:
        follow_parameters(layers, parameters_at(experiment.env_parameters, 0))
    for stack in stacks:
        if is_vector(stack[-1]):
            keep_vector_score(stack)
        else:
            keep_score(stack, from_factory if stack is layers else len(stack))
        if place.role == "eval":
            give_own_streams(stack)


def resolve_env(name: str) -> Any:
    with _making(name):
        return resolve(name)


def _source(experiment: Experiment) -> Any:
    """Returns the env's factory, or its registered id."""
    return experiment.env if callable(experiment.env) else resolve(str(experiment.env))


def _asked_for(experiment: Experiment, place: Place) -> dict[str, Any]:
    source = _source(experiment)
    return place.asked_for(_registered(source, "entry_point") if isinstance(source, str) else source)


def _make_one(experiment: Experiment, place: Place) -> Any:
    arguments = experiment.env_arguments or {}
    with _making(experiment.env):
        source, asked = _source(experiment), _asked_for(experiment, place)
        # After the imports, since many a module seeds them for itself.
        seed_globals(experiment.seed, place.number)
        if isinstance(source, str):
            return _from_registry(gymnasium.make, source, **{"disable_env_checker": True, **asked, **arguments})
        env = source(**asked | arguments)
        if "distrl_seed" not in asked:
            env = with_seeded_pool(env, place.seed)
    if not (isinstance(env, gymnasium.Env | External) or is_vector(env) or is_parallel(env) or is_turn_based(env)):
        is_old = any(kind.__module__.partition(".")[0] == "gym" for kind in type(env).__mro__)
        hint = " It is a gym.Env: port it, or convert it with the shimmy package." * is_old
        hint = hint or " Make its class extend gymnasium.Env, and follow that API." * hasattr(env, "step")
        raise ConfigError(
            f"Experiment.env returned {type(env).__name__}, but must return a gymnasium.Env, a vector env or a "
            f"PettingZoo env.{hint}"
        )
    return env


def _make_native(experiment: Experiment, size: int, first_index: int) -> Envs:
    place = _place(experiment, False, first_index, size)
    way_out = "Set Experiment.vectorization to 'plain' or 'subprocess'."
    env_id = resolve_env(experiment.env) if isinstance(experiment.env, str) else None
    if not isinstance(env_id, str):
        raise ConfigError(f"Only a registered env with one agent can have a vector version. {way_out}")
    if experiment.wrappers or experiment.check_spaces:
        raise ConfigError(f"An env's vector version takes neither wrappers nor check_spaces. {way_out}")
    arguments = {"num_envs": size, "vectorization_mode": "vector_entry_point", **(experiment.env_arguments or {})}
    # It is gone before the vector version is made, so it takes no seat of a simulator's.
    with contextlib.closing(make_plain(experiment, 1, first_index=place.number, tries_first=True)) as plain:
        plain_spaces = list(plain.spaces.values())

    def make(place: Place) -> Any:
        with _making(experiment.env), env_progress.during(_STARTING):
            asked = place.asked_for(_registered(env_id, "vector_entry_point"))
            layers = layers_of(_from_registry(gymnasium.make_vec, env_id, **asked | arguments))
        _prepare(layers, experiment, place, len(layers))
        return layers[-1]

    try:
        batch = _vector(make(place), experiment, place, make)
    except ConfigError as error:
        raise ConfigError(f"{error} {way_out}") from None
    found = differences(flat_spaces(batch.spaces[AGENT]), flat_spaces(plain_spaces[0]))
    if found:
        batch.close()
        problem = f"has other spaces than the plain env, which eval plays: {in_words(found, 'in the plain env', 3)}"
        raise ConfigError(f"The vector version of {experiment.env} {problem}. {way_out}")
    return batch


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


def _making(env: Any) -> contextlib.AbstractContextManager[None]:
    return refusing(f"The env {env!r}" if isinstance(env, str) else "The env", "could not be made")
