"""`distrl.evaluate`: plays a trained policy or a rule on seeded episodes, so that any two can be compared."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from distrl.acting.episodes import OVERRIDDEN_SHARE
from distrl.acting.trained import TrainedPolicy
from distrl.algorithms.baseline import Random
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.core.statistics import interval
from distrl.envs.batch import AGENT
from distrl.envs.eval_episodes import episode_seeds
from distrl.envs.infos import numbers_in
from distrl.envs.instance import EnvInstance, is_instance
from distrl.envs.make import make_wrapped
from distrl.envs.overrides import OVERRIDE, checked_actions
from distrl.envs.slots import Slot
from distrl.envs.spaces import REWARD, conform, to_spec
from distrl.envs.wrappers.layers import declared_limit, is_vector
from distrl.envs.wrappers.rewards import recorder_of
from distrl.envs.wrappers.seeding import OwnGenerators, seed_globals

_LONGEST_EPISODE = 1_000_000  # Steps, unless the env declares a higher limit.
_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "sum": math.fsum,
    "mean": lambda values: math.fsum(values) / len(values),
    "max": max,
    "last": lambda values: values[-1],
}


def evaluate(policy: Any, env: Any, episodes: int = 10, seed: int = 0) -> dict[str, Any]:
    """Plays seeded episodes, and returns `return_mean`, its 95% `return_interval`, and a row for each in `episodes`.

    A row has the episode's `seed`, `return` and `length`. For each number in `info`, it has `info/<key>/sum`, and the
    same for `mean`, `max` and `last`. The result has the means of those too.

    Args:
        policy: What `distrl.load_policy` returns, which acts greedily, or a function from an observation to an action.
            If it has a `reset` method, that is called before each episode.
        env: A gymnasium id, or a class or function that makes an env. A loaded policy plays those inside its run's
            wrappers. Or an env itself, which is played as it is.
        episodes: How many to play.
        seed: Chooses the episodes. The same seed gives any policy the same ones, and none has picked a checkpoint.
    """
    act = getattr(policy, "act", policy)
    if not callable(act):
        raise ConfigError(f"policy is {policy!r:.200}, but must be a function, or come from distrl.load_policy.")
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise ConfigError(f"{name} is {value!r}, but must be a whole number, {least} or more.")
    source = EnvInstance(env) if is_instance(env) else env
    experiment = Experiment(source, algorithm=Random(), seed=seed, eval_episodes=episodes)
    with OwnGenerators().in_use(), _opened(experiment, policy) as made:
        rows = [_play(policy, act, made, one) for one in episode_seeds(experiment, episodes, fresh=True)]
    returns = [row["return"] for row in rows]
    result: dict[str, Any] = {
        "return_mean": float(np.mean(returns)),
        "return_interval": tuple(map(float, interval(returns))) if len(rows) > 1 else (-math.inf, math.inf),
        "length_mean": float(np.mean([row["length"] for row in rows])),
    }
    for name in dict.fromkeys(name for row in rows for name in row if name not in ("seed", "return", "length")):
        if name.endswith("/sum") or name == OVERRIDDEN_SHARE:  # Where it is absent, nothing has happened.
            rows = [row | {name: row.get(name, 0.0)} for row in rows]
        result[name] = float(np.mean([row[name] for row in rows if name in row]))
    return result | {"episodes": rows}


@contextlib.contextmanager
def _opened(experiment: Experiment, policy: Any) -> Iterator[gymnasium.Env]:
    """Yields the env as eval would make it. An instance is left as it was."""
    with contextlib.ExitStack() as stack:
        if isinstance(experiment.env, EnvInstance):
            stack.enter_context(experiment.env.borrowed())
        elif isinstance(policy, TrainedPolicy):
            experiment = dataclasses.replace(experiment, wrappers=tuple(stack.enter_context(policy._wrappers())))
        env = make_wrapped(experiment, Slot("eval", 0, seed=experiment.seed))
        stack.callback(getattr(env, "close", lambda: None))
        if not isinstance(env, gymnasium.Env) or is_vector(env):
            raise ConfigError("distrl.evaluate plays one gymnasium env with one agent. For others, use `distrl play`.")
        if isinstance(policy, TrainedPolicy) and _form_of(policy.action_space) != _form_of(env.action_space):
            raise ConfigError(f"The policy's actions are {policy.action_space}, but this env takes {env.action_space}.")
        yield env


def _form_of(space: gymnasium.Space) -> Any:
    return nests.map_leaves(lambda spec: (spec.categorical, spec.size), to_spec(space, "action"))


def _play(policy: Any, act: Callable[..., Any], env: gymnasium.Env, seed: int) -> dict[str, Any]:
    """Plays one episode, and returns its row."""
    seed_globals(seed)
    observation, _ = env.reset(seed=seed)
    getattr(policy, "reset", lambda: None)()
    if recorder := recorder_of(env):
        recorder.totals = {}
    limit = max(_LONGEST_EPISODE, declared_limit(env))
    total, overridden, executed = 0.0, 0, None
    values: dict[str, list[float]] = {}
    for length in range(1, limit + 1):
        more = {"executed": executed} if isinstance(policy, TrainedPolicy) else {}
        observation, reward, terminated, truncated, info = env.step(act(observation, **more))
        conform(REWARD, [reward], 1, "reward")
        total += np.asarray(reward, float).item()
        info = dict(info or {})
        if (executed := info.pop(OVERRIDE, None)) is not None:
            overridden += 1
            checked_actions(to_spec(env.action_space, "action"), [executed])
        for name, value in numbers_in(info).items():
            values.setdefault(name, []).append(value)
        if terminated or truncated:
            row = {"seed": seed, "return": recorder.totals.get(AGENT, total) if recorder else total, "length": length}
            row |= {OVERRIDDEN_SHARE: overridden / length} if overridden else {}
            return row | {f"info/{key}/{how}": f(x) for key, x in values.items() for how, f in _REDUCTIONS.items()}
    raise ConfigError(f"An episode has not ended in {limit:,} steps. Wrap the env in gymnasium.wrappers.TimeLimit.")
