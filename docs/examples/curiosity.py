"""Two variations of PPO: an intrinsic reward, and an auxiliary loss. Run `python curiosity.py`."""

import dataclasses

import numpy as np

import distrl
from distrl import networks
from distrl.algorithms.ppo import PPOLearner


@dataclasses.dataclass(frozen=True)
class CuriousPPO(distrl.PPO):
    curiosity: float = 0.1

    def learner(self, policy, seed):
        return CuriousLearner(self, policy, seed)


class CuriousLearner(PPOLearner):
    """Pays a bonus for reaching observations that lie far from those seen so far."""

    def __init__(self, config, policy, seed):
        self.seen = networks.RunningMoments("seen", policy.spaces.observation.shape)
        super().__init__(config, policy, seed)

    def assemble(self, *parts, **options):
        super().assemble(*parts, self.seen, **options)  # Checkpoints hold the parts.

    def training_rewards(self, items, valid):
        reached = items.observation[:, 1:]  # [B, L, size]
        self.seen.update(reached[valid])
        novelty = np.mean((reached - self.seen.mean) ** 2 / (self.seen.variance + 1e-8), axis=-1)
        return super().training_rewards(items, valid) + self.config.curiosity * novelty


@dataclasses.dataclass(frozen=True)
class SymmetricPPO(distrl.PPO):
    symmetry_weight: float = 1.0

    def learner(self, policy, seed):
        return SymmetricLearner(self, policy, seed)


class SymmetricLearner(PPOLearner):
    """Adds a loss for acting differently in CartPole's mirror image, where left is right."""

    def loss(self, weights, batch, hyper):
        terms = super().loss(weights, batch, hyper)
        actual, _, steps = self.outputs(weights, batch)
        mirrored, _, _ = self.outputs(weights, batch | {"observation": -batch["observation"]})
        gap = self.ops.square(actual.log_prob(steps["action"]) - mirrored.log_prob(1 - steps["action"]))
        return terms | {"loss": terms["loss"] + self.config.symmetry_weight * gap, "loss/symmetry": gap}


if __name__ == "__main__":
    distrl.train("CartPole-v1", CuriousPPO(), root_dir="runs/curious", steps=50_000)
    # The loss gets normalised observations, and subtracting a mean would move the mirror.
    distrl.train("CartPole-v1", SymmetricPPO(normalize_observations="off"), root_dir="runs/symmetric", steps=50_000)
