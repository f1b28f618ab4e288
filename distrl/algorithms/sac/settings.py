"""SAC's settings."""

import dataclasses

from distrl.learning import Count, Fraction, Positive, QLearning, SettingError, Whole

_LEAST_BINS = 11  # With fewer, the ends of the range would bias every value.


@dataclasses.dataclass(frozen=True)
class SACSettings(QLearning):
    """The fields of `SAC`, and their checks.

    Attributes:
        tau: How far the target critics move towards the trained ones in each update.
        initial_temperature: The first weight of the entropy bonus. With `bins`, it is multiplied by `1 - gamma`.
        target_entropy: The entropy of continuous actions that a temperature steers for. None leaves it to
            `entropy_per_dimension`.
        entropy_per_dimension: The target entropy for each dimension of a continuous action.
        discrete_entropy: The target entropy of discrete actions, as a share of the most that their legal choices allow.
        critic_only: Fields that the critics get and the actor does not, such as `['observation/goal']`.
        actor_delay: Env steps in which only the critics learn, so that they do not spoil an actor from `start_from`.
            The warm-up then follows that actor, in place of random actions.
        critic_sizes: The critics' hidden layers. None takes `hidden_sizes`.
        bins: The critics predict a distribution over so many values from -5 to 5, and rewards are scaled to fit those.
            At least 11. None predicts one number.
    """

    more_hyperparameters = ("tau",)
    keeps_constraints = True

    fused_updates: Count = 16
    tau: Fraction = 0.005
    initial_temperature: Positive = 1.0
    target_entropy: float | None = None
    hidden_sizes: tuple[Count, ...] = (256, 256)
    critic_only: tuple[str, ...] = ()
    actor_delay: Whole = 0
    entropy_per_dimension: float = -1.0
    discrete_entropy: Fraction = 0.3
    critic_sizes: tuple[Count, ...] | None = None
    bins: Count | None = None

    def check(self) -> None:
        if self.bins and self.bins < _LEAST_BINS:
            raise SettingError(self, "bins", f"is {self.bins}, but must be {_LEAST_BINS} or more, such as 101.")
        super().check()

    def entropy_for(self, amounts: int) -> float:
        """Returns the target entropy of a continuous action with so many dimensions."""
        return self.entropy_per_dimension * amounts if self.target_entropy is None else self.target_entropy
