"""The SavedModels that a learner keeps up to date under `policies/`."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

from distrl.roles.hosted import Hosted
from distrl.roles.trainee import Trainee
from distrl.runtime.export import SavedModelWriter

log = logging.getLogger(__name__)


class Exports:
    def __init__(self, hosted: Sequence[Hosted], root: Path, seconds: float | None) -> None:
        self._hosted = [own for own in hosted if own.own.entry.kind != "past"]
        self._root, self._seconds = root, seconds or math.inf
        self._writers = {
            own.name: {kind: SavedModelWriter(own.own.policy, kind == "greedy") for kind in ("greedy", "collect")}
            for own in self._hosted
        }
        self._written_at = dict.fromkeys(self._writers, time.monotonic())
        self._train_steps = {own.name: own.clock.train_steps for own in self._hosted}

    def next_due(self) -> Hosted | None:
        """One policy at a time, so that a population's learner trains between their first exports."""
        long_ago = time.monotonic() - self._seconds
        due = [own for own in self._hosted if self._written_at[own.name] <= long_ago and self._has_news(own)]
        return min(due, key=lambda own: self._written_at[own.name]) if due else None

    def write(self, own: Hosted) -> None:
        weights = own.weights()
        for kind, writer in list(self._writers[own.name].items()):
            folder = self._root / "policies" / own.name / kind
            try:
                writer.write(weights, own.clock, folder)
            except OSError as error:
                log.warning(f"could not export {folder}: {error.strerror}. Any earlier export is intact.")
            except Exception as error:  # A user's own layer or agent can raise anything, and the run is worth more.
                del self._writers[own.name][kind]
                log.warning(f"TensorFlow cannot save {folder}, so this run goes on without it: {error}")
        self._written_at[own.name], self._train_steps[own.name] = time.monotonic(), own.clock.train_steps

    def write_all(self) -> None:
        for own in self._hosted:
            self.write(own)

    def _has_news(self, own: Hosted) -> bool:
        return isinstance(own, Trainee) and own.is_sound and own.clock.train_steps != self._train_steps[own.name]
