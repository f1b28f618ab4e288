"""Batches of envs that keep their own time: each hands over whichever rows are ready."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrl.core import pulse
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.envs.batch import Envs, Tick

NONE = np.zeros(0, np.intp)
POLL_SECONDS = 0.1


class Handover(NamedTuple):
    envs: np.ndarray = NONE  # Whose rows the tick has.
    tick: Tick | None = None
    lost: Sequence[int] = ()  # The envs whose episodes end with the last row that they have given, even in this tick.
    resumed: Sequence[int] = ()  # The envs whose `FIRST` row is from the middle of an episode.


class PacedEnvs(abc.ABC):
    """Each tick is answered with `send` before the next is received. As in lockstep, a reset takes a step."""

    size: int
    spaces: dict[str, Spaces]  # By agent.
    takes_turns = False
    declared_limit = 0  # The most steps of an episode, if the env says.
    rebuilds = 0  # Of envs that have failed.

    @property
    def taken(self) -> int:
        """How many of its places have an env."""
        return self.size

    @abc.abstractmethod
    def start(self, seeds: Sequence[int]) -> None:
        """Resets every env. Rows from before are never handed over."""

    @abc.abstractmethod
    def receive(self) -> Handover:
        """If it can, it returns after `POLL_SECONDS`, even with no tick."""

    @abc.abstractmethod
    def send(self, actions: dict[str, Nest]) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


AnyEnvs = Envs | PacedEnvs


def is_uneven(envs: AnyEnvs) -> bool:
    """Whether the number of rows that a policy acts on can change from one call to the next."""
    return isinstance(envs, PacedEnvs) or envs.takes_turns


def as_paced(envs: AnyEnvs) -> PacedEnvs:
    return envs if isinstance(envs, PacedEnvs) else _Together(envs)


class _Together(PacedEnvs):
    def __init__(self, envs: Envs) -> None:
        self.size, self.spaces, self.takes_turns = envs.size, envs.spaces, envs.takes_turns
        self._envs, self._all = envs, np.arange(envs.size)

    def start(self, seeds: Sequence[int]) -> None:
        with pulse.during(pulse.STEP):
            self._tick = self._envs.reset(seeds)

    def receive(self) -> Handover:
        return Handover(self._all, self._tick)

    def send(self, actions: dict[str, Nest]) -> None:
        with pulse.during(pulse.STEP):
            self._tick = self._envs.step(actions)

    def close(self) -> None:
        self._envs.close()
