"""All of Dreamer's networks, and how it acts with them."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from distrl.algorithms.dreamer.layers import HIDDEN, Stack
from distrl.algorithms.dreamer.maths import TwoHot, sample_latents
from distrl.algorithms.dreamer.observations import Decoder, Embedding, MaskPredictor, encoders_for
from distrl.algorithms.dreamer.rssm import RSSM
from distrl.learning import NeuralPolicy, PolicyStep, RewardUnit
from distrl.networks import ActionHead, Array, Distribution, Nest, Ops, Spaces, Weights

if TYPE_CHECKING:
    from distrl.algorithms.dreamer.settings import Dreamer

CRITIC = f"{HIDDEN}value"

_STD_RANGE = (0.1, 1.0)


class DreamerPolicy(NeuralPolicy):
    def __init__(self, config: "Dreamer", spaces: Spaces) -> None:
        super().__init__(dataclasses.replace(config, encoders=encoders_for(config, spaces.observation)), spaces)
        self.is_recurrent = True
        self.embedding = Embedding(config, self.trunk.modules)
        self.rssm = RSSM(config, spaces.action, self.embedding.size)
        self.decoder = Decoder(config, spaces.observation)
        self.mask = MaskPredictor(config, spaces.observation, self.rssm.size)
        self.head, self.two_hot = ActionHead("actor", spaces, std_range=_STD_RANGE), TwoHot(config.bins)
        size, hidden, activation = self.rssm.size, config.hidden_sizes, config.activation
        self.reward = Stack(f"{HIDDEN}reward", size, hidden[:1], activation, config.bins, scale=0)
        self.continues = Stack(f"{HIDDEN}continue", size, hidden[:1], activation, 1)
        self.critic = Stack(CRITIC, size, hidden, activation, config.bins, scale=0)
        self._actor = Stack("actor", size, hidden, activation, self.head.size, scale=0.01)
        model = (self.embedding, self.rssm, self.decoder, self.mask, self.reward, self.continues)
        self.layers = [*model, self.critic, self._actor]

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return super().initial_weights(rng) | RewardUnit.initial_weights()

    def initial_state(self, batch: int) -> Nest:
        return np.zeros((batch, self.rssm.state_size), np.float32)

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        features = self._filter(ops, weights, observation, state, greedy)
        action = self.actor(ops, weights, features, observation).sample(greedy)
        return self.policy_step(action, state, ops.concat([features, self.rssm.encode_action(ops, action)]))

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        features = self._filter(ops, weights, observation, state, greedy=True)
        return RewardUnit.to_env(weights, self.mean(ops, weights, self.critic, features))

    def actor(self, ops: Ops, weights: Weights, features: Array, observation: Nest) -> Distribution:
        return self.head(ops, weights, self._actor(ops, weights, features), observation)

    def mean(self, ops: Ops, weights: Weights, head: Stack, features: Array) -> Array:
        """What `reward` or `critic` predicts, in the learner's unit."""
        return self.two_hot.mean(ops, head(ops, weights, features))

    def _filter(self, ops: Ops, weights: Weights, observation: Nest, state: Array, greedy: bool) -> Array:
        """The model's state once it has seen the observation. A greedy policy takes the latents' means."""
        embedding = self.embedding(ops, weights, self.normalizer(ops, weights, observation))
        memory = self.rssm.advance(ops, weights, *self.rssm.unpack(state))
        probs = self.rssm.posterior(ops, weights, memory, self.rssm.project(ops, weights, embedding))
        return ops.concat([memory, *(probs if greedy else [sample_latents(ops, probs, ops.uniform_like(probs[0]))])])
