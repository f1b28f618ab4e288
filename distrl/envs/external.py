"""Envs that outside simulators step: `distrl.External`, and the batch whose slots their clients fill."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium
import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import LAST, TimeStep
from distrl.envs.batch import AGENT, POLL_SECONDS, Envs, StepResult, Tick
from distrl.envs.overrides import Executed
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
        to_spaces(observation_space, action_space, max_items=1)  # This refuses the spaces that no run can have.
        self.observation_space = observation_space
        self.action_space = action_space

    def __call__(self) -> "External":
        """Returns itself, so that it can stand wherever an env's factory can."""
        return self


class ClientRows(NamedTuple):
    """One client's request, checked. Lists cost less than arrays here, since most requests are about one env."""

    envs: list[int]
    step_types: list[int]
    rewards: list[float]
    discounts: list[float]
    observation: list[np.ndarray]  # The leaves.
    info: dict[str, np.ndarray]
    own_rewards: list[float]  # Empty unless the rewards are shaped.
    resumed: list[int]  # As in `StepResult`.
    executed: dict[int, Nest]  # The actions that replaced the policy's, by the index of their env in `envs`.
    answer: Callable[[list[np.ndarray]], None]  # It gets the leaves of the actions.


class _Lost(NamedTuple):
    """The news that these envs' episodes will not go on."""

    envs: list[int]
    are_free: bool  # Whether their client has left, so that another can have the slots.


class ClientEnvs(Envs):
    """A batch of `size` slots for the envs of clients, whose requests are its rows.

    Any thread may call `admit`, `submit` and `lose`. An env's next rows must wait for the answer to its last.

    Attributes:
        address: Where clients connect, for messages.
        poll: If set, `receive` calls it to have requests submitted in its own thread. It takes the most seconds to
            wait, and returns whether anything happened.
    """

    def __init__(self, spaces: Spaces, size: int = 0, info_names: Sequence[str] = (), address: str = "") -> None:
        self.size = size
        self.spaces = {AGENT: spaces}
        self.info_names = tuple(info_names)
        self.address = address
        self.poll: Callable[[float], bool] | None = None
        self._free = list(range(size))
        self._lock = threading.Lock()  # For `_free`.
        self._inbox: queue.SimpleQueue[ClientRows | _Lost] = queue.SimpleQueue()
        self._received: list[ClientRows] = []

    @property
    def taken(self) -> int:
        return self.size - len(self._free)

    def admit(self, count: int) -> list[int] | None:
        """Takes `count` free slots and returns them, or returns None if there are too few."""
        with self._lock:
            if count > len(self._free):
                return None
            envs, self._free = self._free[:count], self._free[count:]
            return envs

    def submit(self, rows: ClientRows) -> None:
        """Queues a request for `receive`."""
        self._inbox.put(rows)

    def lose(self, envs: list[int], are_free: bool = False) -> None:
        """Ends the episodes of `envs` after the rows that have been submitted, and frees their slots if told to."""
        self._inbox.put(_Lost(envs, are_free))

    def start(self, seeds: Sequence[int]) -> None:
        """Does nothing, since clients reset their own envs."""

    def receive(self) -> StepResult:
        self._received = []
        event = self._next_event(POLL_SECONDS)
        while isinstance(event, ClientRows):
            self._received.append(event)
            event = self._next_event(0) if len(self._received) < self.taken else None
        lost = event.envs if event else []
        if event and event.are_free:
            with self._lock:
                self._free = sorted(self._free + lost)
        return self._joined(self._received, lost) if self._received else StepResult(lost=lost)

    def send(self, actions: dict[str, Nest]) -> None:
        leaves = nests.leaves(actions)
        start = 0
        for rows in self._received:
            end = start + len(rows.envs)
            rows.answer([leaf[start:end] for leaf in leaves])
            start = end

    def close(self) -> None:
        """Does nothing, since the connections belong to the port."""

    def _joined(self, requests: list[ClientRows], lost: list[int]) -> StepResult:
        """Returns the rows of several requests as one result."""
        envs = np.array([env for rows in requests for env in rows.envs], np.intp)
        step = TimeStep(
            np.array([step_type for rows in requests for step_type in rows.step_types], np.int32),
            np.array([reward for rows in requests for reward in rows.rewards], np.float32),
            np.array([discount for rows in requests for discount in rows.discounts], np.float32),
            nests.unflatten(self.spaces[AGENT].observation, nests.concatenate([rows.observation for rows in requests])),
        )
        tick = Tick({AGENT: step}, step.step_type == LAST, nests.concatenate([rows.info for rows in requests]))
        if any(rows.own_rewards for rows in requests):
            own_rewards = np.concatenate([rows.own_rewards or rows.rewards for rows in requests])
            tick = tick._replace(own_rewards={AGENT: own_rewards})
        if any(rows.executed for rows in requests):
            executed: Executed = {}
            first = 0
            for rows in requests:
                executed |= {(AGENT, first + row): action for row, action in rows.executed.items()}
                first += len(rows.envs)
            tick = tick._replace(executed=executed)
        return StepResult(envs, tick, lost, [env for rows in requests for env in rows.resumed])

    def _next_event(self, seconds: float) -> ClientRows | _Lost | None:
        if not self.poll:  # Then this is not the main thread, where a signal can make such a wait endless.
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=seconds)
        elif self._inbox.empty() and self.poll(seconds):
            while self._inbox.empty() and self.poll(0):
                pass
        return None if self._inbox.empty() else self._inbox.get()
