"""The learner's rows of metrics, which keep coming however long an update takes."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Iterator

from distrl.roles.hosted import Hosted
from distrl.roles.trainee import Trainee
from distrl.runtime import explain
from distrl.runtime.metrics import Metrics
from distrl.runtime.pulse import Pulse

_ROW_SECONDS = 2.0
_LATEST_ROW_SECONDS = 4.0

log = logging.getLogger(__name__)


class TrainLog:
    def __init__(self, hosted: Hosted, metrics: Metrics, pulse: Pulse) -> None:
        self._hosted, self._metrics, self._pulse = hosted, metrics, pulse
        self._written_at = self._measured_at = time.monotonic()
        self._measured = dataclasses.replace(hosted.clock)
        self._updating = False
        self._lock = threading.Lock()
        threading.Thread(target=self._fill_gaps, name="rows", daemon=True).start()

    @contextlib.contextmanager
    def around_update(self) -> Iterator[None]:
        self._updating = True
        try:
            yield
        finally:
            with self._lock:
                self._updating = False
            self._write_histograms()
        is_first = self._measured.train_steps == self._hosted.resumed.train_steps < self._hosted.clock.train_steps
        if is_first or time.monotonic() > self._measured_at + _ROW_SECONDS:
            self.write()

    def write_if_late(self) -> None:
        if time.monotonic() > self._written_at + _LATEST_ROW_SECONDS:
            self.write()

    def write(self) -> None:
        now, clock, seconds = time.monotonic(), dataclasses.replace(self._hosted.clock), self._pulse.seconds()
        speed = (clock.env_steps - self._measured.env_steps) / (now - self._measured_at)
        values = self._hosted.log_values() | {
            "speed/env_steps_per_second": speed,
            "speed/updates_per_second": (clock.train_steps - self._measured.train_steps) / (now - self._measured_at),
            "time/training": seconds.get(explain.TRAINING, 0.0),
            "time/waiting": seconds.get(explain.FOR_DATA, 0.0),
        }
        if isinstance(self._hosted, Trainee) and self._hosted.is_first:
            values |= self._pulse.take_resources()
        self._measured, self._measured_at, self._written_at = clock, now, now
        self._metrics.write(self._hosted.name, clock, values)
        log.info(
            f"{self._hosted.name}: {clock.env_steps:,} steps, {clock.train_steps:,} updates, {speed:,.0f} steps/s."
        )

    def _write_histograms(self) -> None:
        if isinstance(self._hosted, Trainee) and self._hosted.histograms:
            (env_steps, arrays), self._hosted.histograms = self._hosted.histograms, None
            self._metrics.write_histograms(self._hosted.name, arrays, env_steps)

    def _fill_gaps(self) -> None:
        """These rows hold only the counters, since everything else belongs to the thread that trains."""
        while True:
            time.sleep(0.25)
            with self._lock:
                if self._updating and time.monotonic() > self._written_at + _LATEST_ROW_SECONDS:
                    self._written_at, clock = time.monotonic(), self._hosted.clock
                    self._metrics.write(self._hosted.name, clock, {"generation": clock.generation})
