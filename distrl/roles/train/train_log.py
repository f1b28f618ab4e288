"""The learner's rows of metrics, which keep coming however long an update takes."""

import collections
import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Iterator

from distrl.core.algorithm import Update
from distrl.core.curriculum import as_metrics
from distrl.core.types import Trajectory, Weights
from distrl.monitoring.clip import as_gif
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.monitoring.metrics import Averages, Metrics
from distrl.monitoring.percentiles import observation_percentiles
from distrl.monitoring.reporter import Activity
from distrl.replay.messages import CollectReport
from distrl.roles.train.policy_state import PolicyState

_ROW_SECONDS = 2.0
_LATEST_ROW_SECONDS = 4.0
_FRAME_MILLISECONDS = 200

log = logging.getLogger(__name__)


class TrainLog:
    def __init__(self, state: PolicyState, metrics: Metrics, heartbeat: HeartbeatSender) -> None:
        self._state, self._metrics, self._heartbeat = state, metrics, heartbeat
        self.totals: dict[str, float] = collections.defaultdict(float)  # Every row has these.
        self.lag: float | None = None  # Of the latest batch, if the algorithm measures it.
        self._averages = Averages()
        self._used: dict[str, float] = {}  # The hyperparameters of the latest update.
        self._latest_items: Trajectory | None = None  # Kept if the next row is to have their percentiles.
        self._written_at = self._measured_at = time.monotonic()
        self._measured = dataclasses.replace(state.clock)
        self._updating = False
        self._lock = threading.Lock()
        threading.Thread(target=self._fill_gaps, name="rows", daemon=True).start()

    def add_collected(self, report: CollectReport) -> None:
        for name, value in report.episode_sums.items():
            self._averages.add({name: value}, (report.counts or {}).get(name, report.episodes))
        for name, value in (report.totals | {"collect/episodes": report.episodes}).items():
            self.totals[name] += value

    def add_update(self, update: Update, items: Trajectory, hyper: dict[str, float]) -> None:
        self._used = hyper
        self._averages.add(self._metrics_of(update))
        self.lag = update.metrics.get("policy/lag")
        self.totals["train/empty_batches"] += not len(update.losses)
        if self._state.run_spec.runtime.observation_percentiles:
            self._latest_items = items

    def add_held_out(self, update: Update) -> None:
        metrics = self._metrics_of(update).items()
        self._averages.add({f"held_out/{name}": value for name, value in metrics if "loss" in name})

    def add_rollouts(self, arrays: Weights) -> None:
        self._averages.add({name: float(array) for name, array in arrays.items() if not array.ndim})
        for name, video in arrays.items():
            if video.ndim:
                gif, (height, width) = as_gif(video, _FRAME_MILLISECONDS), video.shape[1:3]
                with self._lock:
                    self._metrics.write_gif(self._state.name, name, gif, width, height, self._state.clock.env_steps)

    def take_values(self) -> dict[str, float]:
        """What has been added since the last row."""
        values = self._averages.take() | self.totals | {"generation": self._state.clock.generation}
        if self._latest_items:
            values |= observation_percentiles(self._latest_items)
            self._latest_items = None
        if self._state.spec.entry.trains:
            used = self._used or self._state.hyperparameters()
            values |= {f"hyperparameters/{name}": value for name, value in used.items()}
            values |= as_metrics(self._state.env_parameters())
        return values

    @contextlib.contextmanager
    def around_update(self) -> Iterator[None]:
        self._updating = True
        try:
            yield
        finally:
            with self._lock:
                self._updating = False
        is_first = self._measured.train_steps == self._state.resumed_at.train_steps < self._state.clock.train_steps
        if is_first or time.monotonic() > self._measured_at + _ROW_SECONDS:
            self.write()

    def write_if_late(self) -> None:
        if time.monotonic() > self._written_at + _LATEST_ROW_SECONDS:
            self.write()

    def write(self) -> None:
        now, clock, seconds = time.monotonic(), dataclasses.replace(self._state.clock), self._heartbeat.seconds()
        speed = (clock.env_steps - self._measured.env_steps) / (now - self._measured_at)
        values = self.take_values() | {
            "speed/env_steps_per_second": speed,
            "speed/updates_per_second": (clock.train_steps - self._measured.train_steps) / (now - self._measured_at),
            "time/training": seconds.get(Activity.TRAINING, 0.0),
            "time/waiting": seconds.get(Activity.FOR_DATA, 0.0),
        }
        if self._state.name == next(iter(self._state.run_spec.trained)):  # Its rows carry what belongs to the run.
            values |= self._heartbeat.take_resources()
        self._measured, self._measured_at, self._written_at = clock, now, now
        self._metrics.write(self._state.name, clock, values)
        log.info(f"{self._state.name}: {clock.env_steps:,} steps, {clock.train_steps:,} updates, {speed:,.0f} steps/s.")

    def write_histograms(self, arrays: Weights) -> None:
        with self._lock:
            self._metrics.write_histograms(self._state.name, arrays, self._state.clock.env_steps)

    def _metrics_of(self, update: Update) -> dict[str, float]:
        agents, losses = self._state.spec.env_agents, update.agent_losses or {}
        return update.metrics | {f"agents/{agents[i]}/loss": loss for i, loss in losses.items() if i < len(agents)}

    def _fill_gaps(self) -> None:
        """These rows hold only the counters, since everything else belongs to the thread that trains."""
        while True:
            time.sleep(0.25)
            with self._lock:
                if self._updating and time.monotonic() > self._written_at + _LATEST_ROW_SECONDS:
                    self._written_at, clock = time.monotonic(), self._state.clock
                    self._metrics.write(self._state.name, clock, {"generation": clock.generation})
