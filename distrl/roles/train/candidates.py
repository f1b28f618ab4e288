"""Keeps the states behind the weights that eval judges, so that the best one can become a checkpoint."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

from distrl.replay.messages import EvalReport
from distrl.saving import checkpoints
from distrl.saving.checkpoints import Checkpoint

_KEPT = 3  # Besides the one that eval is playing.

log = logging.getLogger(__name__)


class Candidates:
    def __init__(self, best: Path, has_resumed: bool) -> None:
        self.latest_result: EvalReport | None = None
        self._best_path = best
        self._best_return: float | None = None
        self._best_parameters: dict[str, Any] | None = None
        self._by_version: dict[int, Checkpoint] = {}
        self._playing: int | None = None
        if has_resumed:
            with contextlib.suppress(FileNotFoundError, checkpoints.Damaged):
                stored = checkpoints.read(best)
                self._best_return, self._best_parameters = stored.eval_return, stored.env_parameters

    @property
    def latest_return(self) -> float | None:
        report = self.latest_result
        return report.result["return_mean"] if report and report.result else None

    def forget_best(self) -> None:
        """The returns to come are of another kind."""
        self._best_return = None

    def add(self, checkpoint: Checkpoint) -> None:
        self._by_version[checkpoint.clock.version] = checkpoint
        for version in list(self._by_version)[:-_KEPT]:
            if version != self._playing:
                del self._by_version[version]

    def hear(self, report: EvalReport) -> Checkpoint | None:
        """Returns the checkpoint that the report has a result for, with its `eval_return`."""
        self._playing = report.version
        if report.result is None:
            return None
        self.latest_result, mean = report, report.result["return_mean"]
        if report.version not in self._by_version:
            return None
        checkpoint = dataclasses.replace(self._by_version.pop(report.version), eval_return=mean)
        # A return from an easier stage of a curriculum must not stand against those from the present one.
        has_moved_on = report.env_parameters not in (None, self._best_parameters)
        if self._best_return is None or mean >= self._best_return or has_moved_on:
            self._best_return, self._best_parameters = mean, checkpoint.env_parameters
            save_best(self._best_path, checkpoint)
        return checkpoint


def save_best(path: Path, checkpoint: Checkpoint) -> None:
    try:
        checkpoints.write(path, checkpoint)
    except OSError as error:
        log.warning(f"could not save {path}: {error.strerror}. Training goes on.")
