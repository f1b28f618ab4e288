"""Cuts the windows that an off-policy learner gets into minibatches."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from distrl.backends import current_backend
from distrl.core import nests
from distrl.core.algorithm import Clock, Update
from distrl.core.nests import Nest
from distrl.core.types import COSTS, DESIRED_GOAL, FIRST, HINDSIGHT, LAST, STATE, Array, Trajectory, Weights, steps_of
from distrl.learning import returns
from distrl.learning.costs import Costs
from distrl.learning.settings import Offline, OffPolicy
from distrl.learning.training import agent_losses, agents_of, averages, flatten_time, gather

_LEAST_PRIORITY = 1e-4
_CATCH_UP = 0.1  # The share of overdue updates that one batch makes up for. Env steps are reported in bursts.


def as_sequences(items: Trajectory) -> dict[str, Nest]:
    """Returns what a recurrent policy's `features` takes for `items [B, L+1]`. That is their `observation`, their
    `action`, whether each row is an episode's `first`, and the `state [B, ...]` before each item.
    """
    state = nests.take(items.policy_info[STATE], np.s_[:, 0])
    first = items.step_type == FIRST
    return {"observation": items.observation, "action": items.action, "state": state, "first": first}


class Quota:
    """Counts how many updates, of `batch_size` steps each and `most_updates` at most, a batch is good for.

    Boundary rows make the number of steps in a batch vary. Minibatches are always full, and what one call uses too much
    is owed by the next, as what it leaves is granted to the next, so the ratio of updates to steps is exact over time.
    """

    def __init__(self, batch_size: int, most_updates: int) -> None:
        self._batch_size = batch_size
        self.most_updates = most_updates
        self._owed = 0

    def take(self, steps: int) -> int:
        """Returns how many updates to take on a batch that has `steps` env steps."""
        if not steps:
            return 0
        count = min(self.most_updates, max(0, math.ceil((steps - self._owed) / self._batch_size)))
        self._owed += count * self._batch_size - steps
        return count

    def state(self) -> Weights:
        """Returns the steps that are owed, for a checkpoint."""
        return {"transitions/owed": np.array(self._owed)}

    def load(self, state: Weights) -> None:
        """Restores the steps that are owed from a `state` that has that of `state()`."""
        self._owed = int(state["transitions/owed"])


class Transitions(Quota):
    """Cuts the batches of `config` into shuffled minibatches of n-step transitions. It must be a learner's part. In
    `update`, call `cut`, `run_steps` and `outcome`. In `step`, call `minibatch`. With `steps`, `at_steps` and
    `at_next`, one loss serves `Sequences` too.
    """

    def __init__(self, config: OffPolicy | Offline) -> None:
        spec = config.replay(1)
        super().__init__(config.batch_size, math.ceil(spec.batch * spec.length / config.batch_size))
        self._config = config
        self._goals = spec.hindsight
        self.size = config.batch_size  # The rows of a minibatch: steps here, and windows in the subclasses.

    def keep_pace(self, clock: Clock) -> None:
        """Holds the ratio of updates to env steps by `clock`. Call it before `cut`. Only `Sequences` needs that."""

    def relabelled(self, items: Trajectory, rng: np.random.Generator) -> Trajectory:
        """Applies hindsight to `items`, if the settings have it. Call it first.

        Each step gets one of its other goals or keeps its own, all equally likely, by `rng`.
        """
        if not self._goals:
            return items
        item, row = np.indices(items.step_type.shape)
        choice = rng.integers(self._goals + 1, size=item.shape)
        other = nests.take(items.policy_info[HINDSIGHT], (item, row, choice % self._goals))
        chosen = other["known"] & (choice < self._goals)
        copies = nests.map_leaves(np.array, (items.observation[DESIRED_GOAL], items.reward, items.discount))
        nests.put(copies, chosen, nests.take((other["goal"], other["reward"], other["discount"]), chosen))
        goal, reward, discount = copies
        return items._replace(observation=items.observation | {DESIRED_GOAL: goal}, reward=reward, discount=discount)

    def cut(
        self, items: Trajectory, hyper: dict[str, float], chances: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[Nest, dict[str, Nest], int]:
        """Returns the `rows`, `draws` and `count` for `run_steps`, shuffled by `rng`. A `count` of 0 means no update.
        `items [B, L+1]`, `hyper` and `chances [B]` are those of `update`.
        """
        valid = steps_of(items)
        steps = np.flatnonzero(valid)
        count = self.take(len(steps))
        if not count:
            return (), {}, 0
        target = self._targets(items, hyper)
        chosen = np.resize(rng.permutation(steps), (self.most_updates, self.size))
        item = chosen // valid.shape[1]
        draws = {
            "row": (chosen + item).astype(np.int32),
            "next_row": (target.row.take(chosen) + item * items.step_type.shape[1]).astype(np.int32),
            "reward": target.reward.take(chosen),
            "discount": target.discount.take(chosen),
            "weight": self._importance(chances, hyper, len(items.step_type))[item],
            **{name: agents[item] for name, agents in agents_of(items).items()},
            **nests.take(nests.merge_axes(self._cost_targets(items, hyper)), chosen),
        }
        return nests.merge_axes((items.observation, items.action)), draws, count

    def outcome(self, items: Trajectory, draws: dict[str, Nest], terms: dict[str, np.ndarray], loss: str) -> Update:
        """Returns the `Update` for `items`, given `cut`'s `draws` and `run_steps`' `terms`, of which `loss` names one.

        An item's priority mixes its largest TD error with its mean one, as in R2D2 (Kapturowski et al., 2019).
        """
        if "each/error" not in terms:
            return Update(terms[loss], averages(terms), None, agent_losses(terms))
        errors = terms["each/error"].ravel()
        size = len(items.step_type)
        item = self._item_of_each_error(items, draws)[: len(errors)]
        item, errors = item[item >= 0], errors[item >= 0]
        largest = np.zeros(size)
        np.maximum.at(largest, item, errors)
        counts = np.bincount(item, minlength=size)
        mean = np.bincount(item, errors, size) / np.where(counts, counts, np.nan)
        # An item with nothing to train on never gets an error, and would keep a new item's high priority for good.
        priorities = np.where(self._trained(items).any(1), 0.9 * largest + 0.1 * mean, 0) + _LEAST_PRIORITY
        return Update(terms[loss], averages(terms), priorities, agent_losses(terms))

    def errors(self, error: Array) -> dict[str, Array]:
        """Returns the term to add to a loss for priorities, given the size `error [N]` of each step's TD error."""
        return {"each/error": error} if self._config.prioritized else {}

    def minibatch(self, rows: Nest, draw: dict[str, Array]) -> dict[str, Nest]:
        """Returns one update's batch, given the `rows` and the `draw` that `step` got. Of transitions, it has
        `observation`, `action`, `next_observation`, an importance `weight`, and the `reward` and `discount` of the
        target `reward + discount * value(next_observation)`, each `[N, ...]`.
        """
        observation, action = gather(rows, draw["row"])
        next_observation = gather(rows[0], draw["next_row"])
        if self._goals:  # The next row has been relabelled by itself.
            next_observation[DESIRED_GOAL] = observation[DESIRED_GOAL]
        return draw | {"observation": observation, "action": action, "next_observation": next_observation}

    def steps(self, batch: Nest) -> dict[str, Array]:
        """Returns the `action`, `reward`, `discount` and `weight` of each of the `N` steps of the minibatch `batch`.

        Under constraints, it also has their `costs [N, K]`, which are summed as the reward is, and `has_costs`.
        """
        names = ("action", "reward", "discount", "weight", "costs", "has_costs")
        return {name: batch[name] for name in names if name in batch}

    def at_steps(self, features: Callable[[Nest], Array], batch: Nest) -> Array:
        """Returns what `features(batch)`, such as `NeuralPolicy.features`, gives for each step, as `[N, size]`."""
        return features(batch)

    def at_next(self, features: Callable[[Nest], Array], batch: Nest) -> Array:
        """Returns what `features(batch)` gives for the row that each step bootstraps from, as `[N, size]`."""
        return features({"observation": batch["next_observation"]})

    def _targets(self, items: Trajectory, hyper: dict[str, float]) -> returns.NStep:
        rewards = steps_of(items, items.reward)
        discounts = steps_of(items, items.discount)
        return returns.n_step(rewards, discounts, steps_of(items), hyper["gamma"], self._config.n_step)

    def _cost_targets(self, items: Trajectory, hyper: dict[str, float]) -> dict[str, np.ndarray]:
        if COSTS not in items.policy_info:
            return {}
        ends = (steps_of(items, items.discount), steps_of(items), hyper["gamma"], self._config.n_step)
        costs = np.stack([returns.n_step(one, *ends).reward for one in Costs.of_steps(items)], -1)
        return {"costs": costs, "has_costs": steps_of(items, items.policy_info[COSTS]["known"]).astype(np.float32)}

    def _importance(self, chances: np.ndarray | None, hyper: dict[str, float], size: int) -> np.ndarray:
        """Returns importance weights (Schaul et al., 2016), with a mean of 1 so that they leave the step size alone."""
        if chances is None or isinstance(self._config, Offline):
            return np.ones(size, np.float32)
        weights = chances ** -hyper["importance_exponent"]
        return (weights / weights.mean()).astype(np.float32)

    def _trained(self, items: Trajectory) -> np.ndarray:
        """Returns which steps `[B, L]` count in the loss."""
        return steps_of(items)

    def _item_of_each_error(self, items: Trajectory, draws: dict[str, Nest]) -> np.ndarray:
        """Returns the item that each entry of the draws' TD errors is from, or -1 if it is masked."""
        return np.asarray(draws["row"].ravel() // items.step_type.shape[1])


class Sequences(Transitions):
    """Cuts the batches of `config` into minibatches of whole windows, for a memory (Kapturowski et al., 2019).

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
        """Counts the updates that are overdue at `clock`. Call it before `cut`.

        When episodes change in length, old windows misjudge how full the new ones are.
        """
        if not self._start or self._start.generation != clock.generation:
            self._start = dataclasses.replace(clock)
        steps = clock.env_steps - self._start.env_steps
        updates = clock.train_steps - self._start.train_steps
        self._overdue = steps * self._config.updates_per_step - updates if steps > 0 else 0.0

    def cut(
        self, items: Trajectory, hyper: dict[str, float], chances: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[Nest, dict[str, Nest], int]:
        trained = self._trained(items)
        steps = self._uniform_steps(items, trained, chances)
        if steps and not agents_of(items):  # The clock does not count each agent's steps.
            steps += round(_CATCH_UP * self._overdue * self._batch_size)
        count = self.take(min(max(steps, 0), self._most_steps))
        if not count:
            return (), {}, 0
        target = self._targets(items, hyper)
        starts_mid_episode = items.step_type[:, :1] != FIRST
        rows = as_sequences(items) | {
            "detach": starts_mid_episode & (np.arange(items.step_type.shape[1]) == self._burn_in),
            "next_row": target.row.astype(np.int32),
            "reward": target.reward,
            "discount": target.discount,
            "weight": self._importance(chances, hyper, len(items.step_type)),
            **agents_of(items),
            **self._cost_targets(items, hyper),
        }
        return rows, self._draws(trained, self.most_updates, rng), count

    def minibatch(self, rows: Nest, draw: dict[str, Array]) -> dict[str, Nest]:
        """Returns one update's `size` windows, given the `rows` and the `draw` that `step` got. Pass `draw["mask"]` to
        `minimize`: it marks the steps that count.
        """
        return dict(gather(rows, draw["item"]))

    def steps(self, batch: Nest) -> dict[str, Array]:
        weight = batch["weight"][:, None] + current_backend().ops.zeros_like(batch["reward"])
        return flatten_time(
            super().steps(batch) | {"action": nests.take(batch["action"], np.s_[:, :-1]), "weight": weight}
        )

    def at_steps(self, features: Callable[[Nest], Array], batch: Nest) -> Array:
        rows = current_backend().ops.reshape(features(batch), (*batch["first"].shape, -1))
        return flatten_time(rows[:, :-1])

    def at_next(self, features: Callable[[Nest], Array], batch: Nest) -> Array:
        ops = current_backend().ops
        rows = ops.reshape(features(batch), (*batch["first"].shape, -1))
        return flatten_time(ops.gather(rows, batch["next_row"], batch_dims=1))

    def _draws(self, trained: np.ndarray, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Shuffles the windows that have a `trained [B, L]` step into `count` minibatches."""
        chosen = np.resize(rng.permutation(np.flatnonzero(trained.any(1))), (count, self.size))
        return {"item": chosen.astype(np.int32), "mask": trained[chosen]}

    def _uniform_steps(self, items: Trajectory, trained: np.ndarray, chances: np.ndarray | None) -> int:
        """Returns the steps in as many windows drawn uniformly. The rate limiter counts full and empty ones alike."""
        if chances is None or not trained.any():
            return int(trained.sum())
        # Priorities all but hide windows that are only burn-in, so an episode's last useful window stands in for them.
        has_ended = items.step_type[:, -1] == LAST
        windows = np.where(has_ended, np.ceil(steps_of(items).sum(1) / self._config.stride), 1)
        weights = trained.any(1) / chances
        return round(len(trained) * float(weights @ trained.sum(1)) / float(weights @ windows))

    def _trained(self, items: Trajectory) -> np.ndarray:
        valid = steps_of(items)
        opens_episode = items.step_type[:, :1] == FIRST
        is_after_burn_in = np.arange(valid.shape[1]) >= self._burn_in
        return np.asarray(valid & (opens_episode | is_after_burn_in))

    def _item_of_each_error(self, items: Trajectory, draws: dict[str, Nest]) -> np.ndarray:
        return np.where(draws["mask"], draws["item"][..., None], -1).ravel()


class Windows(Sequences):
    """Cuts the batches of `config` into minibatches of packed windows, for a model, which learns boundary rows too.

    The first `burn_in + 1` rows only bring the stored state up to date, and are the last of the window before. A
    minibatch has `as_sequences`' entries, and these of the `T` rows that follow, all `[B, T]`:

        reward, discount: Of the step that led to the row. They are 0 and 1 in an episode's first.
        last: Whether the row is a boundary row.
    """

    def cut(
        self, items: Trajectory, hyper: dict[str, float], chances: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[Nest, dict[str, Nest], int]:
        valid = steps_of(items)
        trained = self._trained(items)
        if not trained.any():
            return (), {}, 0
        arrivals = {
            "reward": np.where(valid, steps_of(items, items.reward), np.float32(0)),
            "discount": np.where(valid, steps_of(items, items.discount), np.float32(1)),
            "last": items.step_type[:, 1:] == LAST,
        }
        rows = as_sequences(items) | nests.take(arrivals, np.s_[:, self._burn_in :]) | agents_of(items)
        rows["weight"] = self._importance(chances, hyper, len(items.step_type))
        count = self._config.fused_updates
        return rows, self._draws(trained, count, rng), count

    def _trained(self, items: Trajectory) -> np.ndarray:
        """Returns which of the `T` rows are no padding."""
        return np.asarray(steps_of(items) | (items.step_type[:, 1:] == FIRST))[:, self._burn_in :]
