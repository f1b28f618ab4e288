"""DQN with the categorical loss of SAC's `bins`, for `benchmarks.defaults`. It takes one Discrete action."""

import dataclasses

import gin
import numpy as np

import distrl
from distrl.algorithms.dqn import DQNLearner, DQNPolicy
from distrl.algorithms.sac.critics import ReturnScale, Values
from distrl.networks import MLP

BINS = 101


@gin.configurable
@dataclasses.dataclass(frozen=True)
class BinnedDQN(distrl.DQN):
    def policy(self, spaces):
        return BinnedPolicy(self, spaces)

    def learner(self, policy, seed):
        return BinnedLearner(self, policy, seed)


class BinnedPolicy(DQNPolicy):
    def __init__(self, config, spaces):
        super().__init__(config, spaces)
        self.actions = int(spaces.action.choices.max())
        outputs = (self.actions + 1) * BINS
        network = MLP("q", self.trunk.size, config.hidden_sizes, outputs, "relu", normalized=config.normalize_critics)
        self.layers = [network]

    def logits(self, ops, weights, features):
        """Returns `[N, actions, BINS]`, from a dueling head."""
        outputs = ops.reshape(self.layers[0](ops, weights, features), (-1, self.actions + 1, BINS))
        advantages = outputs[:, 1:]
        return outputs[:, :1] + advantages - ops.sum(ops.transpose(advantages, (0, 2, 1)))[:, None] / self.actions

    def q_values(self, ops, weights, features):
        return Values(self.actions, BINS).mean(ops, self.logits(ops, weights, features))


class BinnedLearner(DQNLearner):
    def assemble(self, *parts, **options):
        self.scale = ReturnScale()
        super().assemble(*parts, self.scale, **options)

    def scaled(self, items, valid, hyper):
        items = super().scaled(items, valid, hyper)
        self.scale.add(items, hyper["gamma"])
        return items._replace(reward=items.reward / np.float32(self.scale.get()))

    def _rescale(self, factor, shift):
        self.scale.load(ReturnScale().state())

    def loss(self, weights, batch, hyper, targets):
        ops, policy = self.ops, self.policy
        next_value = self._transition_values(weights, targets, batch)[1][:, 0]
        target = ops.stop_gradient(batch["reward"] + batch["discount"] * next_value)
        logits = policy.logits(ops, weights, policy.features(ops, weights, batch))
        taken = ops.sum(ops.transpose(logits, (0, 2, 1)) * ops.one_hot(batch["action"], policy.actions)[:, None])
        loss, (value,) = Values(0, BINS).losses(ops, [taken], None, target)
        return {"loss": loss, "policy/value": value}
