"""Soft actor-critic with a fixed temperature, in plain torch. Run `python torch_sac.py`."""

import dataclasses

import numpy as np
import torch
from torch import distributions, nn

import distrl
from distrl import learning, networks


@dataclasses.dataclass(frozen=True)
class TorchSAC(learning.OffPolicy):
    needs_torch = True

    temperature: float = 0.1

    def policy(self, spaces):
        if not isinstance(spaces.action, networks.Spec) or spaces.action.categorical or len(spaces.action.shape) != 1:
            raise distrl.ConfigError("TorchSAC needs one Box action, with one axis.")
        return Policy(self, spaces)

    def learner(self, policy, seed):
        return Learner(self, policy, seed)


def mlp(outputs):
    return nn.Sequential(nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.twins = nn.ModuleList([mlp(1), mlp(1)])

    def forward(self, features, action):
        return torch.cat([twin(torch.cat([features, action], -1)) for twin in self.twins], -1)


class Policy(learning.NeuralPolicy):
    def __init__(self, config, spaces):
        super().__init__(config, spaces, "actor/trunk")
        features, action = torch.zeros(2, self.trunk.size), torch.zeros(2, spaces.action.size)
        self.actor = networks.TorchModule("actor", lambda: mlp(2 * spaces.action.size), features)
        self.critics = networks.TorchModule("critic", Critics, features, action)
        self.layers = [self.actor, self.critics]

    def sample(self, ops, weights, features, greedy=False):
        """Returns actions from -1 to 1, which distrl scales to the env's bounds, and their log-probabilities."""
        mean, log_std = self.actor(ops, weights, features).chunk(2, -1)
        normal = distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        raw = mean if greedy else normal.rsample()
        log_prob = normal.log_prob(raw) - distributions.TanhTransform().log_abs_det_jacobian(raw, None)
        return raw.tanh(), log_prob.sum(-1)

    def act(self, ops, weights, observation, state, greedy):
        features, _ = self.look(ops, weights, observation, state)
        return learning.PolicyStep(self.sample(ops, weights, features, greedy)[0], state, {})

    def value(self, ops, weights, observation, state):
        features, _ = self.look(ops, weights, observation, state)
        return self.critics(ops, weights, features, self.sample(ops, weights, features, greedy=True)[0]).amin(-1)


class Learner(learning.ReplayLearner):
    loss_name = "loss"

    def __init__(self, config, policy, seed):
        super().__init__(config, policy, seed)
        weights = policy.network_weights(np.random.default_rng(seed))
        self.data = learning.Transitions(config)
        self.network = learning.Trainable("sac", weights, config.optimizer)
        self.target = learning.Variables("target", weights)
        self.assemble(self.network, self.target, self.data)

    def step(self, rows, draw, hyper):
        terms = self.network.minimize(self.loss, self.data.minibatch(rows, draw), hyper["learning_rate"])
        self.target.move_towards(self.network.weights.tensors(), 0.01)
        return terms

    def loss(self, weights, batch):
        fixed = {name: weight.detach() for name, weight in weights.items()}
        with torch.no_grad():
            next_value = self.soft_value(fixed, self.target.tensors(), batch["next_observation"])
        features = self.policy.features(self.ops, fixed, batch)
        values = self.policy.critics(self.ops, weights, features, batch["action"])
        error = (values - (batch["reward"] + batch["discount"] * next_value)[:, None]).square().mean(-1)
        return {"loss": error - self.soft_value(weights, fixed, batch["observation"]), "loss/critic": error}

    def soft_value(self, actor_weights, critic_weights, observation):
        features = self.policy.features(self.ops, actor_weights, {"observation": observation})
        action, log_prob = self.policy.sample(self.ops, actor_weights, features)
        values = self.policy.critics(self.ops, critic_weights, features.detach(), action)
        return values.amin(-1) - self.config.temperature * log_prob


if __name__ == "__main__":
    distrl.train("Pendulum-v1", TorchSAC(learning_rate=0.002), root_dir="runs/sac", steps=12_000, eval_period=2000)
