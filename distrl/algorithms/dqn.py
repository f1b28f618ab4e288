"""Deep Q-learning (Mnih et al., 2015), with double targets (van Hasselt et al., 2016), a dueling head (Wang et al.,
2016) and n-step returns."""

import dataclasses

import numpy as np

from distrl.algorithms.off_policy import OffPolicy, Transitions
from distrl.algorithms.training import Composite, Fused, Terms, Trainable, Vector, suits_xla, with_prefix
from distrl.core.algorithm import Clock, Update
from distrl.core.errors import ConfigError
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.settings import Count, Positive, Schedule
from distrl.core.specs import Spaces, Spec
from distrl.core.types import Array, PolicyStep, Trajectory, Weights
from distrl.networks.actions import pick
from distrl.networks.encoders import Encoder
from distrl.networks.layers import MLP, Activation
from distrl.networks.ops import Ops, TensorFlowOps


@dataclasses.dataclass(frozen=True)
class DQN(OffPolicy):
    """Off-policy, for one Discrete action.

    Attributes:
        epsilon: The share of random actions. It follows the run's env steps, whichever collectors took them.
        double: Choose the next action with the trained network, and value it with the target network.
        dueling: Predict a state's value and each action's advantage separately.
        target_update_period: Env steps between copies to the target network.
        max_grad_norm: The limit on the gradient.
        hidden_sizes: The hidden layers.
        activation: What follows each hidden layer.
    """

    _own_hyperparameters = ("epsilon",)

    learning_rate: Schedule = 5e-4
    batch_size: Count = 64
    updates_per_step: Positive = 0.25
    epsilon: Schedule = ((0, 1.0), (20_000, 0.05))
    double: bool = True
    dueling: bool = True
    target_update_period: Count = 500
    max_grad_norm: Positive | None = 10.0
    hidden_sizes: tuple[Count, ...] = (128, 128)
    activation: Activation = "relu"

    def policy(self, spaces: Spaces) -> "DQNPolicy":
        if not (isinstance(spaces.action, Spec) and spaces.action.categorical and spaces.action.size == 1):
            raise ConfigError("DQN needs one Discrete action, and this env's is something else. Use ppo.gin.")
        return DQNPolicy(self, spaces)

    def learner(self, policy: "DQNPolicy", seed: int) -> "DQNLearner":
        return DQNLearner(self, policy, seed)


class DQNPolicy:
    needs_tensorflow = False

    def __init__(self, config: DQN, spaces: Spaces) -> None:
        self.spaces = spaces
        self._encoder = Encoder(spaces.observation)
        actions = int(spaces.action.choices[0])
        self._network = MLP("q", self._encoder.size, config.hidden_sizes, actions + config.dueling, config.activation)
        # Q = value + advantage - mean(advantage), as one matrix product.
        dueling = np.vstack([np.eye(actions) - 1 / actions, np.ones(actions)]).astype(np.float32)
        self._dueling = dueling if config.dueling else None

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return self._network.initial_weights(rng) | {"epsilon": np.ones((), np.float32)}

    def initial_state(self, batch: int) -> Nest:
        return ()

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        scores = self.q_values(ops, weights, observation)
        if not greedy:
            explore = ops.uniform_like(scores[:, :1]) < weights["epsilon"]
            scores = ops.where(explore, ops.uniform_like(scores), scores)
        return PolicyStep(ops.reshape(ops.argmax(scores), (-1, *self.spaces.action.shape)), state, {})

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        return ops.max(self.q_values(ops, weights, observation))

    def q_values(self, ops: Ops, weights: Weights, observation: Nest) -> Array:
        outputs = self._network(ops, weights, self._encoder(ops, observation))
        return outputs if self._dueling is None else outputs @ self._dueling


class DQNLearner(Composite):
    def __init__(self, config: DQN, policy: DQNPolicy, seed: int) -> None:
        self._config, self._policy, self._seed, self._ops = config, policy, seed, TensorFlowOps()
        weights = with_prefix(policy.initial_weights(np.random.default_rng(seed)), "q/")
        self._online, self._target = Trainable("q", weights), Vector("target", weights)
        self._transitions = Transitions(config)
        self.parts = [self._online, self._target, self._transitions]
        self._train = Fused(self._step, suits_xla(self._target.size, config.batch_size))

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        epsilon = hyper["epsilon"] if clock.train_steps else 1.0
        return self._online.weights.arrays() | {"epsilon": np.array(epsilon, np.float32)}

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        rng = np.random.default_rng((self._seed, clock.train_steps))
        rows, draws, count = self._transitions.cut(items, hyper, chances, rng)
        if not count:
            return Update(np.zeros(0), {})
        period = max(1, round(self._config.target_update_period * self._config.updates_per_step))
        copies = (clock.train_steps + 1 + np.arange(self._transitions.most_updates)) % period == 0
        terms = self._train(rows, (draws, copies.astype(np.float32)), count, hyper)
        return self._transitions.outcome(items, draws, terms, "loss/q")

    def _step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        ops, q_values = self._ops, self._policy.q_values

        def loss(weights: Weights, batch: Nest) -> Terms:
            next_values = q_values(ops, target_weights, batch["next_observation"])
            judge = q_values(ops, weights, batch["next_observation"]) if self._config.double else next_values
            target = tf.stop_gradient(batch["reward"] + batch["discount"] * pick(ops, next_values, ops.argmax(judge)))
            value = pick(ops, q_values(ops, weights, batch["observation"]), tf.reshape(batch["action"], [-1]))
            error = tf.abs(value - target)
            near = tf.minimum(error, 1.0)
            huber = 0.5 * near * near + error - near
            return {"loss": batch["weight"] * huber, "policy/value": value, **self._transitions.errors(error)}

        transitions, copy = draw
        target_weights = self._target.tensors()
        batch = Transitions.minibatch(rows, transitions)
        terms = self._online.minimize(loss, batch, hyper["learning_rate"], max_norm=self._config.max_grad_norm)
        self._target.move_towards(self._online.weights, copy)
        return {"loss/q": terms.pop("loss"), **terms}
