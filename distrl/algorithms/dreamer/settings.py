"""Dreamer's settings, which its networks are built from."""

import dataclasses
from typing import Literal

from distrl.learning import Count, Fraction, OffPolicy, Positive, ReplaySpec, Schedule, SettingError, Whole


@dataclasses.dataclass(frozen=True)
class DreamerSettings(OffPolicy):
    """The fields of `Dreamer`, and their checks.

    Attributes:
        batch_size: Replayed steps in one update: whole windows, less their burn-in.
        updates_per_step: Updates for each stored row after the warm-up. Times `batch_size`, it is the train ratio.
        sequence_length: Env steps in a stored window: 2 or more besides the burn-in.
        n_step: Must be 1. `trace_lambda` takes its place.
        prioritized: The share of each batch that is sampled by the model's loss. True is all of it.
        hidden_sizes: The hidden layers of the actor, the critic, and the encoder and decoder of vectors. The first is
            also the width of the model's other layers.
        optimizer: None is `@LaProp()`.
        burn_in: The steps at a window's start that only bring its stored state up to date.
        fresh_first: Train on each new window once, ahead of any sample.
        memory_size: The size of the model's recurrent state, the paper's h. A multiple of `blocks`.
        blocks: Into how many blocks the recurrent weights are divided.
        latents: How many categorical variables the model samples at each step, the paper's z.
        classes: The classes of each, 2 or more.
        cnn_depth: The convolutions of images have 2, 3, 4 and 4 times as many channels.
        bins: How many values rewards and returns are predicted as a mixture of. An odd number from 3 on.
        horizon: Steps that are imagined from each replayed one.
        trace_lambda: How far returns look ahead: 0 is one step, 1 is to the horizon.
        entropy_weight: The weight of the entropy bonus, against returns that are scaled to a range of 1.
        tau: How far the slow critic moves towards the trained one in each update.
        free_nats: A KL between the posterior and the prior below this trains neither.
        representation_weight: The weight of the KL that makes the latents predictable.
        replay_value_weight: The weight of the critic's loss on real rewards, which also trains the model.
        warmup_updates: Over this many updates, the learning rate rises from 0.
    """

    more_hyperparameters = ("trace_lambda", "entropy_weight", "tau")

    gamma: Fraction = 0.997
    learning_rate: Schedule = 1e-3
    updates_per_step: Positive = 0.25
    warmup_steps: Whole = 500
    sequence_length: Count = 20
    fused_updates: Count = 1
    hidden_sizes: tuple[Count, ...] = (64, 64)
    activation: Literal["silu", "relu", "tanh"] = "silu"  # type: ignore[assignment]
    burn_in: Whole = 4
    fresh_first: bool = True
    memory_size: Count = 128
    blocks: Count = 8
    latents: Count = 16
    classes: Count = 4
    cnn_depth: Count = 4
    bins: Count = 101
    horizon: Count = 15
    trace_lambda: Fraction = 0.95
    entropy_weight: Schedule = 3e-4
    tau: Fraction = 0.02
    free_nats: Positive | Literal[0] = 1.0
    representation_weight: Fraction = 0.1
    replay_value_weight: Fraction = 0.3
    warmup_updates: Whole = 100

    def check(self) -> None:
        if self.stride < 2:
            problem = f"is {self.burn_in}, but must be 2 or more below Dreamer.sequence_length, {self.sequence_length}."
            raise SettingError(self, "burn_in", problem, "sequence_length")
        rules = {
            "n_step": (self.n_step == 1, "1. Set Dreamer.trace_lambda instead"),
            "batch_size": (
                self.batch_size % self.stride == 0,
                f"a multiple of {self.stride}: Dreamer.sequence_length less Dreamer.burn_in",
            ),
            "memory_size": (self.memory_size % self.blocks == 0, f"a multiple of Dreamer.blocks, {self.blocks}"),
            "hidden_sizes": (bool(self.hidden_sizes), "a list of one size or more"),
            "classes": (self.classes > 1, "2 or more"),
            "bins": (self.bins > 1 and self.bins % 2 == 1, "odd, and 3 or more"),
        }
        for field, (holds, requirement) in rules.items():
            if not holds:
                raise SettingError(self, field, f"is {getattr(self, field)}, but must be {requirement}.")
        super().check()

    @property
    def stride(self) -> int:
        return self.sequence_length - self.burn_in

    def replay(self, num_envs: int) -> ReplaySpec:
        spec = super().replay(num_envs)
        fresh = spec.limiter.min_size + spec.limiter.slack + spec.batch if self.fresh_first else 0
        return dataclasses.replace(spec, stride=self.stride, fresh=fresh)
