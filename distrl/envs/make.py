"""Builds batches of envs from an `Experiment`."""

import contextlib
import functools
import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from distrl.core.compare import differences, in_words
from distrl.core.curriculum import parameters_at
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.scripts import import_module
from distrl.core.specs import flat_spaces
from distrl.envs.batch import AGENT, Envs, PlainEnvs, SyncEnvs
from distrl.envs.eval_episodes import number_episodes
from distrl.envs.external import ClientEnvs, External
from distrl.envs.instance import EnvInstance
from distrl.envs.multi_agent.batch import MultiAgentEnvs
from distrl.envs.multi_agent.teams import TupleAgents, has_paired_tuples, pays_each_agent
from distrl.envs.overrides import convert_overrides
from distrl.envs.parameters import follow_parameters
from distrl.envs.slots import Slot
from distrl.envs.spaces import to_spaces
from distrl.envs.tensors import Simulator, convert_tensors, has_tensors, with_arrays
from distrl.envs.trial import check_first_step, check_vector_env
from distrl.envs.vectors import NativeEnvs, vector_batch, with_seeded_pool
from distrl.envs.wrappers.apply import as_config_error, wrapped_layers
from distrl.envs.wrappers.builtin import SpaceCheck
from distrl.envs.wrappers.layers import (
    declared_limit,
    ignore_lost_lives,
    inner_envs,
    is_parallel,
    is_pool,
    is_turn_based,
    is_vector,
    layers_of,
    refuse_running_statistics,
)
from distrl.envs.wrappers.rewards import (
    OwnRewardEnvs,
    record_own_rewards,
    record_own_vector_rewards,
    refuse_hidden_rewards,
)
from distrl.envs.wrappers.seeding import isolate_random_state, seed_globals, seed_unseeded
from distrl.system import env_progress
from distrl.system.machine import EnvGrowth, require_memory_for_envs

_STARTING, _TRIAL = "its import or its constructor", "its first reset and step"
_LEAST_ENV_BYTES = 500
# The modules that register well-known ids.
_HOMES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "Foraging-": "lbforaging"}
_HOMES |= dict.fromkeys(("FetchReach", "FetchPush", "FetchSlide", "FetchPickAndPlace"), "gymnasium_robotics")
# The releases of mpe2 for Python 3.10 have this env under its earlier name. It plays the same.
_EARLIER_NAMES = {"simple_spread_v4": "simple_spread_v3"}


def make_envs(
    experiment: Experiment,
    size: int,
    runtime: Runtime | None = None,
    for_eval: bool = False,
    first_index: int = 0,
    tries_first: bool = False,
) -> Envs:
    """Returns a batch of `size` envs, vectorised as the experiment says.

    Eval never uses an env's vector version, since that takes no seed for each env.
    """
    require_memory_for_envs(size, size * _LEAST_ENV_BYTES)
    if experiment.vectorization == "native" and not for_eval:
        return _make_native(experiment, size, first_index)
    runtime = runtime or Runtime()
    if experiment.vectorization != "subprocess":
        return make_plain(experiment, size, for_eval, first_index, tries_first, runtime.is_deterministic)
    from distrl.envs.workers import SubprocessEnvs  # Late, since not every system can fork.

    def make_share(share: range) -> SyncEnvs:
        first = first_index + share.start
        envs = make_plain(experiment, len(share), for_eval, first, tries_first, runtime.is_deterministic)
        if not isinstance(envs, SyncEnvs) or isinstance(envs, NativeEnvs):
            envs.close()
            raise ConfigError(
                "The env is a batch already, and needs no workers. Set Experiment.vectorization to 'plain'."
            )
        return envs

    with env_progress.during(_STARTING):
        names = list(experiment.info_reductions)
        return SubprocessEnvs(make_share, size, runtime, names, for_eval or runtime.is_deterministic, first_index)


def make_plain(
    experiment: Experiment,
    size: int,
    for_eval: bool = False,
    first_index: int = 0,
    tries_first: bool = False,
    seeds_all: bool = False,
) -> Envs:
    """Returns a batch of envs in this process.

    With `tries_first`, the first env takes a trial step before the others are made. A factory that returns a whole
    batch is called once, and its size stands. `seeds_all` is for envs that ignore the seed of a reset.
    """
    envs: list[Any] = []
    growth = EnvGrowth(size)
    with contextlib.ExitStack() as cleanup:
        for number in range(size):
            slot = _slot(experiment, for_eval, first_index + number, size)
            with env_progress.during(_STARTING):
                envs.append(make_wrapped(experiment, slot))
            if isinstance(envs[0], External):
                return ClientEnvs(
                    to_spaces(envs[0].observation_space, envs[0].action_space, False, experiment.max_items)
                )
            cleanup.callback(_close_quietly, envs[-1])
            for index, one in enumerate(_with_inner(envs[-1]) if seeds_all else ()):
                seed_unseeded(layers_of(one), slot.seed + (index << 30))
            if is_vector(envs[0]):
                break
            if tries_first and not number:
                with env_progress.during(_TRIAL):
                    check_first_step(envs[0], batch_of(envs[:1], experiment))
            growth.check(len(envs))
        if len({id(_origin(env)) for env in envs}) < len(envs):
            raise ConfigError(
                "Experiment.env returned the same env twice, but each call must make a new one. "
                "Write lambda: MyEnv(...), and not lambda: env."
            )
        if is_vector(envs[0]):
            batch = _vector(envs[0], experiment, slot, functools.partial(make_wrapped, experiment))
            if tries_first:
                with env_progress.during(_TRIAL):
                    check_vector_env(envs[0], batch.spaces[AGENT])
            batch.is_made_once = has_tensors(envs[0])
        else:
            batch = batch_of(envs, experiment)
        is_instance = isinstance(experiment.env, EnvInstance)
        if for_eval or is_instance:  # Eval may share the collector's instance.
            batch.declared_limit = max(map(declared_limit, envs))
        batch.is_made_once |= is_instance
        batch.origins = {id(_origin(one)) for env in envs for one in _with_inner(env)}
        cleanup.pop_all()
    return batch


def _with_inner(env: Any) -> list[Any]:
    """Returns an env, and if it is a vector env in this process, the envs inside it."""
    return [env, *inner_envs(layers_of(env)[0])]


def _origin(env: Any) -> Any:
    """Returns the object beneath all wrappers, distrl's own too."""
    bare = getattr(env, "unwrapped", env)
    return bare.layers[0] if isinstance(bare, Simulator) else bare


def _slot(experiment: Experiment, for_eval: bool, number: int, size: int) -> Slot:
    """Returns the slot of the env with this index in the run."""
    seed = int(np.random.SeedSequence([experiment.seed, number]).generate_state(1)[0]) >> 2
    return Slot("eval" if for_eval else "collect", number, size, seed)


def _vector(env: Any, experiment: Experiment, slot: Slot, make: Callable[[Slot], Any]) -> Envs:
    """Returns the batch that steps a vector env. `make` builds that env again."""
    if experiment.check_spaces:
        raise ConfigError("Experiment.check_spaces cannot look inside a vector env. Turn it off, or use the plain env.")
    # Making an env again can be slow, so it is done only where that is the way to seed it.
    takes_seed = slot.role == "eval" and "distrl_seed" in _slot_arguments(experiment, slot)
    can_remake = takes_seed or is_pool(layers_of(env)[0])
    remake = (lambda seed: make(slot._replace(seed=seed))) if can_remake else None
    return vector_batch(env, remake, experiment.info_reductions)


def _close_quietly(env: Any) -> None:
    with contextlib.suppress(Exception), env_progress.during("close()"):
        env.close()


def batch_of(envs: list[Any], experiment: Experiment) -> SyncEnvs:
    """Returns the batch that steps these wrapped envs, and reports their own rewards."""
    return OwnRewardEnvs.if_shaped(_plain_batch(envs, experiment), envs)


def _plain_batch(envs: list[Any], experiment: Experiment) -> SyncEnvs:
    """Returns a batch for one agent or for several, as the envs need."""
    # Each one takes the trial step, so that an env's episodes do not depend on its place in a batch.
    if has_paired_tuples(envs[0].observation_space, envs[0].action_space) and all(map(pays_each_agent, envs)):
        envs = [TupleAgents(env) for env in envs]
    if is_parallel(envs[0]) or is_turn_based(envs[0]):
        return MultiAgentEnvs(envs, experiment.info_reductions, experiment.check_spaces, experiment.max_items)
    if experiment.check_spaces:
        envs = [SpaceCheck(env) for env in envs]
    return PlainEnvs(envs, experiment.info_reductions, experiment.max_items)


def make_wrapped(experiment: Experiment, slot: Slot) -> Any:
    """Makes one env, with the experiment's wrappers around it."""
    bare = _make_one(experiment, slot)
    if isinstance(bare, External):
        if experiment.wrappers:
            raise ConfigError(
                "Wrappers cannot reach an outside simulator. Apply them there, not in Experiment.wrappers."
            )
        return bare
    layers = wrapped_layers(experiment.wrappers, bare)
    from_factory = len(layers_of(bare))
    convert_tensors(layers[from_factory:])
    _prepare(layers, experiment, slot, from_factory)
    return layers[-1]


def _prepare(layers: list[Any], experiment: Experiment, slot: Slot, from_factory: int) -> None:
    """Makes an env follow its parameters, and keeps its rewards and seeds right beneath its wrappers."""
    stacks = [*map(layers_of, inner_envs(layers[0])), layers]
    for stack in stacks:
        refuse_running_statistics(stack)
        convert_overrides(stack)
        if slot.role == "eval":
            refuse_hidden_rewards(stack[0])
            ignore_lost_lives(stack)
    if experiment.env_parameters:
        follow_parameters(layers, parameters_at(experiment.env_parameters, 0))
    for stack in stacks:
        if is_vector(stack[-1]):
            record_own_vector_rewards(stack)
        else:
            record_own_rewards(stack, from_factory if stack is layers else len(stack))
        if slot.role == "eval":
            isolate_random_state(stack)
        number_episodes(stack, experiment)


def resolve_env(name: str) -> Any:
    """Does what `resolve` does, and turns a failed import into a `ConfigError`."""
    with _making(name):
        return resolve(name)


def _source(experiment: Experiment) -> Any:
    """Returns the env's factory, or its registered id."""
    return experiment.env if callable(experiment.env) else resolve(str(experiment.env))


def _slot_arguments(experiment: Experiment, slot: Slot) -> dict[str, Any]:
    """Returns the `distrl_` arguments that the env's factory asks for."""
    source = _source(experiment)
    return slot.arguments_for(_registered(source, "entry_point") if isinstance(source, str) else source)


def _make_one(experiment: Experiment, slot: Slot) -> Any:
    """Calls the env's factory, and checks what kind of thing it returns."""
    arguments = experiment.env_arguments or {}
    with _making(experiment.env):
        source, asked = _source(experiment), _slot_arguments(experiment, slot)
        # After the imports, since many a module seeds them for itself.
        seed_globals(experiment.seed, slot.number)
        if isinstance(source, str):
            arguments = {"disable_env_checker": True, **asked, **arguments}
            return with_arrays(_from_registry(gymnasium.make, source, **arguments))
        env = with_arrays(source(**asked | arguments))
        if "distrl_seed" not in asked:
            env = with_seeded_pool(env, slot.seed)
    if not (isinstance(env, gymnasium.Env | External) or is_vector(env) or is_parallel(env) or is_turn_based(env)):
        is_old = any(kind.__module__.partition(".")[0] == "gym" for kind in type(env).__mro__)
        hint = " Make its class extend gymnasium.Env, and follow that API." if hasattr(env, "step") else ""
        if is_old:
            hint = " It is a gym.Env: port it, or convert it with the shimmy package."
        raise ConfigError(
            f"Experiment.env returned {type(env).__name__}, but must return a gymnasium.Env, a vector env or a "
            f"PettingZoo env.{hint}"
        )
    return env


def _make_native(experiment: Experiment, size: int, first_index: int) -> Envs:
    """Returns a batch of a registered env's vector version, if that has the plain env's spaces."""
    slot = _slot(experiment, False, first_index, size)
    way_out = "Set Experiment.vectorization to 'plain' or 'subprocess'."
    env_id = resolve_env(experiment.env) if isinstance(experiment.env, str) else None
    if not isinstance(env_id, str):
        raise ConfigError(f"Only a registered env with one agent can have a vector version. {way_out}")
    if experiment.wrappers or experiment.check_spaces:
        raise ConfigError(f"An env's vector version takes neither wrappers nor check_spaces. {way_out}")
    arguments = {"num_envs": size, "vectorization_mode": "vector_entry_point", **(experiment.env_arguments or {})}
    # It is gone before the vector version is made, so it takes no seat of a simulator's.
    with contextlib.closing(make_plain(experiment, 1, first_index=slot.number, tries_first=True)) as plain:
        plain_spaces = list(plain.spaces.values())

    def make(slot: Slot) -> Any:
        with _making(experiment.env), env_progress.during(_STARTING):
            asked = slot.arguments_for(_registered(env_id, "vector_entry_point"))
            layers = layers_of(with_arrays(_from_registry(gymnasium.make_vec, env_id, **asked | arguments)))
        _prepare(layers, experiment, slot, len(layers))
        return layers[-1]

    try:
        batch = _vector(make(slot), experiment, slot, make)
    except ConfigError as error:
        raise ConfigError(f"{error} {way_out}") from None
    found = differences(flat_spaces(batch.spaces[AGENT]), flat_spaces(plain_spaces[0]))
    if found:
        batch.close()
        problem = f"has other spaces than the plain env, which eval plays: {in_words(found, 'in the plain env', 3)}"
        raise ConfigError(f"The vector version of {experiment.env} {problem}. {way_out}")
    return batch


def _registered(env_id: str, kind: str) -> Any:
    """Returns the class or function that an id has as its entry point of this `kind`, or None."""
    entry = getattr(_newest_spec(env_id), kind, None)
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _from_registry(make: Any, env_id: str, /, **arguments: Any) -> Any:
    """Calls gymnasium's `make` or `make_vec`, and suggests a similar id for an unknown one."""
    try:
        return make(env_id, **arguments)
    except gymnasium.error.UnregisteredEnv:
        hint = did_you_mean(env_id, gymnasium.registry) or " For an env of your own, write module:Id."
        raise ConfigError(f"No env is registered as {env_id!r}.{hint}") from None


def _making(env: Any) -> contextlib.AbstractContextManager[None]:
    return as_config_error(f"The env {env!r}" if isinstance(env, str) else "The env", "could not be made")


def resolve(name: str) -> str | Callable[..., Any]:
    """Imports what the name needs, and returns the factory that it names, or else the id to ask gymnasium for."""
    module, _, last = name.rpartition(":")
    module = module.removesuffix(".py") or next(
        (home for prefix, home in _HOMES.items() if last.startswith(prefix)), ""
    )
    if module:
        import_module(module)
    parts = last.split(".")
    if not all(part.isidentifier() for part in parts) or _newest_spec(last):
        return last
    if not module and len(parts) == 1 and not importlib.util.find_spec(last):
        return last
    found = import_module(module or parts.pop(0))
    for part in parts:
        found = _member(found, part)
    return _factory(found, name)


def _newest_spec(env_id: str) -> EnvSpec | None:
    """Returns the registry's entry for an id. Gymnasium takes an id without a version to mean the newest."""
    versions = [spec for known, spec in gymnasium.registry.items() if env_id in (known, known.rpartition("-v")[0])]
    return max(versions, key=lambda spec: spec.version or 0) if versions else None


def _member(parent: Any, name: str) -> Any:
    """Returns a submodule or an attribute, and imports it if need be."""
    submodules = [info.name for info in pkgutil.iter_modules(vars(parent).get("__path__", []))]
    if name not in submodules and _EARLIER_NAMES.get(name) in submodules:
        name = _EARLIER_NAMES[name]
    if name in submodules and name not in vars(parent):
        return importlib.import_module(f"{parent.__name__}.{name}")
    if not hasattr(parent, name):
        hint = did_you_mean(name, [*submodules, *dir(parent), *gymnasium.registry])
        owner = getattr(parent, "__name__", parent)
        raise ConfigError(f"No env is registered as {name!r}, and {owner} has nothing of that name.{hint}")
    return getattr(parent, name)


def _factory(found: Any, name: str) -> Callable[..., Any]:
    """Returns the function that makes the env, given that function or a PettingZoo module."""
    if isinstance(found, ModuleType):
        # A module with only `env` is turn-based.
        found = getattr(found, "parallel_env", None) or getattr(found, "env", None)
    if not callable(found):
        raise ConfigError(
            f"The env {name!r} is neither a function nor a module with a parallel_env or an env. "
            "Write module:function, or module:Id for an id that the module registers."
        )
    return found
