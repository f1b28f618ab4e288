import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import distrl
from distrl.learning import Adam, AdamW, LaProp, Optimizer, Trainable


@dataclasses.dataclass(frozen=True)
class Momentum(Optimizer):
    def initial_slots(self, weights, group):
        return {"velocity": {name: np.zeros_like(array) for name, array in weights.items()}}

    def apply(self, variables, slots, gradients, learning_rate):
        for name, gradient in gradients.items():
            velocity = slots["velocity"][name].assign(0.5 * slots["velocity"][name] + gradient)
            variables[name].assign_sub(learning_rate * velocity)


# Every gradient is 3, so Adam moves by the learning rate, 0.1. A decay of 0.5 first takes 5% off the kernel.
@pytest.mark.parametrize(
    ("optimizer", "kernel", "bias"),
    [(Adam(), 1.8, 1.8), (AdamW(weight_decay=0.5), (2 * 0.95 - 0.1) * 0.95 - 0.1, 1.8), (Momentum(), 1.25, 1.25)],
)
def test_two_steps_go_where_they_should(optimizer, kernel, bias):
    def loss(weights, batch):
        return {"loss": batch["x"] * (weights["kernel"][0] + weights["bias"])}

    network = Trainable("n", {"kernel": np.full((1, 1), 2.0), "bias": np.full(1, 2.0)}, optimizer)
    for _ in range(2):
        network.minimize(loss, {"x": tf.constant([3.0])}, tf.constant(0.1))
    assert [array.item() for array in network.weights.arrays().values()] == pytest.approx([kernel, bias], abs=1e-5)


# Clipping holds the gradients 3 and 0.1 to 0.3 * 2 and 0.1. The first step is 0.1. The second divides by the root of
# (0.999 * 0.6^2 + 0.1^2) / 1.999, which gives 0.23255, and averages that with the first: (0.9 + 0.23255) / 1.9.
@pytest.mark.parametrize(("clip", "second"), [(0.3, 0.59608), (None, (0.9 + 0.047126) / 1.9)])
def test_laprop_clips_then_divides_then_averages(clip, second):
    network = Trainable("n", {"w": np.full(1, 2.0), "idle": np.ones((2, 2))}, LaProp(adaptive_clip=clip))
    for x in (3.0, 0.1):
        network.minimize(lambda weights, batch: {"loss": batch["x"] * weights["w"]}, {"x": tf.constant([x])}, 0.1)
    assert network.weights.arrays()["w"].item() == pytest.approx(2 - 0.1 - 0.1 * second, abs=1e-5)
    assert (network.weights.arrays()["idle"] == 1).all()


def test_the_slots_of_a_users_optimizer_are_saved(without_xla):
    sizes = {"hidden_sizes": [4], "batch_size": 8, "fused_updates": 2, "sequence_length": 8}
    distrl.testing.check_resumption(distrl.DQN(**sizes, optimizer=Momentum()))
