"""Advantage actor-critic (Mnih et al., 2016). Run `python a2c.py`, or `distrl run --gin_file=a2c.gin`."""

import dataclasses

import gin
import numpy as np

import distrl
from distrl import learning, networks


@gin.register
@dataclasses.dataclass(frozen=True)
class A2C(learning.Neural):
    gamma: learning.Fraction = 0.99
    learning_rate: learning.Positive = 1e-3
    entropy_weight: float = 0.001

    def replay(self, num_envs):
        return learning.ReplaySpec.queue(length=16, batch=num_envs, num_envs=num_envs)

    def policy(self, spaces):
        return Policy(self, spaces)

    def learner(self, policy, seed):
        return Learner(self, policy, seed)

    def hyperparameters(self, env_steps, max_env_steps):
        return {"learning_rate": self.learning_rate, "entropy_weight": self.entropy_weight}


class Policy(learning.NeuralPolicy):
    def __init__(self, config, spaces):
        super().__init__(config, spaces)
        self.head = networks.ActionHead("actor", spaces)
        self.actor = networks.MLP("actor", self.trunk.size, config.hidden_sizes, self.head.size, "tanh", 0.01)
        self.critic = networks.MLP("critic", self.trunk.size, config.hidden_sizes, 1, "tanh", 1.0)
        self.layers = [self.head, self.actor, self.critic]

    def act(self, ops, weights, observation, state, greedy):
        features, _ = self.look(ops, weights, observation, state)
        distribution = self.head(ops, weights, self.actor(ops, weights, features), observation)
        return learning.PolicyStep(distribution.sample(greedy), state, {})

    def value(self, ops, weights, observation, state):
        return self.critic(ops, weights, self.look(ops, weights, observation, state)[0])[:, 0]


class Learner(learning.NeuralLearner):
    def __init__(self, config, policy, seed):
        super().__init__(config, policy, seed)
        self.config, self.policy = config, policy
        self.network = learning.Trainable("a2c", policy.network_weights(np.random.default_rng(seed)), config.optimizer)
        self.values = networks.Compiled(lambda rows: self.outputs(self.network.weights.tensors(), rows)[1])
        self.assemble(self.network)

    def outputs(self, weights, rows):
        ops, policy = self.ops, self.policy
        features = policy.features(ops, weights, rows)
        distribution = policy.head(ops, weights, policy.actor(ops, weights, features), rows["observation"])
        return distribution, policy.critic(ops, weights, features)[:, 0]

    def update(self, items, clock, hyper, chances=None):
        valid = learning.steps_of(items)  # [B, L]. An item has L + 1 rows, and boundary rows are no steps.
        items = self.normalized(items, valid)
        if items is None:
            return learning.Update(np.zeros(0), {})
        rows = {"observation": items.observation, "action": items.action}
        values = self.values(networks.nests.merge_axes(rows)).reshape(items.reward.shape)
        advantage = learning.advantages(
            items.reward[:, :-1], items.discount[:, :-1], values, valid, self.config.gamma, 1
        )
        rows = networks.nests.take(rows, np.s_[:, :-1])
        rows |= {"advantage": advantage, "target": advantage + values[:, :-1], "valid": valid}
        terms = self.run_steps(networks.nests.merge_axes(rows), hyper)
        return learning.Update(terms["loss"], learning.averages(terms))

    def step(self, rows, draw, hyper):
        def loss(weights, batch):
            distribution, value = self.outputs(weights, batch)
            gain = batch["advantage"] * distribution.log_prob(batch["action"])
            bonus = hyper["entropy_weight"] * distribution.entropy()
            return {"loss": 0.25 * (value - batch["target"]) ** 2 - gain - bonus}

        return self.network.minimize(loss, rows, hyper["learning_rate"], mask=rows["valid"])


if __name__ == "__main__":
    distrl.train("CartPole-v1", A2C(), root_dir="runs/a2c", steps=500_000, num_envs=16, stop_at_return=475)
