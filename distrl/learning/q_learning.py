"""The settings that DQN and SAC share besides replay: a memory, and goals in hindsight."""

import dataclasses
import math

from distrl.core.algorithm import ReplaySpec
from distrl.core.settings import SettingError, Whole, name_of
from distrl.learning.minibatches import Sequences, Transitions
from distrl.learning.settings import OffPolicy
from distrl.networks.recurrent import RecurrentCore

_USUAL_GOALS = 4


@dataclasses.dataclass(frozen=True)
class QLearning(OffPolicy):
    """The settings of `OffPolicy`, and of a memory and hindsight, for an algorithm that learns the values of actions.

    Attributes:
        recurrent_core: A memory after the encoders, such as `@GRU()`. Minibatches are then whole windows, as in R2D2.
        burn_in: With a memory, the steps at a window's start that only bring its stored state up to date.
        hindsight: For an env with goals: how many steps are replayed with a goal that their episode reached later, for
            each one with its own goal. True is 4.
        normalize_critics: Normalise the outputs of each hidden layer of the networks that value actions, as DQN's
            `ensemble` always does.
    """

    recurrent_core: RecurrentCore | None = None
    burn_in: Whole = 8
    hindsight: bool | Whole = False
    normalize_critics: bool = False

    def check(self) -> None:
        name = name_of(self)
        if self.core and self.burn_in >= self.sequence_length:
            problem = f"is {self.burn_in}, but must be below {name}.sequence_length, {self.sequence_length}."
            raise SettingError(self, "burn_in", problem, "sequence_length")
        if self.hindsight and (self.core or self.n_step > 1):
            other = "recurrent_core" if self.core else "n_step"
            fix = "Remove the memory" if self.core else f"Set {name}.n_step to 1"
            raise SettingError(self, "hindsight", f"gives each step another goal, so steps stand alone. {fix}.", other)
        super().check()

    @property
    def core(self) -> RecurrentCore | None:
        """The memory, if there is one."""
        return self.recurrent_core

    @property
    def stride(self) -> int:
        return self.sequence_length - (self.burn_in if self.core else 0)

    def replay(self, num_envs: int) -> ReplaySpec:
        spec = super().replay(num_envs)
        if not self.core:
            return dataclasses.replace(spec, hindsight=_USUAL_GOALS if self.hindsight is True else int(self.hindsight))
        # A minibatch is whole windows, so an update uses up more steps than `batch_size` says.
        steps_per_update = spec.batch // self.fused_updates * self.stride
        ratio = self.updates_per_step * steps_per_update
        return dataclasses.replace(spec, observer="pad", stride=self.stride).with_limiter(samples_per_insert=ratio)

    def batch_items(self) -> int:
        return self.fused_updates * math.ceil(self.batch_size / self.stride) if self.core else super().batch_items()

    def cutter(self) -> Transitions:
        """Returns what cuts a learner's batches into minibatches: `Sequences` with a memory, and else `Transitions`."""
        return Sequences(self, self.burn_in) if self.core else Transitions(self)
