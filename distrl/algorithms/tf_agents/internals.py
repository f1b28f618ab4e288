"""Builds an agent of TF-Agents, and finds its networks and variables, for which it has no public names."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distrl.backends.tensorflow.keras import reading_as
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.lazy import import_tf_agents, tf
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import MID, Array, Weights

# Where the stock agents keep the network that values a state or an action. They have no public name for it.
_CRITICS = ("_value_network", "_q_network", "_critic_network_1", "_critic_network")

_building_for: contextvars.ContextVar[Spaces] = contextvars.ContextVar("building_for")


def observation_spec() -> Nest:
    """Returns the env's observation spec, with floats as float32, for the networks of a `StockAgent`."""

    def convert(spec: Spec) -> Any:
        if spec.dtype.kind in "iu":
            return import_tf_agents("specs").BoundedTensorSpec(spec.shape, spec.dtype, spec.low, spec.high)
        return tf.TensorSpec(spec.shape, spec.stored_dtype)

    return nests.map_leaves(convert, _spaces().observation)


def action_spec() -> Nest:
    """Returns the env's action spec, with choices from 0 and numbers from -1 to 1, for a `StockAgent`'s networks."""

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


class BuiltAgent:
    """A built agent, with a name for each variable that is the same in every process."""

    published: dict[str, Any]  # The variables of the actor and the critic, by the names of their weights.
    greedy_policy: Any
    _networks: list[Any]

    def __init__(self, make: Callable[..., Any], data: str, spaces: Spaces) -> None:
        self.name = getattr(make, "__name__", "StockAgent.agent")
        self._dtypes = nests.map_leaves(lambda spec: spec.stored_dtype, spaces.observation)
        token = _building_for.set(spaces)
        try:
            with tf.init_scope(), self.reporting_errors("could not be built"):
                self.stock = make(
                    time_step_spec=import_tf_agents("trajectories").time_step_spec(observation_spec()),
                    action_spec=action_spec(),
                    # The default is one counter for the whole process.
                    train_step_counter=tf.Variable(0, dtype=tf.int64, trainable=False),
                )
                self._check(data)
                self._prepare(spaces)
        finally:
            _building_for.reset(token)

    @contextlib.contextmanager
    def reporting_errors(self, what: str) -> Iterator[None]:
        """Turns the errors that a wrong config causes inside the agent into a `ConfigError` that says `what` failed."""
        try:
            yield
        except ConfigError:
            raise
        except (TypeError, ValueError, NotImplementedError, tf.errors.InvalidArgumentError) as error:
            raise ConfigError(f"StockAgent.agent, {self.name}, {what}: {type(error).__name__}: {error}") from error

    def time_step(self, observation: Nest) -> Any:
        """Returns a batch of observations as a `TimeStep` in the middle of an episode."""
        observation = nests.map_leaves(lambda dtype, leaf: tf.cast(leaf, dtype), self._dtypes, observation)
        ones = tf.ones(tf.shape(nests.leaves(observation)[0])[:1])
        return import_tf_agents("trajectories").TimeStep(MID * tf.cast(ones, tf.int32), 0 * ones, ones, observation)

    def using(self, weights: Weights) -> contextlib.AbstractContextManager[Any]:
        """Makes the networks and the step counter, which an epsilon may depend on, read as `weights`."""
        variables = self.published | {"train_step": self.stock.train_step_counter}
        return reading_as([(variable, weights[name]) for name, variable in variables.items() if name in weights])

    def weights(self) -> Weights:
        """Returns the current values of what `using` takes."""
        arrays = {name: np.asarray(variable.numpy()) for name, variable in self.published.items()}
        return arrays | {"train_step": np.array(self.stock.train_step_counter.numpy(), np.float32)}

    def value(self, observation: Nest) -> Array:
        """Returns the critic's value `[B]` of the greedy action, in the env's units."""
        stock = self.stock
        step = self.time_step(observation)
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
        """Returns all of the agent's variables by name. Optimizers have their slots only once training is traced."""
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

    def _check(self, data: str) -> None:
        """Raises if the agent would not train correctly on `data`."""
        stock = self.stock
        agents = import_tf_agents("agents")
        if not isinstance(stock, agents.TFAgent):
            problem = f"returned {type(stock).__name__}, which is not a TFAgent."
        elif tf.nest.flatten((stock.collect_policy.policy_state_spec, self._critic_state())):
            problem = "is recurrent, and would train from a blank state. Use PPO or DQN, with a recurrent_core."
        elif isinstance(stock, agents.PPOAgent):
            problem = "bootstraps from the wrong step, and treats truncation as termination. Use distrl's PPO."
        elif tf.nest.flatten(stock.collect_policy.info_spec):
            problem = "has a collect policy that emits policy_info, which is not stored. Switch that off."
        elif stock.train_sequence_length not in (None, 2):
            problem = "trains on several steps at a time, which would cross episode ends. Use n_step_update = 1."
        elif data != (needed := "transitions" if stock.train_sequence_length else "episodes"):
            problem = f"trains on {needed}, but StockAgent.data is {data!r}. Set it to {needed!r}."
        else:
            return
        raise ConfigError(f"StockAgent.agent, {self.name}, {problem}")

    @property
    def _critic_name(self) -> str | None:
        return next((name for name in _CRITICS if getattr(self.stock, name, None) is not None), None)

    def _critic_state(self) -> Nest:
        return getattr(self.stock, self._critic_name).state_spec if self._critic_name else ()

    def _prepare(self, spaces: Spaces) -> None:
        """Initialises the agent, and finds its greedy policy and the variables to publish."""
        stock = self.stock
        greedy = import_tf_agents("policies.greedy_policy").GreedyPolicy
        stock.initialize()
        self.greedy_policy = stock.policy if isinstance(stock.policy, greedy) else greedy(stock.policy)
        if isinstance(stock, import_tf_agents("agents").ReinforceAgent):
            # It would train on the density of the clipped action, which is not the one that it sampled.
            stock.collect_policy._clip = False
        policies = (stock.collect_policy, stock.policy)
        network = import_tf_agents("networks").Network
        self._networks = [part for policy in policies for part in policy.submodules if isinstance(part, network)]
        acting = {variable.ref() for part in self._networks for variable in part.variables}
        if stray := [x.name for policy in policies for x in policy.variables() if x.ref() not in acting]:
            raise ConfigError(
                f"StockAgent.agent, {self.name}, acts on {stray[0]}, which collectors lack. Put it in a Network."
            )
        if self._critic_name:
            self._networks.append(getattr(stock, self._critic_name))
        published = {variable.ref() for part in self._networks for variable in part.variables}
        self.published = {
            f"{'actor' if variable.ref() in acting else 'critic'}/{name}": variable
            for name, variable in self.variables().items()
            if variable.ref() in published
        }
        # DDPG makes the variable behind its noise on its first action.
        stock.collect_policy.action(self.time_step(spaces.zero_observation(1)))


def _members(part: Any) -> list[Any]:
    """Returns the leaves of nested dicts, lists and tuples."""
    if isinstance(part, dict):
        part = list(part.values())
    return [member for inner in part for member in _members(inner)] if isinstance(part, list | tuple) else [part]


def _slots(optimizer: Any, variables: list[Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yields each slot's kind, owner and variable. Their order is no use: TD3 and SAC take it from a set."""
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
