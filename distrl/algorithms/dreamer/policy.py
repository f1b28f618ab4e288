"""Dreamer's model of the env, and the policy that acts with it."""

import dataclasses

import numpy as np

from distrl.algorithms.dreamer.maths import TwoHot, latent_probs, sample_latents, symlog
from distrl.algorithms.dreamer.observations import LEARNER_ONLY, Decoder, Embedding, MaskPredictor, encoders_for
from distrl.algorithms.dreamer.settings import DreamerSettings
from distrl.learning import NeuralPolicy, PolicyStep, RewardUnit
from distrl.networks import ActionHead, Array, Distribution, Nest, Ops, Spaces, Spec, TrainingOps, Weights, nests
from distrl.networks.actions import action_width
from distrl.networks.layers import BlockDense, Network, NormActivation, NormalDense, NormedMLP

CRITIC = f"{LEARNER_ONLY}value"

_STD_RANGE = (0.1, 1.0)


class RSSM(Network):
    """The recurrent state-space model. Its state is a memory, and one-hot latents that are sampled at each step.

    A layer on several inputs is written as a sum, so that what needs no state can be done for all steps at once.
    """

    def __init__(self, config: DreamerSettings, action_spec: Nest, embedding: int) -> None:
        self._memory_size = memory = config.memory_size
        self._classes = config.classes
        self._actions: list[Spec] = nests.leaves(action_spec)
        width = config.hidden_sizes[0]
        blocks = config.blocks
        activation = config.activation
        latent = config.classes * config.latents
        action = sum(map(action_width, self._actions))
        self.size = memory + latent  # Of the features that the heads read.
        self.state_size = self.size + action

        sizes = {"memory": memory, "latent": latent, "action": action}
        self._inputs = [NormedMLP(f"rssm/{name}", size, [width], activation) for name, size in sizes.items()]
        fan_in = memory // blocks + 3 * width
        self._shared = NormalDense("rssm/shared", 3 * width, memory, fan_in=fan_in)
        self._own = BlockDense("rssm/own", blocks, memory, memory, fan_in)
        self._norm = NormActivation("rssm/own", memory, activation)
        self._gates = [BlockDense(f"rssm/{name}", blocks, memory, memory) for name in ("reset", "candidate", "update")]

        self.project = NormalDense("posterior/embedding", embedding, width, fan_in=memory + embedding)
        self._from_memory = NormalDense("posterior/memory", memory, width, fan_in=memory + embedding)
        self._posterior = NormActivation("posterior", width, activation), NormalDense("posterior/output", width, latent)
        self._prior = NormedMLP(f"{LEARNER_ONLY}prior", memory, [width, width], activation, latent)
        core = (*self._inputs, self._shared, self._own, self._norm, *self._gates)
        self.parts = [*core, self.project, self._from_memory, *self._posterior, self._prior]

    def encode_action(self, ops: Ops, action: Nest) -> Array:
        """Returns the action as the env got it, with all of its leaves `[N, ...]` joined to `[N, width]`."""

        def encoded(spec: Spec, leaf: Array) -> Array:
            leaf = ops.reshape(leaf, (-1, spec.size))
            if spec.categorical:
                return ops.reshape(ops.one_hot(leaf, int(spec.choices.max())), (-1, action_width(spec)))
            return ops.where(spec.bounded.ravel(), ops.minimum(ops.maximum(leaf, -1.0), 1.0), symlog(ops, leaf))

        return ops.concat(list(map(encoded, self._actions, nests.leaves(action))))

    def unpack(self, state: Array) -> tuple[Array, Array, Array]:
        """Splits a policy's state into the memory, the latents and the encoded action of the step before."""
        return state[:, : self._memory_size], state[:, self._memory_size : self.size], state[:, self.size :]

    def advance(self, ops: Ops, weights: Weights, memory: Array, latent: Array, action: Array) -> Array:
        """Returns the memory after a step, by a GRU whose recurrent weights are in blocks."""
        inputs = [layer(ops, weights, x) for layer, x in zip(self._inputs, (memory, latent, action), strict=True)]
        mixed = self._shared(ops, weights, ops.concat(inputs)) + self._own(ops, weights, memory)
        hidden = self._norm(ops, weights, mixed)
        reset, candidate, update = (gate(ops, weights, hidden) for gate in self._gates)
        return memory + ops.sigmoid(update - 1) * (ops.tanh(ops.sigmoid(reset) * candidate) - memory)

    def prior(self, ops: Ops, weights: Weights, memory: Array) -> list[Array]:
        """Returns the latents' probabilities, as `latent_probs` does, given the memory alone."""
        return latent_probs(ops, self._prior(ops, weights, memory), self._classes)

    def posterior(self, ops: Ops, weights: Weights, memory: Array, projected: Array) -> list[Array]:
        """Returns the latents' probabilities, given also what `project` makes of the observation's embedding."""
        norm, output = self._posterior
        hidden = norm(ops, weights, self._from_memory(ops, weights, memory) + projected)
        return latent_probs(ops, output(ops, weights, hidden), self._classes)

    def observe(self, ops: TrainingOps, weights: Weights, embedding: Array, batch: Nest) -> tuple[Array, Array, Array]:
        """Returns the memory, the latents and their probabilities at each row, all `[B, T, ...]`.

        `embedding` is `[B * T, ...]`. `batch` has what `as_sequences` gives, and `uniform [B, T, latents]`.
        """
        size, length = batch["first"].shape

        def time_major(x: Array) -> Array:
            return ops.transpose(ops.reshape(x, (size, length, -1)), (1, 0, 2))

        def step(before: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[Array, ...]:
            keep, action, projected, uniform = row
            memory = self.advance(ops, weights, keep * before[0], keep * before[1], keep * action)
            by_class = self.posterior(ops, weights, memory, projected)
            probs = ops.concat(by_class)
            # Straight through: the sample's gradient is that of its probabilities.
            return memory, sample_latents(ops, by_class, uniform) + (probs - ops.stop_gradient(probs)), probs

        memory, latent, previous_action = self.unpack(batch["state"])
        actions = ops.concat_along(
            [previous_action[None], time_major(self.encode_action(ops, batch["action"]))[:-1]], 0
        )
        keep = time_major(1 - ops.cast(batch["first"], np.float32))
        rows = keep, actions, time_major(self.project(ops, weights, embedding)), time_major(batch["uniform"])
        states = ops.accumulate(step, (memory, latent, latent), rows)
        memories, latents, probs = (ops.transpose(x, (1, 0, 2)) for x in states)
        return memories, latents, probs


class DreamerPolicy(NeuralPolicy):
    """All of Dreamer's networks. It acts on the model's state, which it updates with each observation."""

    def __init__(self, config: DreamerSettings, spaces: Spaces) -> None:
        super().__init__(dataclasses.replace(config, encoders=encoders_for(config, spaces.observation)), spaces)
        self.is_recurrent = True
        self.embedding = Embedding(config, self.trunk)
        self.rssm = RSSM(config, spaces.action, self.embedding.size)
        self.decoder = Decoder(config, spaces.observation)
        self.mask = MaskPredictor(config, spaces.observation, self.rssm.size)
        self.head = ActionHead("actor", spaces, std_range=_STD_RANGE)
        self.two_hot = TwoHot(config.bins)
        size = self.rssm.size
        hidden = config.hidden_sizes
        activation = config.activation
        self.reward = NormedMLP(f"{LEARNER_ONLY}reward", size, hidden[:1], activation, config.bins, scale=0)
        self.continues = NormedMLP(f"{LEARNER_ONLY}continue", size, hidden[:1], activation, 1)
        self.critic = NormedMLP(CRITIC, size, hidden, activation, config.bins, scale=0)
        self._actor = NormedMLP("actor", size, hidden, activation, self.head.size, scale=0.01)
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

    def probabilities(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> list[Array]:
        features = self._filter(ops, weights, observation, state, greedy=True)
        return self.actor(ops, weights, features, observation).probabilities()

    def after_action(self, ops: Ops, state: Nest, action: Nest) -> Nest:
        """Returns `state` with another last `action`."""
        return ops.concat([state[:, : self.rssm.size], self.rssm.encode_action(ops, action)])

    def actor(self, ops: Ops, weights: Weights, features: Array, observation: Nest) -> Distribution:
        """Returns the distribution of actions in the model's state `features`, under the mask of `observation`."""
        return self.head(ops, weights, self._actor(ops, weights, features), observation)

    def mean(self, ops: Ops, weights: Weights, head: NormedMLP, features: Array) -> Array:
        """Returns what the head `reward` or `critic` predicts, as `[N]` in the learner's unit of rewards."""
        return self.two_hot.mean(ops, head(ops, weights, features))

    def _filter(self, ops: Ops, weights: Weights, observation: Nest, state: Array, greedy: bool) -> Array:
        """Returns the model's state once it has seen the observation. A greedy policy takes the latents' means."""
        embedding = self.embedding(ops, weights, self.normalizer(ops, weights, observation))
        memory = self.rssm.advance(ops, weights, *self.rssm.unpack(state))
        probs = self.rssm.posterior(ops, weights, memory, self.rssm.project(ops, weights, embedding))
        latents = probs if greedy else [sample_latents(ops, probs, ops.uniform_like(probs[0]))]
        return ops.concat([memory, *latents])
