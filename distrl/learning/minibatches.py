"""Cuts the windows that an off-policy learner gets into minibatches."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Clock, Update
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import DESIRED_GOAL, FIRST, HINDSIGHT, LAST, Array, Trajectory, Weights, steps_of
from distrl.learning import returns
from distrl.learning.fused import averages
from distrl.learning.neural import as_sequences
from distrl.learning.off_policy import OffPolicy
from distrl.learning.offline import Offline
from distrl.learning.training import agent_losses, agents_of, flatten_time, gather

_LEAST_PRIORITY = 1e-4
_CATCH_UP = 0.1  # The share of overdue updates that one batch makes up for. Env steps are reported in bursts.


def _importance(chances: np.ndarray | None, hyper: dict[str, float], size: int) -> np.ndarray:
    """Importance weights (Schaul et al., 2016), scaled to a mean of 1 so that they leave the step size alone."""
    weights = np.ones(size) if chances is None else chances ** -hyper["importance_exponent"]
    return (weights / weights.mean()).astype(np.float32)


class Quota:
    """How many updates a batch pays for.

    Boundary rows make the number of steps in a batch vary. Minibatches are always full, and what one call uses too much
    is owed by the next, as what it leaves is granted to the next, so the ratio of updates to steps is exact over time.
    """

    def __init__(self, batch_size: int, most_updates: int) -> None:
        self._batch_size, self.most_updates = batch_size, most_updates
        self._owed = 0

    def take(self, steps: int) -> int:
        if not steps:
            return 0
        count = min(self.most_updates, max(0, math.ceil((steps - self._owed) / self._batch_size)))
        self._owed += count * self._batch_size - steps
        return count

    def state(self) -> Weights:
        return {"transitions/owed": np.array(self._owed)}

    def load(self, state: Weights) -> None:
        self._owed = int(state["transitions/owed"])


class Transitions(Quota):
    """Cuts sampled windows into shuffled minibatches of n-step transitions."""

    def __init__(self, config: OffPolicy | Offline) -> None:
        spec = config.replay(1)
        super().__init__(config.batch_size, math.ceil(spec.batch * spec.length / config.batch_size))
        self._config, self._goals = config, spec.hindsight

    def keep_pace(self, clock: Clock) -> None:
        """Packed windows are always full, so the rate limiter alone holds the ratio."""

    def relabelled(self, items: Trajectory, rng: np.random.Generator) -> Trajectory:
        """Call it first. With hindsight, each step gets one of its other goals or keeps its own, all equally likely."""
        if not self._goals:
            return items
        item, row = np.indices(items.step_type.shape)
        choice = rng.integers(self._goals + 1, size=item.shape)
        other = nests.take(items.policy_info[HINDSIGHT], (item, row, choice % self._goals))
        chosen = other["known"] & (choice < self._goals)
        mixed = nests.map_leaves(np.array, (items.observation[DESIRED_GOAL], items.reward, items.discount))
        nests.put(mixed, chosen, nests.take((other["goal"], other["reward"], other["discount"]), chosen))
        return items._replace(
            observation=items.observation | {DESIRED_GOAL: mixed[0]}, reward=mixed[1], discount=mixed[2]
        )

    def cut(
        self, items: Trajectory, hyper: dict[str, float], chances: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[Nest, dict[str, Nest], int]:
        """Returns the rows, the draws and the number of updates, as `Fused` takes them."""
        valid, size = steps_of(items), self._config.batch_size
        steps = np.flatnonzero(valid)
        count = self.take(len(steps))
        if not count:
            return (), {}, 0
        rewards, discounts = steps_of(items, items.reward), steps_of(items, items.discount)
        target = returns.n_step(rewards, discounts, valid, hyper["gamma"], self._config.n_step)
        chosen = np.resize(rng.permutation(steps), (self.most_updates, size))
        item = chosen // valid.shape[1]
        draws = {
            "row": (chosen + item).astype(np.int32),
            "next_row": (target.row.take(chosen) + item * items.step_type.shape[1]).astype(np.int32),
            "reward": target.reward.take(chosen),
            "discount": target.discount.take(chosen),
            "weight": _importance(chances, hyper, len(valid))[item],
            **{name: agents[item] for name, agents in agents_of(items).items()},
        }
        return nests.merge_axes((items.observation, items.action)), draws, count

    def _trained(self, items: Trajectory) -> np.ndarray:
        """Which steps `[B, L]` count in the loss."""
        return steps_of(items)

    def _item_of_each_error(self, items: Trajectory, draws: dict[str, Nest]) -> np.ndarray:
        return np.asarray(draws["row"].ravel() // items.step_type.shape[1])

    def outcome(self, items: Trajectory, draws: dict[str, Nest], terms: dict[str, np.ndarray], loss: str) -> Update:
        """An item's priority mixes its largest TD error with its mean one, as in R2D2 (Kapturowski et al., 2019)."""
        if "each/error" not in terms:
            return Update(terms[loss], averages(terms), None, agent_losses(terms))
        errors, size = terms["each/error"].ravel(), len(items.step_type)
        item = self._item_of_each_error(items, draws)[: len(errors)]
        item, errors = item[item >= 0], errors[item >= 0]
        largest, counts = np.zeros(size), np.bincount(item, minlength=size)
        np.maximum.at(largest, item, errors)
        mean = np.bincount(item, errors, size) / np.where(counts, counts, np.nan)
        # An item with nothing to train on never gets an error, and would keep a new item's high priority for good.
        priorities = np.where(self._trained(items).any(1), 0.9 * largest + 0.1 * mean, 0) + _LEAST_PRIORITY
        return Update(terms[loss], averages(terms), priorities, agent_losses(terms))

    def errors(self, error: Array) -> dict[str, Array]:
        """The term that carries TD errors out of the fused loop, if priorities need them."""
        return {"each/error": error} if self._config.prioritized else {}

    def minibatch(self, rows: Nest, draw: dict[str, Array]) -> dict[str, Nest]:
        """Inside the fused loop: one update's transitions."""
        observation, action = gather(rows, draw["row"])
        next_observation = gather(rows[0], draw["next_row"])
        if self._goals:  # The next row has been relabelled by itself.
            next_observation[DESIRED_GOAL] = observation[DESIRED_GOAL]
        return draw | {"observation": observation, "action": action, "next_observation": next_observation}

    def steps(self, batch: Nest) -> dict[str, Array]:
        """The `action`, `reward`, `discount` and `weight` of each of a minibatch's `N` steps."""
        return {name: batch[name] for name in ("action", "reward", "discount", "weight")}

    def at_steps(self, features: Callable[[Nest], Array], batch: Nest) -> Array:
        """`[N, size]`: what a function such as `NeuralPolicy.features` gives for each step."""
        return features(batch)

    def at_next(self, features: Callable[[Nest], Array], batch: Nest) -> Array:
        """The same for the rows that those bootstrap from."""
        return features({"observation": batch["next_observation"]})


class Sequences(Transitions):
    """Deals whole windows into minibatches, for a recurrent network (Kapturowski et al., 2019).

    A window starts from its stored state, and its first `burn_in` rows only bring that state up to date. Windows
    overlap by as much, and one that opens an episode needs no burn-in, so each step is trained on in one window only.
    """

    _config: OffPolicy

    def __init__(self, config: OffPolicy, burn_in: int) -> None:
        super().__init__(config)
        self._burn_in = burn_in
        self.size = config.replay(1).batch // config.fused_updates
        self._batch_size = self.size * config.stride
        # Windows train on `stride` steps at most on average, but those that open an episode train on more.
        self.most_updates = math.ceil(config.fused_updates * min(2, config.sequence_length / config.stride))
        self._most_steps = self.most_updates * self._batch_size
        self._start: Clock | None = None
        self._overdue = 0.0  # Updates. Negative if there have been too many.

    def keep_pace(self, clock: Clock) -> None:
        """Call it before `cut`. When episodes change in length, old windows misjudge how full the new ones are."""
        if not self._start or self._start.generation != clock.generation:
            self._start = dataclasses.replace(clock)
        steps, updates = clock.env_steps - self._start.env_steps, clock.train_steps - self._start.train_steps
        self._overdue = steps * self._config.updates_per_step - updates if steps > 0 else 0.0

    def cut(
        self, items: Trajectory, hyper: dict[str, float], chances: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[Nest, dict[str, Nest], int]:
        valid, rows = steps_of(items), as_sequences(items)
        row, mid_episode = np.arange(items.step_type.shape[1]), ~rows["first"][:, :1]
        trained = self._trained(items)
        steps = self._steps_paid_for(items, trained, chances)
        if steps and not agents_of(items):  # The clock does not count each agent's steps.
            steps += round(_CATCH_UP * self._overdue * self._batch_size)
        count = self.take(min(max(steps, 0), self._most_steps))
        if not count:
            return (), {}, 0
        rewards, discounts = steps_of(items, items.reward), steps_of(items, items.discount)
        target = returns.n_step(rewards, discounts, valid, hyper["gamma"], self._config.n_step)
        rows |= {"detach": mid_episode & (row == self._burn_in), "next_row": target.row.astype(np.int32)}
        rows |= {
            "reward": target.reward,
            "discount": target.discount,
            "weight": _importance(chances, hyper, len(valid)),
            **agents_of(items),
        }
        chosen = np.resize(rng.permutation(np.flatnonzero(trained.any(1))), (self.most_updates, self.size))
        return rows, {"item": chosen.astype(np.int32), "mask": trained[chosen]}, count

    def minibatch(self, rows: Nest, draw: dict[str, Array]) -> dict[str, Nest]:
        return dict(gather(rows, draw["item"]))

    def steps(self, batch: Nest) -> dict[str, Array]:
        weight = batch["weight"][:, None] + tf.zeros_like(batch["reward"])
        return flatten_time(super().steps(batch) | {"action": batch["action"][:, :-1], "weight": weight})

    def at_steps(self, features: Callable[[Nest], Array], batch: Nest) -> Array:
        return flatten_time(tf.reshape(features(batch), (*batch["first"].shape, -1))[:, :-1])

    def at_next(self, features: Callable[[Nest], Array], batch: Nest) -> Array:
        rows = tf.reshape(features(batch), (*batch["first"].shape, -1))
        return flatten_time(tf.gather(rows, batch["next_row"], batch_dims=1))

    def _steps_paid_for(self, items: Trajectory, trained: np.ndarray, chances: np.ndarray | None) -> int:
        """The steps in as many windows drawn uniformly. The rate limiter pays alike for full and empty ones."""
        if chances is None or not trained.any():
            return int(trained.sum())
        # Priorities all but hide windows that are only burn-in, so an episode's last useful window stands in for them.
        has_ended = items.step_type[:, -1] == LAST
        windows = np.where(has_ended, np.ceil(steps_of(items).sum(1) / self._config.stride), 1)
        weights = trained.any(1) / chances
        return round(len(trained) * float(weights @ trained.sum(1)) / float(weights @ windows))

    def _trained(self, items: Trajectory) -> np.ndarray:
        valid = steps_of(items)
        return np.asarray(valid & ((items.step_type[:, :1] == FIRST) | (np.arange(valid.shape[1]) >= self._burn_in)))

    def _item_of_each_error(self, items: Trajectory, draws: dict[str, Nest]) -> np.ndarray:
        return np.where(draws["mask"], draws["item"][..., None], -1).ravel()


class Windows(Sequences):
    """Deals packed windows into minibatches, for a model of the env: it learns from boundary rows too.

    The first `burn_in + 1` rows only bring the stored state up to date, and are the last of the window before. A
    minibatch has `as_sequences`' entries, and these of the `T` rows that follow, all `[B, T]`:

        reward, discount: Of the step that led to the row. They are 0 and 1 in an episode's first.
        last: Whether the row is a boundary row.
    """

    def cut(
        self, items: Trajectory, hyper: dict[str, float], chances: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[Nest, dict[str, Nest], int]:
        trained, valid = self._trained(items), steps_of(items)
        if not trained.any():
            return (), {}, 0
        arrivals = {
            "reward": np.where(valid, steps_of(items, items.reward), np.float32(0)),
            "discount": np.where(valid, steps_of(items, items.discount), np.float32(1)),
            "last": items.step_type[:, 1:] == LAST,
        }
        rows = as_sequences(items) | nests.take(arrivals, np.s_[:, self._burn_in :]) | agents_of(items)
        rows["weight"] = _importance(chances, hyper, len(valid))
        count = self._config.fused_updates
        chosen = np.resize(rng.permutation(np.flatnonzero(trained.any(1))), (count, self.size))
        return rows, {"item": chosen.astype(np.int32), "mask": trained[chosen]}, count

    def _trained(self, items: Trajectory) -> np.ndarray:
        """Which of the `T` rows are no padding."""
        return np.asarray(steps_of(items) | (items.step_type[:, 1:] == FIRST))[:, self._burn_in :]
