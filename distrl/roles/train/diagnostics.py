"""What the learner reports about a policy: rows of metrics, histograms, rollouts and held-out losses."""

import collections
import contextlib
import copy
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Iterator

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import AlgorithmLearner, Clock, ShowsGradients, ShowsRollouts, Update
from distrl.core.curriculum import as_metrics
from distrl.core.types import OVERRIDDEN, Trajectory, Weights, steps_of
from distrl.monitoring.clip import as_gif
from distrl.monitoring.metrics import Averages, Metrics
from distrl.monitoring.reporter import Activity, Reporter
from distrl.replay.messages import CollectReport
from distrl.replay.readers import HeldOutReader
from distrl.replay.tables import Tables
from distrl.roles.train.policy_state import Period, PolicyState
from distrl.saving.checkpoints import Checkpoint

_ROW_SECONDS = 2.0  # Between two rows, while updates come.
_LATEST_ROW_SECONDS = 4.0  # Between two rows, whatever happens.
_FIXED_ROWS = 100  # In a deterministic run, unless it has more evals than that.
_FRAME_MILLISECONDS = 200
_PERCENTILES = (1, 25, 50, 75, 99)
_MOST_SERIES = 32  # That get percentiles.
_MOST_NUMBERS = 100_000  # Behind one leaf's percentiles, so that large ones cost no more than a few milliseconds.

log = logging.getLogger(__name__)


class TrainLog:
    """Writes one policy's rows of metrics. A thread keeps rows coming, however long an update takes.

    A deterministic run writes them at fixed steps instead, since callbacks act on them.
    """

    def __init__(self, state: PolicyState, metrics: Metrics, reporter: Reporter) -> None:
        self.totals: dict[str, float] = collections.defaultdict(float)  # Every row has these.
        self.lag: float | None = None  # Of the latest batch, if the algorithm measures it.
        self._state = state
        self._metrics = metrics
        self._reporter = reporter
        self._averages = Averages()
        self._peaks: dict[str, float] = {}  # Since the last row.
        self._hyperparameters: dict[str, float] = {}  # Of the latest update.
        self._latest_items: Trajectory | None = None  # Kept if the next row is to have their percentiles.
        self._written_at = time.monotonic()
        self._measured_at = self._written_at  # When the last whole row was written.
        self._measured = dataclasses.replace(state.clock)  # The clock in that row.
        self._is_updating = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._fixed_rows: Period | None = None
        if state.run_spec.runtime.is_deterministic:
            experiment = state.run_spec.experiment
            period = min(experiment.eval_period, (experiment.max_env_steps or math.inf) / _FIXED_ROWS)
            self._fixed_rows = Period(math.ceil(period), state.clock.env_steps)
        else:
            threading.Thread(target=self._write_during_updates, name="rows", daemon=True).start()

    def add_collected(self, report: CollectReport) -> None:
        for name, value in report.episode_sums.items():
            self._averages.add({name: value}, (report.counts or {}).get(name, report.episodes))
        for name, value in (report.totals | {"collect/episodes": report.episodes}).items():
            self.totals[name] += value
        for name, value in (report.peaks or {}).items():
            self._peaks[name] = max(value, self._peaks.get(name, 0.0))

    def add_update(self, update: Update, items: Trajectory, hyper: dict[str, float]) -> None:
        self._hyperparameters = hyper
        self._averages.add(self._metrics_of(update))
        self.lag = update.metrics.get("policy/lag")
        self.totals["train/empty_batches"] += not len(update.losses)
        if self._state.run_spec.runtime.observation_percentiles:
            self._latest_items = items

    def add_held_out(self, update: Update) -> None:
        metrics = self._metrics_of(update)
        self._averages.add({f"held_out/{name}": value for name, value in metrics.items() if "loss" in name})

    def add_rollouts(self, arrays: Weights) -> None:
        """Adds the single numbers to the next row, and writes the videos at once."""
        self._averages.add({name: float(array) for name, array in arrays.items() if not array.ndim})
        for name, video in arrays.items():
            if video.ndim:
                gif = as_gif(video, _FRAME_MILLISECONDS)
                height, width = video.shape[1:3]
                with self._lock:
                    self._metrics.write_gif(self._state.name, name, gif, width, height, self._state.clock.env_steps)

    def take_values(self) -> dict[str, float]:
        """Returns what has been added since the last row, and starts the averages anew."""
        state = self._state
        values = self._averages.take() | self.totals | self._peaks | {"generation": state.clock.generation}
        self._peaks = {}
        values |= state.run_spec.experiment.limit_metrics
        if self._latest_items:
            values |= observation_percentiles(self._latest_items)
            self._latest_items = None
        if state.spec.entry.trains:
            hyper = self._hyperparameters or state.hyperparameters()
            values |= {f"hyperparameters/{name}": value for name, value in hyper.items()}
            values |= as_metrics(state.env_parameters())
        return values

    @contextlib.contextmanager
    def around_update(self) -> Iterator[None]:
        """Lets the thread write rows during the block, and writes a whole row after it if one is due."""
        self._is_updating = True
        try:
            yield
        finally:
            with self._lock:
                self._is_updating = False
        is_first = self._measured.train_steps == self._state.resumed_at.train_steps < self._state.clock.train_steps
        if is_first or self._is_due(self._measured_at + _ROW_SECONDS):
            self.write()

    def write_if_late(self) -> None:
        if self._is_due(self._written_at + _LATEST_ROW_SECONDS):
            self.write()

    def write(self) -> None:
        """Writes a whole row now."""
        name = self._state.name
        clock = dataclasses.replace(self._state.clock)
        now = time.monotonic()
        elapsed = max(now - self._measured_at, 1e-6)  # Some systems' clocks are coarse.
        speed = (clock.env_steps - self._measured.env_steps) / elapsed
        seconds = self._reporter.seconds()
        values = self.take_values() | {
            "speed/env_steps_per_second": speed,
            "speed/updates_per_second": (clock.train_steps - self._measured.train_steps) / elapsed,
            "time/training": seconds.get(Activity.TRAINING, 0.0),
            "time/waiting": seconds.get(Activity.FOR_DATA, 0.0) + seconds.get(Activity.FOR_TURN, 0.0),
        }
        if name == next(iter(self._state.run_spec.trained)):  # The first policy's rows carry what belongs to the run.
            values |= self._reporter.take_resources()
        self._measured = clock
        if self._fixed_rows:
            self._fixed_rows.done_at = clock.env_steps
        self._measured_at = self._written_at = now
        self._metrics.write(name, clock, values)
        log.info(f"{name}: {clock.env_steps:,} steps, {clock.train_steps:,} updates, {speed:,.0f} steps/s.")

    def write_histograms(self, arrays: Weights) -> None:
        with self._lock:
            self._metrics.write_histograms(self._state.name, arrays, self._state.clock.env_steps)

    def close(self) -> None:
        self._closed.set()

    def _is_due(self, moment: float) -> bool:
        return self._fixed_rows.is_due(self._state.clock) if self._fixed_rows else time.monotonic() > moment

    def _metrics_of(self, update: Update) -> dict[str, float]:
        agents = self._state.spec.env_agents
        losses = update.agent_losses or {}
        return update.metrics | {f"agents/{agents[i]}/loss": loss for i, loss in losses.items() if i < len(agents)}

    def _write_during_updates(self) -> None:
        """Writes rows that hold only the counters, since everything else belongs to the thread that trains."""
        while not self._closed.wait(0.25):
            with self._lock:
                if self._is_updating and time.monotonic() > self._written_at + _LATEST_ROW_SECONDS:
                    self._written_at = time.monotonic()
                    clock = self._state.clock
                    self._metrics.write(self._state.name, clock, {"generation": clock.generation})


class Diagnostics:
    """Reports on items without training on them: histograms, a model's rollouts, and held-out losses."""

    def __init__(self, state: PolicyState, train_log: TrainLog, server: Tables) -> None:
        self._state = state
        self._log = train_log
        self._histograms = Period(state.run_spec.runtime.histogram_period)
        self._rollouts = Period(state.run_spec.experiment.eval_period, state.clock.env_steps)
        self._held_out = HeldOutReader(server, state.name, state.spec.replay, state.spec.layout)

    def before_update(self, items: Trajectory, chances: np.ndarray | None) -> None:
        """Writes histograms and rollouts for this batch, if they are due."""
        state = self._state
        if self._histograms.is_due(state.clock):
            arrays = weights_and_gradients(state.learner, items, state.clock, state.hyperparameters(), chances)
            if arrays:
                self._histograms.done_at = state.clock.env_steps
                self._log.write_histograms(arrays)
        if self._rollouts.is_due(state.clock):
            self._rollouts.done_at = state.clock.env_steps
            if isinstance(state.learner, ShowsRollouts):
                self._log.add_rollouts(state.learner.rollouts(items))

    def ask_for_held_out_items(self) -> None:
        if self._state.run_spec.experiment.held_out_steps:
            self._held_out.ask()

    def report_held_out_loss(self) -> None:
        """Logs the loss on eval's items, if a batch of them has come."""
        state = self._state
        has_compiled = state.clock.train_steps > state.resumed_at.train_steps  # Only a real update says that it does.
        if has_compiled and (items := self._held_out.poll()):
            self._log.add_held_out(dry_update(state.learner, items, state.clock, state.hyperparameters()))

    def score_by_held_out_loss(self, checkpoint: Checkpoint, items: Trajectory) -> None:
        """Scores a checkpoint of the learner as it stands, by its loss on a dataset's held-out items."""
        state = self._state
        update = dry_update(state.learner, items, Clock(), state.hyperparameters())
        if not len(update.losses):
            return
        loss = float(update.losses.mean())
        self._log.add_held_out(update._replace(metrics=update.metrics | {"loss": loss}))
        self._log.write()
        log.info(f"{state.name} at {state.clock.train_steps:,} updates: held-out loss {loss:.4g}.")
        state.scores.add_held_out_loss(checkpoint, loss)


def dry_update(learner: AlgorithmLearner, items: Trajectory, clock: Clock, hyper: dict[str, float]) -> Update:
    """Returns the losses and metrics of an update, and leaves the learner as it was."""
    # The items get the present version, since an on-policy learner would mask what older weights did.
    stamps = {name: np.full_like(items.policy_info[name], getattr(clock, name)) for name in ("version", "generation")}
    stamps["version"][items.policy_info["version"] == OVERRIDDEN] = OVERRIDDEN
    items = items._replace(policy_info=items.policy_info | stamps)
    before = copy.deepcopy(learner.state())
    try:
        return learner.update(items, clock, hyper | {"learning_rate": 0.0})
    finally:
        learner.load(before)  # Optimizer slots, target networks and statistics move at any learning rate.


def weights_and_gradients(
    learner: AlgorithmLearner, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None
) -> Weights:
    """Returns the arrays to draw histograms of, by tag. Empty if the learner shows gradients, and `items` give none."""
    weights = {name: array for name, array in learner.weights(clock, hyper).items() if array.ndim}
    gradients: Weights = {}
    if isinstance(learner, ShowsGradients):
        gradients = learner.gradients(items, clock, hyper, chances)
        weights = {name: array for name, array in weights.items() if name in gradients}  # The rest are statistics.
    groups = {"weights": weights, "gradients": gradients}
    return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}


def observation_percentiles(items: Trajectory) -> dict[str, float]:
    """Returns percentiles of the float observations: entry by entry while there is room, and then leaf by leaf."""
    named = nests.named_leaves(items.observation, "observation")
    floats = [(path, leaf) for path, leaf in named if leaf.dtype.kind == "f" and leaf.size][:_MOST_SERIES]
    item, row = np.nonzero(steps_of(items))
    if not len(item):
        return {}
    series: dict[str, np.ndarray] = {}
    spare = _MOST_SERIES - len(floats)
    for path, leaf in floats:
        size = leaf[0, 0].size
        chosen = np.random.default_rng(0).permutation(len(item))[: max(1, _MOST_NUMBERS // size)]
        values = leaf[item[chosen], row[chosen]].reshape(-1, size)
        if 0 < size - 1 <= spare:
            spare -= size - 1
            series |= {f"{path}/{index}": values[:, index] for index in range(size)}
        else:
            series[path] = values
    return {
        f"{name}/p{percent:02d}": float(value)
        for name, values in series.items()
        for percent, value in zip(_PERCENTILES, np.percentile(values, _PERCENTILES), strict=True)
    }
