"""Asks an env what its steps would have been worth with other goals, for hindsight.

Each step leaves a note of what `compute_reward` may read besides the goals. When the episode has ended, a copy of the
env answers from those notes. The env itself is not asked: some change as they answer, as AntMaze-v3 draws a new goal.
"""

import contextlib
import copy
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.plain_data import can_pickle
from distrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, SUCCESS_KEYS, Trajectory
from distrl.envs.batch import SyncEnvs, Tick
from distrl.envs.wrappers.layers import layers_of

_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_SCALARS = (bool, int, float, str, type(None), np.generic)
_MOST_NUMBERS, _MOST_ENTRIES = 1024, 64  # In an array and in a container, for an attribute to be noted.
_ROUNDING = 1e-6  # Goals are stored as float32.
_STEPS_TO_SHOW_GOALS_MATTER = 1000
_STEPS_TO_FIND_LEAKS = (250, 1000, 4000)  # After each, the notes so far are searched for the real goal.
_FEWEST_CHANGES = 10  # Of a value, for its order to be no accident.
_ORDERED, _UNORDERED = 1.2, 5.0  # Bounds on `_disorder`.


class _Note(NamedTuple):
    """What `compute_reward` may read at one step, besides the two goals."""

    info: dict[Any, Any]
    attributes: list[dict[str, Any]]  # The small, plain ones of each of `_owners`.
    desired_goals: list[Nest]  # What the env passed to its own `compute_reward`.

    def entries(self) -> dict[tuple[int, Any], Any]:
        """Returns the values by their holder's index and their name. Holder 0 is `info`."""
        return {(place, name): x for place, one in enumerate((self.info, *self.attributes)) for name, x in one.items()}


class _CallRecorder:
    """Takes the place of `compute_reward`, and keeps the arguments of the calls in a step."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.__wrapped__, self.calls = method, list[tuple[Any, ...]]()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.calls.append((*arguments, *keywords.values()))
        return self.__wrapped__(*arguments, **keywords)


class _NoteTaker:
    """Takes the place of an env's `step`, and keeps a pickled `_Note` of the latest one."""

    def __init__(self, env: Any) -> None:
        self.note, self._owners = b"", _owners(env)
        self._reward = _CallRecorder(_methods(env)[_REWARD])
        env.set_wrapper_attr(_REWARD, self._reward)
        self.__wrapped__, env.step = env.step, self

    def __call__(self, action: Any) -> Any:
        self._reward.calls.clear()
        result = self.__wrapped__(action)
        calls = [call for call in self._reward.calls if len(call) == 3]
        infos = [info for info in (result[-1], *(call[2] for call in calls)) if isinstance(info, Mapping)]
        # Success is about the real goal, so it says nothing of another.
        info = {key: value for one in infos for key, value in one.items() if key not in SUCCESS_KEYS}
        info = {key: value for key, value in info.items() if _is_plain(value) or can_pickle(value)}
        attributes = [{name: x for name, x in vars(owner).items() if _is_plain(x)} for owner in self._owners]
        self.note = pickle.dumps(_Note(info, attributes, [call[1] for call in calls]))
        return result


class NotedEnvs(SyncEnvs):
    """A batch whose ticks carry each env's note."""

    def __init__(self, batch: SyncEnvs) -> None:
        self.size, self.spaces, self._batch = batch.size, batch.spaces, batch
        self._takers = [x.step if isinstance(x.step, _NoteTaker) else _NoteTaker(x) for x in batch.gym_envs()]

    def reset(self, seeds: Sequence[int]) -> Tick:
        return self._noted(self._batch.reset(seeds))

    def step(self, actions: dict[str, Nest]) -> Tick:
        return self._noted(self._batch.step(actions))

    def close(self) -> None:
        self._batch.close()

    def first(self, count: int) -> SyncEnvs | None:
        fewer = self._batch.first(count)
        return fewer and NotedEnvs(fewer)

    def _noted(self, tick: Tick) -> Tick:
        return tick._replace(notes=np.array([taker.note for taker in self._takers], object))


class Goals:
    """Asks a copy of an env about other goals. It asks about one at a time, since not every env takes a batch."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self._env = next(iter(envs), None)
        self._methods, self._owners = _methods(self._env), list[Any]()
        self._copies: list[Any] = []
        self._steps, self._goals_matter = 0, False
        self._first_steps: list[tuple[bytes, Nest, Nest, Nest]] = []  # The note, achieved before and after, and goal.

    def __call__(self, rows: Trajectory, notes: np.ndarray, goals: Nest) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rewards and discounts `[T, K]` of an episode's `rows [T+1]` with `goals [T, K, ...]`."""
        if not self._owners:  # By now the env has what its first reset makes.
            twin = _copy_of(self._env, self._copies)
            self._methods, self._owners = _methods(twin), _owners(twin)
        rewards, discounts = np.zeros((2, *nests.leaves(goals)[0].shape[:2]), np.float32)
        for step in range(len(rewards)):
            note = pickle.loads(notes[step])  # noqa: S301 - from a process of our own.
            achieved = nests.take(rows.observation[ACHIEVED_GOAL], step + 1)
            # An env may move its goal in a step, before or after it pays.
            real = [*(nests.take(rows.observation[DESIRED_GOAL], row) for row in (step, step + 1)), *note.desired_goals]
            has_ended = rows.discount[step] == 0
            self._check(_REWARD, rows.reward[step], achieved, real, note)
            if not has_ended:
                self._check(_TERMINATED, 0, achieved, real, note)
            # An end that the real goal does not explain, such as a fall, stands with any goal.
            has_fallen = has_ended and not any(self._answers(_TERMINATED, achieved, real, note))
            for place in range(rewards.shape[1]):
                goal = nests.take(goals, (step, place))
                rewards[step, place] = self._ask(_REWARD, achieved, goal, note)
                discounts[step, place] = not (has_fallen or self._ask(_TERMINATED, achieved, goal, note))
            self._steps += 1
            if self._steps <= _STEPS_TO_FIND_LEAKS[-1]:
                before = nests.take(rows.observation[ACHIEVED_GOAL], step)
                self._first_steps.append((notes[step], *copy.deepcopy((before, achieved, real[0]))))
                if self._steps in _STEPS_TO_FIND_LEAKS:
                    self._check_real_goal_is_unread()
            if not self._goals_matter:
                self._goals_matter = not np.allclose(rewards[step], rows.reward[step], 1e-3, 1e-4)
                self._check_goal_is_read(achieved, note)
        return rewards, discounts

    def _check(self, method: str, given: float, achieved: Nest, real: list[Nest], note: _Note) -> None:
        """Raises unless `method` gives for a real step what the env's `step` gave."""
        answers = []
        for answer in self._answers(method, achieved, real, note):
            if abs(answer - given) <= 1e-4 + 1e-3 * abs(given):
                return
            answers.append(answer)
        if min(answers[len(real) :]) <= given <= max(answers[len(real) :]):
            return
        found = f"paid {given:g}" if method == _REWARD else "went on"
        raise ConfigError(
            f"The env {found} after a step for which its {method}(achieved_goal, desired_goal, info) returns "
            f"{answers[0]:g}, so hindsight would mix two tasks. Have step() return what {method} does, and put what "
            "else that needs, such as a cost, in the step's info. Remove any wrapper that changes rewards or goals, "
            f"or give it a {method} of its own."
        )

    def _answers(self, method: str, achieved: Nest, real: list[Nest], note: _Note) -> Iterator[float]:
        """Yields the answers for the real goals, and then for slightly nearer and further positions.

        Rounding to float32 can cross a threshold.
        """

        def moved(leaf: np.ndarray, goal: np.ndarray) -> np.ndarray:
            step = direction * _ROUNDING * (np.abs(leaf) + np.abs(goal)) * np.sign(leaf * 1.0 - goal)
            return leaf + step if leaf.dtype.kind == "f" else leaf

        yield from (self._ask(method, achieved, goal, note) for goal in real)
        for direction in (-1, 1):  # noqa: B007
            yield from (self._ask(method, nests.map_leaves(moved, achieved, goal), goal, note) for goal in real[:2])

    def _check_goal_is_read(self, achieved: Nest, note: _Note) -> None:
        """Refuses a `compute_reward` that has not depended on the goal so far, and works without one."""
        if self._goals_matter or self._steps != _STEPS_TO_SHOW_GOALS_MATTER:
            return
        try:
            self._ask(_REWARD, achieved, None, note)
        except ConfigError:
            return
        raise ConfigError(
            "The env's compute_reward ignores desired_goal, so hindsight would give other goals the real goal's "
            "reward. Compare its two arguments there, in place of a goal or a distance from self or from info."
        )

    def _check_real_goal_is_unread(self) -> None:
        """Raises if the answer for another goal changes with a noted value that follows the real goal."""
        notes, *columns = zip(*self._first_steps, strict=True)
        entries = [pickle.loads(note).entries() for note in notes]  # noqa: S301
        before, after, goals = map(as_rows, columns)
        by_distance = np.linalg.norm(after - goals, axis=1).argsort()
        near, far = by_distance[0], by_distance[-1]
        achieved, elsewhere = columns[1][far], columns[1][near]

        def verdict(method: str, place: int, change: dict[Any, Any]) -> list[float]:
            note = pickle.loads(notes[far])  # noqa: S301
            (note.info, *note.attributes)[place].update(change)
            return [self._ask(method, achieved, goal, note) for goal in (achieved, elsewhere)]

        for (place, name), value in entries[far].items():
            try:
                values = as_rows([one[place, name] for one in entries])
            except (KeyError, TypeError, ValueError):
                continue
            if not any(follows_goal(values, reached, goals) for reached in (before, after)):
                continue
            others = [entries[near][place, name]]
            if isinstance(value, np.ndarray) and value.shape == np.shape(achieved):  # As if the goal were reached.
                others.append(achieved if np.allclose(values, goals) else np.zeros_like(value))
            for method, other in itertools.product(list(self._methods), others):
                if not np.allclose(verdict(method, place, {}), verdict(method, place, {name: other})):
                    raise ConfigError(
                        f"The env's {method} reads {f'self.{name}' if place else f'info[{name!r}]'}, which depends on "
                        "the real goal, so hindsight would judge other goals wrongly. Work that value out in "
                        f"{method}, from its arguments achieved_goal and desired_goal."
                    )

    def _ask(self, method: str, achieved: Nest, desired: Nest, note: _Note) -> float:
        """Calls a method of the copy, with the attributes and the `info` of one step."""
        if method not in self._methods:
            return 0.0
        for owner, attributes in zip(self._owners, note.attributes, strict=True):
            vars(owner).update(attributes)
        try:
            answer = self._methods[method](achieved, desired, dict(note.info))
            if method == _TERMINATED:
                return float(bool(answer))
            number = np.asarray(answer, float).item()
        except Exception as error:
            if method == _TERMINATED and isinstance(error, NotImplementedError):  # As inherited from GoalEnv.
                del self._methods[method]
                return 0.0
            raise ConfigError(
                f"The env's {method} failed on a goal in hindsight: {type(error).__name__}: {error}. It must return "
                f"one number from two goals and the step's info, which lacks {' and '.join(SUCCESS_KEYS)}, since "
                "those are about the real goal."
            ) from error
        if not math.isfinite(number):
            raise ConfigError(f"The env's {method} returned NaN, infinity or None for a goal in hindsight. Fix it.")
        return float(number)


def _methods(env: Any) -> dict[str, Callable[..., Any]]:
    """Returns the env's `compute_reward`, and its `compute_terminated` if it has one."""
    if not (isinstance(env, gymnasium.Env) and env.has_wrapper_attr(_REWARD)):
        raise ConfigError(
            "hindsight needs a gymnasium env with compute_reward(achieved_goal, desired_goal, info), as "
            "gymnasium-robotics defines it. Add that method to a plain env, or turn hindsight off."
        )
    methods = {name: env.get_wrapper_attr(name) for name in filter(env.has_wrapper_attr, (_REWARD, _TERMINATED))}
    return {
        name: method.__wrapped__ if isinstance(method, _CallRecorder) else method for name, method in methods.items()
    }


def _owners(env: Any) -> list[Any]:
    """Returns the env itself, and the objects that its methods belong to, such as a wrapper or a task."""
    owners = [env.unwrapped, *(getattr(method, "__self__", None) for method in _methods(env).values())]
    return list({id(x): x for x in owners if hasattr(x, "__dict__") and not isinstance(x, type)}.values())


def _copy_of(env: Any, copies: list[Any]) -> Any:
    """Returns a deep copy that shares what cannot be copied, such as a connection. It runs no constructor.

    Keep `copies` alive: a discarded copy of a simulator's handle could close the simulator.
    """
    layers = layers_of(env)
    memo = {id(layer): object.__new__(type(layer)) for layer in layers}
    for layer in layers:
        for name, value in vars(layer).items():
            copies.append(attempt := dict(memo))
            with contextlib.suppress(Exception):
                value, memo = copy.deepcopy(value, attempt), attempt
            vars(memo[id(layer)])[name] = value
    return memo[id(env)]


def _is_plain(value: Any, depth: int = 3) -> bool:
    """Whether a value is small plain data, which is cheap to note at each step."""
    if isinstance(value, _SCALARS):
        return True
    if isinstance(value, np.ndarray):
        return value.size <= _MOST_NUMBERS and not value.dtype.hasobject
    if type(value) not in (dict, list, tuple, set) or len(value) > _MOST_ENTRIES or not depth:
        return False
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return all(_is_plain(part, depth - 1) for part in parts)


def as_rows(values: Sequence[Any]) -> np.ndarray:
    """Returns `[steps, numbers]`. Raises `TypeError` or `ValueError` unless each value has as many numbers."""
    return np.stack([np.concatenate([np.ravel(leaf) for leaf in nests.leaves(x)]).astype(float) for x in values])


def follows_goal(values: np.ndarray, achieved: np.ndarray, goals: np.ndarray) -> bool:
    """Whether `values` are the goals, the offsets from them, or a monotonic function of the distance to them.

    All are `[steps, numbers]`. A relation that also holds with the goals of other steps does not count, since a cost
    of the position alone can have it. The exception is the exact distance to a point other than the origin.
    """
    rng = np.random.default_rng(0)
    order = rng.permutation(len(goals))  # So that equal distances are not in the order of time.
    real, others = goals - achieved, rng.permutation(goals) - achieved

    def same(one: np.ndarray, other: np.ndarray) -> bool:
        return one.shape == other.shape and np.allclose(abs(one), abs(other), 1e-4, 1e-4)

    if same(values, goals):
        return not same(values, goals[order])
    if same(values, real):
        return not same(values, others)
    if values.shape[1] > 1 or np.count_nonzero(np.diff(values[:, 0])) < _FEWEST_CHANGES:
        return False
    if goals.shape[1] > 1 and goals.any() and same(values[:, 0], np.linalg.norm(real, axis=1)):
        return True
    with_real, with_others = (
        min(_disorder(values[order, 0], np.linalg.norm(offsets[order], norm, axis=1)) for norm in (1, 2, np.inf))
        for offsets in (real, others)
    )
    return with_real < _ORDERED and with_others > _UNORDERED


def _disorder(values: np.ndarray, distances: np.ndarray) -> float:
    """Returns how often the values' ranks cross their range as the distance grows. That is 1 if they are monotonic."""
    ranks = np.unique(values.astype(np.float32), return_inverse=True)[1][distances.argsort()]
    return float(abs(np.diff(ranks)).sum() / max(ranks.max(), 1))
