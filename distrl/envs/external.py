"""Envs that are not ours to call: each is a place in a batch, which a client fills."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import LAST, TimeStep
from distrl.envs.batch import AGENT, POLL_SECONDS, Envs, StepResult, Tick
from distrl.envs.spaces import to_spaces


class External:
    """The `env` of a run whose steps come from simulators that call a `distrl.Client`.

    Args:
        observation_space: A gymnasium space.
        action_space: A gymnasium space.
    """

    def __init__(self, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> None:
        for name, space in {"observation_space": observation_space, "action_space": action_space}.items():
            if not isinstance(space, gymnasium.Space):
                raise ConfigError(
                    f"{name} is {space!r:.80}, but must be a space, such as gymnasium.spaces.Discrete(2)."
                )
        to_spaces(observation_space, action_space, max_items=1)
        self.observation_space, self.action_space = observation_space, action_space

    def __call__(self) -> "External":
        """So that it can stand wherever a factory can."""
        return self


class Rows(NamedTuple):
    """One request, checked. Lists cost less than arrays here, since most requests are about one env."""

    envs: list[int]
    step_types: list[int]
    rewards: list[float]
    discounts: list[float]
    observation: list[np.ndarray]  # The leaves.
    info: dict[str, np.ndarray]
    own_rewards: list[float]  # Empty unless the rewards are shaped.
    resumed: list[int]
    answer: Callable[[list[np.ndarray]], None]  # It gets the leaves of the actions.


class _Lost(NamedTuple):
    envs: list[int]
    are_free: bool


class ClientEnvs(Envs):
    """Any thread may call `admit`, `submit` and `lose`. An env's next rows must wait for the answer to its last."""

    def __init__(self, spaces: Spaces, size: int = 0, info_names: Sequence[str] = (), address: str = "") -> None:
        self.address = address
        self.size, self.spaces, self.info_names = size, {AGENT: spaces}, tuple(info_names)
        self._free, self._lock = list(range(size)), threading.Lock()
        self._inbox: queue.SimpleQueue[Rows | _Lost] = queue.SimpleQueue()
        self._asked: list[Rows] = []
        # If set, it brings rows in the calling thread, for some seconds at most, and says whether anything happened.
        self.fetch: Callable[[float], bool] | None = None

    @property
    def taken(self) -> int:
        return self.size - len(self._free)

    def admit(self, count: int) -> list[int] | None:
        with self._lock:
            if count > len(self._free):
                return None
            envs, self._free = self._free[:count], self._free[count:]
            return envs

    def submit(self, rows: Rows) -> None:
        self._inbox.put(rows)

    def lose(self, envs: list[int], are_free: bool = False) -> None:
        self._inbox.put(_Lost(envs, are_free))

    def start(self, seeds: Sequence[int]) -> None:
        pass  # Clients reset their own envs.

    def receive(self) -> StepResult:
        self._asked, event = [], self._next(POLL_SECONDS)
        while isinstance(event, Rows):
            self._asked.append(event)
            event = self._next(0) if len(self._asked) < self.taken else None
        lost = event.envs if isinstance(event, _Lost) else []
        if isinstance(event, _Lost) and event.are_free:
            with self._lock:
                self._free = sorted(self._free + lost)
        return self._joined(self._asked, lost) if self._asked else StepResult(lost=lost)

    def send(self, actions: dict[str, Nest]) -> None:
        leaves, start = nests.leaves(actions), 0
        for rows in self._asked:
            end = start + len(rows.envs)
            rows.answer([leaf[start:end] for leaf in leaves])
            start = end

    def close(self) -> None:
        pass

    def _joined(self, requests: list[Rows], lost: list[int]) -> StepResult:
        columns: list[Any] = [*zip(*requests, strict=True)][:4]
        envs, step_types, rewards, discounts = (
            np.array([*itertools.chain(*column)], dtype)
            for column, dtype in zip(columns, (np.intp, np.int32, np.float32, np.float32), strict=True)
        )
        leaves = nests.concatenate([rows.observation for rows in requests])
        step = TimeStep(step_types, rewards, discounts, nests.unflatten(self.spaces[AGENT].observation, leaves))
        tick = Tick({AGENT: step}, step_types == LAST, nests.concatenate([rows.info for rows in requests]))
        if any(rows.own_rewards for rows in requests):
            own = np.concatenate([rows.own_rewards or rows.rewards for rows in requests])
            tick = tick._replace(own_rewards={AGENT: own})
        return StepResult(envs, tick, lost, [env for rows in requests for env in rows.resumed])

    def _next(self, seconds: float) -> Rows | _Lost | None:
        if not self.fetch:  # Then this is not the main thread, where a signal can make such a wait endless.
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=seconds)
        elif self._inbox.empty() and self.fetch(seconds):
            while self._inbox.empty() and self.fetch(0):
                pass
        return None if self._inbox.empty() else self._inbox.get()
