"""Runs an agent of TF-Agents as it is, and gives it only data that it handles correctly."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from distrl.algorithms.devices import visible_devices
from distrl.algorithms.training import Fused, Terms, averages, gather
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Clock, ReplayPlan, Update
from distrl.core.errors import ConfigError
from distrl.core.lazy import import_tf_agents, tf
from distrl.core.nests import Nest
from distrl.core.settings import Count, Positive, SettingError, Whole
from distrl.core.specs import Spaces, Spec
from distrl.core.types import MASK_KEY, MID, Array, PolicyStep, Trajectory, Weights, steps_of
from distrl.networks.keras_layers import bound
from distrl.networks.ops import Ops

# Where the stock agents keep the network that judges a state or an action. They have no public name for it.
_CRITICS = ("_value_network", "_q_network", "_critic_network_1", "_critic_network")

_building_for: contextvars.ContextVar[Spaces] = contextvars.ContextVar("building_for")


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
        if self.capacity < self.warmup_steps:
            problem = f"is {self.capacity}, below StockAgent.warmup_steps, {self.warmup_steps}"
            raise SettingError(self, "capacity", f"{problem}, so training would never start.")
        if self.xla and self.data == "episodes":
            raise SettingError(self, "xla", "needs batches of one size, which episodes are not. Set it to False.")

    def replay(self, num_envs: int) -> ReplayPlan:
        def items(steps: int) -> int:
            return max(1, math.ceil(steps / self.sequence_length))

        if self.data == "episodes":
            batch, capacity = self.batch_episodes, max(1, self.batch_episodes - num_envs)
            return ReplayPlan("episode", self.max_episode_steps, batch, capacity, on_overflow=self.on_overflow)
        return ReplayPlan(
            observer="pack",
            length=self.sequence_length,
            batch=items(self.fused_updates * self.batch_size),
            capacity=items(self.capacity),
            samples_per_insert=self.updates_per_step * self.batch_size,
            min_size=items(self.warmup_steps),
            slack=num_envs,
        )

    def policy(self, spaces: Spaces) -> "StockPolicy":
        return StockPolicy(self, spaces)

    def learner(self, policy: "StockPolicy", seed: int) -> "StockLearner":
        return StockLearner(self, policy, seed)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        return {}


def observation_spec() -> Nest:
    """For the networks of a `StockAgent`: the env's observations, with floats as float32."""

    def convert(spec: Spec) -> Any:
        if spec.dtype.kind in "iu":
            return import_tf_agents("specs").BoundedTensorSpec(spec.shape, spec.dtype, spec.low, spec.high)
        return tf.TensorSpec(spec.shape, spec.stored_dtype)

    return nests.map_leaves(convert, _spaces().observation)


def action_spec() -> Nest:
    """For the networks of a `StockAgent`: the env's actions, with choices from 0 and numbers from -1 to 1."""

    def convert(spec: Spec) -> Any:
        bounds = (np.int32, 0, spec.choices.reshape(spec.shape) - 1) if spec.categorical else (np.float32, -1, 1)
        return import_tf_agents("specs").BoundedTensorSpec(spec.shape, *bounds)

    return nests.map_leaves(convert, _spaces().action)


def _spaces() -> Spaces:
    if (spaces := _building_for.get(None)) is None:
        raise ConfigError(
            "The env's specs were asked for before StockAgent built its agent. Leave the () off StockAgent.agent."
        )
    return spaces


class _Agent:
    """A built agent, with a name for each variable that is the same in every process."""

    def __init__(self, config: StockAgent, spaces: Spaces) -> None:
        assert config.agent
        self.name = getattr(config.agent, "__name__", "StockAgent.agent")
        self._dtypes = nests.map_leaves(lambda spec: spec.stored_dtype, spaces.observation)
        token = _building_for.set(spaces)
        try:
            with tf.init_scope(), self.blamed("could not be built"):
                self.stock = config.agent(
                    time_step_spec=import_tf_agents("trajectories").time_step_spec(observation_spec()),
                    action_spec=action_spec(),
                    # The default is one counter for the whole process.
                    train_step_counter=tf.Variable(0, dtype=tf.int64, trainable=False),
                )
                self._check(config)
                self._prepare(spaces)
        finally:
            _building_for.reset(token)

    @contextlib.contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (TypeError, ValueError, NotImplementedError, tf.errors.InvalidArgumentError) as error:
            raise ConfigError(f"StockAgent.agent, {self.name}, {what}: {type(error).__name__}: {error}") from error

    def time_step(self, observation: Nest) -> Any:
        observation = nests.map_leaves(lambda dtype, leaf: tf.cast(leaf, dtype), self._dtypes, observation)
        ones = tf.ones(tf.shape(nests.leaves(observation)[0])[:1])
        return import_tf_agents("trajectories").TimeStep(MID * tf.cast(ones, tf.int32), 0 * ones, ones, observation)

    @contextlib.contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        tensors = {variable.ref(): weights[name] for name, variable in self.published.items() if name in weights}
        with contextlib.ExitStack() as stack:
            for network in self._networks:
                stack.enter_context(bound(network, tensors))
            yield

    def value(self, observation: Nest) -> Array:
        stock, step = self.stock, self.time_step(observation)
        if self._critic_name is None:
            raise ConfigError(f"{self.name} has no critic or value network here, so it cannot value an observation.")
        inputs = step.observation
        if self._critic_name.startswith("_critic"):
            inputs = (inputs, self.greedy_policy.action(step).action)
        values, _ = getattr(stock, self._critic_name)(inputs, step_type=step.step_type, training=False)
        if isinstance(stock, import_tf_agents("agents").CategoricalDqnAgent):
            values = tf.reduce_sum(tf.nn.softmax(values) * stock._support, -1)
        best = tf.reduce_max(tf.reshape(values, (tf.size(step.reward), -1)), 1)
        return best / getattr(stock, "_reward_scale_factor", 1.0)

    def variables(self) -> dict[str, Any]:
        """Optimizers have their slots only once training has been traced."""
        named: dict[Any, str] = {}
        policy = import_tf_agents("policies").TFPolicy
        # Under `_self_`, TensorFlow lists the same objects again.
        parts = [(name.lstrip("_"), x) for name, x in sorted(vars(self.stock).items()) if not name.startswith("_self_")]
        parts = [(f"{name}_{i}" if i else name, x) for name, part in parts for i, x in enumerate(_members(part))]
        # A policy may hold a network that the agent does not.
        for name, part in (*parts, *(("policy", network) for network in self._networks)):
            if isinstance(part, tf.Variable):
                named.setdefault(part.ref(), name)
            elif isinstance(part, tf.Module) and not isinstance(part, policy):
                for index, variable in enumerate(part.variables):
                    named.setdefault(variable.ref(), f"{name}/{len(named) if name == 'policy' else index}")
        for name, part in parts:
            if hasattr(part, "apply_gradients"):
                for slot, owner, variable in list(_slots(part, [ref.deref() for ref in named])):
                    named.setdefault(variable.ref(), f"{name}/{slot}/{named[owner.ref()]}")
                for index, variable in enumerate([x for x in part.variables() if x.ref() not in named]):
                    named[variable.ref()] = f"{name}/{index}"
        return {name: ref.deref() for ref, name in named.items()}

    def _check(self, config: StockAgent) -> None:
        stock, agents = self.stock, import_tf_agents("agents")
        if not isinstance(stock, agents.TFAgent):
            problem = f"returned {type(stock).__name__}, which is not a TFAgent."
        elif tf.nest.flatten((stock.collect_policy.policy_state_spec, self._critic_state())):
            problem = "is recurrent, and would train from a blank state. Use PPO.lstm_size or DQN.lstm_size."
        elif isinstance(stock, agents.PPOAgent):
            problem = "bootstraps from the wrong step, and treats truncation as termination. Use distrl's PPO."
        elif tf.nest.flatten(stock.collect_policy.info_spec):
            problem = "has a collect policy that emits policy_info, which is not stored. Switch that off."
        elif stock.train_sequence_length not in (None, 2):
            problem = "trains on several steps at a time, which would cross episode ends. Use n_step_update = 1."
        elif config.data != (needed := "transitions" if stock.train_sequence_length else "episodes"):
            problem = f"trains on {needed}, but StockAgent.data is {config.data!r}. Set it to {needed!r}."
        else:
            return
        raise ConfigError(f"StockAgent.agent, {self.name}, {problem}")

    @property
    def _critic_name(self) -> str | None:
        return next((name for name in _CRITICS if getattr(self.stock, name, None) is not None), None)

    def _critic_state(self) -> Nest:
        return getattr(self.stock, self._critic_name).state_spec if self._critic_name else ()

    def _prepare(self, spaces: Spaces) -> None:
        stock, greedy = self.stock, import_tf_agents("policies.greedy_policy").GreedyPolicy
        stock.initialize()
        self.greedy_policy = stock.policy if isinstance(stock.policy, greedy) else greedy(stock.policy)
        if isinstance(stock, import_tf_agents("agents").ReinforceAgent):
            # It would train on the density of the clipped action, which is not the one that it sampled.
            stock.collect_policy._clip = False
        policies, network = (stock.collect_policy, stock.policy), import_tf_agents("networks").Network
        self._networks = [part for policy in policies for part in policy.submodules if isinstance(part, network)]
        acting = {variable.ref() for part in self._networks for variable in part.variables}
        if stray := [x.name for policy in policies for x in policy.variables() if x.ref() not in acting]:
            raise ConfigError(
                f"StockAgent.agent, {self.name}, acts on {stray[0]}, which collectors lack. Put it in a Network."
            )
        if self._critic_name:
            self._networks.append(getattr(stock, self._critic_name))
        judging = {variable.ref() for part in self._networks for variable in part.variables}
        self.published = {
            f"{'actor' if variable.ref() in acting else 'critic'}/{name}": variable
            for name, variable in self.variables().items()
            if variable.ref() in judging
        }
        # DDPG makes the variable behind its noise on its first action.
        stock.collect_policy.action(self.time_step(spaces.zero_observation(1)))


def _members(part: Any) -> list[Any]:
    if isinstance(part, dict):
        part = list(part.values())
    return [member for inner in part for member in _members(inner)] if isinstance(part, list | tuple) else [part]


def _slots(optimizer: Any, variables: list[Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each slot's kind, owner and variable. Their order is no use: TD3 and SAC take it from a set of addresses."""
    if hasattr(optimizer, "get_slot"):  # The optimizers of `tf.compat.v1` and `tf.keras.optimizers.legacy`.
        for kind in optimizer.get_slot_names():
            for owner in variables:
                with contextlib.suppress(KeyError):
                    if (slot := optimizer.get_slot(owner, kind)) is not None:
                        yield kind, owner, slot
        return
    places = getattr(optimizer, "_index_dict", {})
    owners = [(owner, places[key]) for owner in variables if (key := optimizer._var_key(owner)) in places]
    for kind, slots in vars(optimizer).items():
        if isinstance(slots, list) and len(slots) == len(places) and kind != "_variables":
            yield from ((kind.lstrip("_"), x, slots[at]) for x, at in owners if isinstance(slots[at], tf.Variable))


class StockPolicy:
    needs_tensorflow = True

    def __init__(self, config: StockAgent, spaces: Spaces) -> None:
        self.spaces, self._config = spaces, config
        for path, spec in nests.named_leaves(spaces.action, "action"):
            if not spec.categorical and not spec.bounded.all():
                raise ConfigError(f"The env's {path} has no bounds, and StockAgent needs them. Bound it, or use PPO.")
        if isinstance(spaces.observation, dict) and MASK_KEY in spaces.observation:
            raise ConfigError(f"StockAgent would not obey the env's observation/{MASK_KEY}. Use PPO or DQN.")

    @functools.cached_property
    def _agent(self) -> _Agent:
        """Built late, since a role can only set TensorFlow's thread counts until its first operation."""
        return _Agent(self._config, self.spaces)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return _arrays(self._agent.published) | {"warming_up": np.array(0, np.float32)}

    def initial_state(self, batch: int) -> Nest:
        self._agent  # noqa: B018 - `load_policy` asks while the run's gin bindings are still in force.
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


def _arrays(variables: dict[str, Any]) -> Weights:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


class StockLearner:
    """Boundary rows and padding never reach the agent as steps, since most stock agents do not mask them."""

    def __init__(self, config: StockAgent, policy: StockPolicy, seed: int) -> None:
        visible_devices()  # GPUs can only be set up before the first variable is made.
        tf.keras.utils.set_random_seed(seed % 2**32)
        self._config, self._seed, self._agent = config, seed, _Agent(config, policy.spaces)
        plan, on_episodes = config.replay(1), config.data == "episodes"
        self._most_updates = math.ceil(plan.batch * plan.length / config.batch_size)
        self._owed = 0  # Transitions used beyond those sampled, because minibatches are always full.
        self._train = Fused(self._on_episodes if on_episodes else self._on_transitions, config.xla)
        # A call with no update makes the optimizers' slots, so that the state is complete from the start.
        shape = (plan.batch * (plan.length + 1),)
        action = nests.map_leaves(
            lambda spec: np.zeros((*shape, *spec.shape), np.int32 if spec.categorical else np.float32),
            policy.spaces.action,
        )
        kind, number = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        rows = Trajectory(kind, policy.spaces.zero_observation(*shape), action, (), kind, number, number)
        draws = np.zeros((1, *shape), bool) if on_episodes else np.zeros((self._most_updates, config.batch_size), "i4")
        with self._agent.blamed(f"cannot train on {config.data}"):
            self._train(rows, draws, 0, {})
        self._variables = self._agent.variables()

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return _arrays(self._agent.published) | {"warming_up": np.array(not clock.train_steps, np.float32)}

    def state(self) -> Weights:
        variables = {f"agent/{name}": array for name, array in _arrays(self._variables).items()}
        return variables | {"transitions/owed": np.array(self._owed)}

    def load(self, state: Weights) -> None:
        for name, variable in self._variables.items():
            variable.assign(state[f"agent/{name}"])
        self._owed = int(state["transitions/owed"])

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        valid = np.pad(steps_of(items), ((0, 0), (0, 1)))
        metrics: dict[str, float] = {}
        if self._config.data == "episodes":
            usable, metrics = self._fresh(items, valid, clock)
            draws, count = usable.reshape(1, -1), int(usable.any())
        else:
            draws, count = self._shuffled(np.flatnonzero(valid), clock)
        if not count:
            return Update(np.zeros(0), metrics)
        if hyper.get("learning_rate") == 0:
            count = 1  # An agent cannot train without learning, so only its first loss is that of these weights.
        try:
            terms = self._train(nests.merge_axes(items._replace(policy_info=())), draws, count, {})
        except tf.errors.InvalidArgumentError as error:
            if "Tensor had" not in error.message:  # The agent's own check for NaN and infinity.
                raise
            return Update(np.full(count, np.nan), metrics)
        return Update(terms["loss/total"], metrics | averages(terms))

    def _fresh(self, items: Trajectory, valid: np.ndarray, clock: Clock) -> tuple[np.ndarray, dict[str, float]]:
        """The steps of episodes that are recent enough. Part of an episode is no use, so each counts whole."""
        lag = clock.version - items.policy_info["version"]
        current = valid & (items.policy_info["generation"] == clock.generation)
        stale = valid & ~(current & (lag <= self._config.max_policy_lag))
        usable = valid & ~stale.any(1, keepdims=True)
        metrics = {"policy/masked_share": float((valid & ~usable).sum() / max(valid.sum(), 1))}
        if current.any():
            metrics["policy/lag"] = float(lag[current].mean())
        return usable, metrics

    def _shuffled(self, steps: np.ndarray, clock: Clock) -> tuple[np.ndarray, int]:
        size = self._config.batch_size
        count = max(0, math.ceil((len(steps) - self._owed) / size))
        self._owed += count * size - len(steps)
        order = np.random.default_rng((self._seed, clock.train_steps)).permutation(steps)
        return np.resize(order, (self._most_updates, size)).astype(np.int32), count

    def _on_transitions(self, rows: Trajectory, row: Array, hyper: Terms) -> Terms:
        """`[B, 2]`: a step and its successor, which may be a boundary row and so only lends its observation."""
        pairs = gather(rows, tf.stack([row, row], 1))
        successors = gather((rows.step_type, rows.observation), tf.stack([row, row + 1], 1))
        return self._step(pairs._replace(step_type=successors[0], observation=successors[1]))

    def _on_episodes(self, rows: Trajectory, usable: Array, hyper: Terms) -> Terms:
        """`[1, steps]`: episodes end to end, since REINFORCE would count padding when it normalises returns."""
        return self._step(gather(rows, tf.transpose(tf.where(usable))))

    def _step(self, experience: Trajectory) -> Terms:
        loss, extra = self._agent.stock.train(import_tf_agents("trajectories").Trajectory(*experience))
        parts = {f"loss/{name.removesuffix('_loss')}": x for name, x in nests.named_leaves(extra) if x is not None}
        return {name: tf.reduce_mean(tf.cast(x, tf.float32)) for name, x in (parts | {"loss/total": loss}).items()}
