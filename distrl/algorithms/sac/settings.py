"""SAC's settings, which its networks are built from."""

import dataclasses

from distrl.learning import Count, Fraction, Positive, QLearning, SettingError, Whole


@dataclasses.dataclass(frozen=True)
class SACSettings(QLearning):
    """The fields of `SAC`, and their checks.

    Attributes:
        tau: How far the target critics move towards the trained ones in each update.
        initial_temperature: The first weight of the entropy bonus, in the unit that the critics count values in.
        target_entropy: The entropy of continuous actions that a temperature steers for.
        amount_entropy: If that is None, it is this much for each of their numbers.
        choice_entropy: The entropy of discrete actions, as a share of the most that their legal choices allow.
        critic_only: Fields that the critics get and the actor does not, such as `['observation/goal']`.
        actor_delay: Env steps in which only the critics learn, so that they do not spoil an actor from `start_from`.
            The warm-up then follows that actor, in place of random actions.
        critic_sizes: The critics' hidden layers. None takes `hidden_sizes`.
        normalize_critics: Normalise the outputs of each hidden layer of the critics.
        bins: The critics predict a distribution over so many values from -5 to 5, and rewards are scaled to fit those.
            None predicts one number.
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
    amount_entropy: float = -1.0
    choice_entropy: Fraction = 0.3
    critic_sizes: tuple[Count, ...] | None = None
    normalize_critics: bool = False
    bins: Count | None = None

    def check(self) -> None:
        if self.bins == 1:
            raise SettingError(self, "bins", "is 1, but must be 2 or more, such as 101, or None.")
        super().check()
