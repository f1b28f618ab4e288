"""What off-policy algorithms share: a rate-limited table of windows, and transitions cut from them."""

import dataclasses
import math
from typing import ClassVar, Literal

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Clock, ReplaySpec, Update
from distrl.core.nests import Nest
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Whole, scheduled
from distrl.core.types import FIRST, LAST, Array, Trajectory, Weights, steps_of
from distrl.learning import returns, sizing
from distrl.learning.fused import averages
from distrl.learning.neural import Neural, as_sequences
from distrl.learning.training import agent_losses, agents_of, gather

_LEAST_PRIORITY = 1e-4
_CATCH_UP = 0.1  # The share of overdue updates that one batch makes up for. Env steps are reported in bursts.


@dataclasses.dataclass(frozen=True)
class OffPolicy(Neural):
    """The settings that every algorithm with a replay buffer has.

    Attributes:
        gamma: The discount per step.
        learning_rate: The optimizer's step size.
        anneal: `['learning_rate']` makes it fall in a straight line to 0 at `max_env_steps`.
        batch_size: Transitions in one update.
        updates_per_step: Updates for each env step after the warm-up. The rate limiter holds it.
        n_step: Rewards summed before bootstrapping; fewer at the end of an episode or a window.
        capacity: Env steps that replay holds.
        warmup_steps: Env steps of random actions before the first update, once in a run.
        sequence_length: Env steps in a stored window. 1 gives classic replay, at many times the cost.
        fused_updates: Updates in one call of TensorFlow. Their minibatches are shuffled from the same windows.
        slack_steps: Env steps that collectors may run ahead of the ratio. None allows one window per env.
        prioritized: The share of each batch that is sampled by its TD error. True is all of it. A window has one
            priority, so shorter windows make it sharper.
        priority_exponent: How strongly priorities count: 0 is uniform, 1 is in proportion.
        importance_exponent: How far importance weights undo that bias: 0 is not at all, 1 is fully.
        recent: The share of each batch that is sampled from the newest steps. The rest is uniform.
        recent_steps: How many env steps count as the newest.
    """

    more_hyperparameters: ClassVar[tuple[str, ...]] = ()  # A subclass's fields that may change during a run.

    gamma: Fraction = 0.99
    learning_rate: Schedule = 3e-4
    anneal: tuple[Literal["learning_rate"], ...] = ()
    batch_size: Count = 256
    updates_per_step: Positive = 1.0
    n_step: Count = 1
    capacity: Count = 1_000_000
    warmup_steps: Whole = 1000
    sequence_length: Count = 32
    fused_updates: Count = 32
    slack_steps: Whole | None = None
    prioritized: Fraction | bool = 0.0
    priority_exponent: Fraction = 0.6
    importance_exponent: Schedule = 0.5
    recent: Fraction = 0.0
    recent_steps: Count = 10_000

    def check(self) -> None:
        name = type(self).__name__
        sizing.check_warmup_fits(self)
        if self.prioritized + self.recent > 1:
            problem = f"and {name}.prioritized are shares of a batch, and exceed 1 together."
            raise SettingError(self, "recent", problem, "prioritized")
        if self.replay(1).pools[0].capacity < self.replay(1).min_size:
            problem = f"is below {name}.warmup_steps, so training would never start."
            raise SettingError(self, "recent_steps", problem, "warmup_steps")
        if self.n_step > self.sequence_length:
            problem = f"is {self.n_step}, but cannot exceed {name}.sequence_length, {self.sequence_length}."
            raise SettingError(self, "n_step", problem, "sequence_length")

    @property
    def stride(self) -> int:
        """The new steps in each window."""
        return self.sequence_length

    def batch_items(self) -> int:
        """The windows that one call of `update` gets."""
        return sizing.windows(self.fused_updates * self.batch_size, self.stride)

    def replay(self, num_envs: int) -> ReplaySpec:
        batch = self.batch_items()
        prioritized = round(self.prioritized * batch)
        return dataclasses.replace(
            sizing.rate_limited(self, self.stride, num_envs),
            batch=batch,
            slack=num_envs if self.slack_steps is None else sizing.windows(self.slack_steps, self.stride),
            prioritized=prioritized,
            priority_exponent=self.priority_exponent,
            recent=round((self.prioritized + self.recent) * batch) - prioritized,
            recent_capacity=sizing.windows(self.recent_steps, self.stride),
        )

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        names = ("gamma", "learning_rate", "importance_exponent", *self.more_hyperparameters)
        return scheduled(self, names, self.anneal, env_steps, max_env_steps)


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

    def __init__(self, config: OffPolicy) -> None:
        spec = config.replay(1)
        super().__init__(config.batch_size, math.ceil(spec.batch * spec.length / config.batch_size))
        self._config = config

    def keep_pace(self, clock: Clock) -> None:
        """Packed windows are always full, so the rate limiter alone holds the ratio."""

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
        return draw | {"observation": observation, "action": action, "next_observation": next_observation}


class Sequences(Transitions):
    """Deals whole windows into minibatches, for a recurrent network (Kapturowski et al., 2019).

    A window starts from its stored state, and its first `burn_in` rows only bring that state up to date. Windows
    overlap by as much, and one that opens an episode needs no burn-in, so each step is trained on in one window only.
    """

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
