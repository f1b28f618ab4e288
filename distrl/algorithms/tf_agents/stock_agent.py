"""Runs an agent of TF-Agents as it is, and gives it only data that it handles correctly."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal
from unittest import mock

import numpy as np

from distrl.algorithms.tf_agents.internals import BuiltAgent
from distrl.backends import current_backend
from distrl.backends.protocol import Ops
from distrl.backends.tensorflow.keras import seeded_initializers
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Clock, ReplaySpec, Update
from distrl.core.errors import ConfigError
from distrl.core.lazy import import_tf_agents, tf
from distrl.core.nests import Nest
from distrl.core.settings import Count, Positive, SettingError, Whole
from distrl.core.specs import Spaces
from distrl.core.types import MASK_KEY, Array, PolicyStep, Trajectory, Weights, steps_of
from distrl.learning.minibatches import Quota
from distrl.learning.returns import usable_steps
from distrl.learning.rewards import WildRewards
from distrl.learning.settings import check_warmup_fits, rate_limited
from distrl.learning.training import Terms, averages, gather
from distrl.networks.normalizer import Normalizer


@dataclasses.dataclass(frozen=True)
class StockAgent(Algorithm):
    """An agent of TF-Agents. Its networks, optimizers and gamma are set through its own gin names.

    Attributes:
        agent: An agent class such as `@Td3Agent`, or a function that returns an agent, without `()`. It is called with
            `time_step_spec`, `action_spec` and `train_step_counter`.
        data: `'transitions'` from a rate-limited table, for off-policy agents, or whole `'episodes'` from a queue.
        batch_size: Transitions in one update.
        updates_per_step: Updates on transitions for each env step after the warm-up. The rate limiter holds it.
        capacity: Transitions that replay holds.
        warmup_steps: Env steps of random actions before the first update on transitions, once in a run.
        sequence_length: Transitions in a stored window.
        fused_updates: Updates on transitions in one call of TensorFlow.
        xla: Compile the updates on transitions with XLA, which speeds up small networks and slows down wide ones.
        batch_episodes: Episodes in one update.
        max_episode_steps: The longest episode that can be stored.
        on_overflow: What happens to a longer one. It cannot be split, since its parts would lack their returns.
        max_policy_lag: An episode is left out if it began on weights more than this many versions old.
    """

    agent: Callable[..., Any] | None = None
    data: Literal["transitions", "episodes"] = "transitions"
    batch_size: Count = 256
    updates_per_step: Positive = 1.0
    capacity: Count = 1_000_000
    warmup_steps: Whole = 1000
    sequence_length: Count = 32
    fused_updates: Count = 32
    xla: bool = False
    batch_episodes: Count = 8
    max_episode_steps: Count = 1000
    on_overflow: Literal["error", "drop"] = "error"
    max_policy_lag: Whole = 3

    def check(self) -> None:
        if self.agent is None:
            raise SettingError(self, "agent", "is not set. Import an agent's module, and bind it, as in @Td3Agent.")
        check_warmup_fits(self)
        if self.xla and self.data == "episodes":
            raise SettingError(
                self, "xla", "needs batches of one size, which episodes are not. Set it to False.", "data"
            )

    def replay(self, num_envs: int) -> ReplaySpec:
        if self.data == "transitions":
            return rate_limited(self, self.sequence_length, num_envs)
        return ReplaySpec.queue(self.max_episode_steps, self.batch_episodes, num_envs, "episode", self.on_overflow)

    def build(self, spaces: Spaces) -> BuiltAgent:
        assert self.agent
        return BuiltAgent(self.agent, self.data, spaces)

    def policy(self, spaces: Spaces) -> "StockPolicy":
        return StockPolicy(self, spaces)

    def learner(self, policy: "StockPolicy", seed: int) -> "StockLearner":
        return StockLearner(self, policy, seed)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        return {}


class StockPolicy:
    """Acts with the agent's own policies, whose variables read as the given weights."""

    needs_tensorflow = True

    def __init__(self, config: StockAgent, spaces: Spaces) -> None:
        self.spaces = spaces
        self._config = config
        for path, spec in nests.named_leaves(spaces.action, "action"):
            if not spec.categorical and not spec.bounded.all():
                raise ConfigError(f"The env's {path} has no bounds, and StockAgent needs them. Bound it, or use PPO.")
        if isinstance(spaces.observation, dict) and MASK_KEY in spaces.observation:
            raise ConfigError(f"StockAgent would not obey the env's observation/{MASK_KEY}. Use PPO or DQN.")

    @functools.cached_property
    def _agent(self) -> BuiltAgent:
        """The agent. It is built late, since a role can only set TensorFlow's thread counts before its first op."""
        return self._config.build(self.spaces)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return self._agent.weights() | {"warming_up": np.array(0, np.float32)}

    def initial_state(self, batch: int) -> Nest:
        return ()

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        agent = self._agent
        step = agent.time_step(observation)
        with agent.using(weights):
            action = (agent.greedy_policy if greedy else agent.stock.collect_policy).action(step).action
        if not greedy and self._config.data == "transitions":
            draw = import_tf_agents("specs").sample_spec_nest
            random = draw(agent.stock.action_spec, outer_dims=tf.shape(step.reward))
            action = nests.map_leaves(functools.partial(tf.where, weights["warming_up"] > 0), random, action)
        return PolicyStep(nests.map_leaves(lambda _, leaf: leaf, self.spaces.action, action), (), {})

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        with self._agent.using(weights):
            return self._agent.value(observation)


def _over_all_rows(mask: np.ndarray) -> np.ndarray:
    """Extends a mask of steps `[B, L]` to the rows `[B, L+1]`."""
    return np.pad(mask, ((0, 0), (0, 1)))


class StockLearner:
    """Calls the agent's `train`. Boundary rows and padding never reach it as steps, since most agents mask neither."""

    def __init__(self, config: StockAgent, policy: StockPolicy, seed: int) -> None:
        self._config = config
        self._seed = seed
        tf.random.set_seed(seed)
        with seeded_initializers(seed):
            self._agent = config.build(policy.spaces)
        replay = config.replay(1)
        self._quota = Quota(config.batch_size, math.ceil(replay.batch * replay.length / config.batch_size))
        self._wild = WildRewards()
        self._normalizer = Normalizer(policy.spaces.observation, False, None)  # Only to clip wild values.
        step = self._on_episodes if config.data == "episodes" else self._on_transitions
        self._train = current_backend().fuse(step, config.xla)
        self._create_slots(policy.spaces, replay.batch * (replay.length + 1))
        self._variables = self._agent.variables()

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return self._agent.weights() | {"warming_up": np.array(not clock.train_steps, np.float32)}

    def state(self) -> Weights:
        variables = {f"agent/{name}": np.asarray(variable.numpy()) for name, variable in self._variables.items()}
        return variables | self._quota.state() | self._wild.state()

    def load(self, state: Weights) -> None:
        for name, variable in self._variables.items():
            variable.assign(state[f"agent/{name}"])
        self._quota.load(state)
        self._wild.load(state)

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        metrics: dict[str, float] = {}
        if self._config.data == "episodes":
            # Part of an episode is no use, since it lacks its return.
            usable, metrics = usable_steps(items, clock, self._config.max_policy_lag, whole_items=True)
            draws = _over_all_rows(usable).reshape(1, -1)
            count = int(usable.any())
        else:
            usable = steps_of(items)
            steps = np.flatnonzero(_over_all_rows(usable))
            order = np.random.default_rng((self._seed, clock.train_steps)).permutation(steps).astype(np.int32)
            count = self._quota.take(len(steps))
            draws = np.resize(order, (self._quota.most_updates, self._config.batch_size))
        if not count:
            return Update(np.zeros(0), metrics)
        if hyper.get("learning_rate") == 0:
            count = 1  # An agent cannot train without learning, so only its first loss is that of these weights.
        items = self._wild.clipped(items, usable)
        items = items._replace(observation=self._normalizer.without_wild_values(items.observation))
        terms = self._train(nests.merge_axes(items._replace(policy_info=())), draws, count, {})
        return Update(terms["loss/total"], metrics | averages(terms))

    def _create_slots(self, spaces: Spaces, size: int) -> None:
        """Traces training on `size` rows without an update, so that the state has the optimizers' slots at once."""
        action = nests.map_leaves(
            lambda spec: np.zeros((size, *spec.shape), np.int32 if spec.categorical else np.float32), spaces.action
        )
        step_types = np.zeros(size, np.int32)
        numbers = np.zeros(size, np.float32)
        rows = Trajectory(step_types, spaces.zero_observation(size), action, (), step_types, numbers, numbers)
        if self._config.data == "episodes":
            draws = np.zeros((1, size), bool)
        else:
            draws = np.zeros((self._quota.most_updates, self._config.batch_size), np.int32)
        with self._agent.reporting_errors(f"cannot train on {self._config.data}"):
            self._train(rows, draws, 0, {})

    def _on_transitions(self, rows: Trajectory, row: Array, hyper: Terms) -> Terms:
        """Trains on `[B, 2]`: a step and its successor, which may be a boundary row, so only its observation counts."""
        pairs = gather(rows, tf.stack([row, row], 1))
        step_type, observation = gather((rows.step_type, rows.observation), tf.stack([row, row + 1], 1))
        return self._step(pairs._replace(step_type=step_type, observation=observation))

    def _on_episodes(self, rows: Trajectory, usable: Array, hyper: Terms) -> Terms:
        """Trains on `[1, steps]`: episodes end to end, since REINFORCE would count padding as it normalises returns."""
        return self._step(gather(rows, tf.transpose(tf.where(usable))))

    def _step(self, experience: Trajectory) -> Terms:
        # An agent's own check would raise for a loss of NaN, which has to come out to count as diverging.
        with mock.patch.object(tf.debugging, "check_numerics", lambda tensor, *_, **__: tensor):
            loss, extra = self._agent.stock.train(import_tf_agents("trajectories").Trajectory(*experience))
        parts = {f"loss/{name.removesuffix('_loss')}": x for name, x in nests.named_leaves(extra) if x is not None}
        return {name: tf.reduce_mean(tf.cast(x, tf.float32)) for name, x in (parts | {"loss/total": loss}).items()}
