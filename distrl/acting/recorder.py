"""Records what one policy does in a collector or in eval."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from distrl.config.run_spec import PolicySpec
from distrl.core.types import Lanes, TimeStep, Trajectory
from distrl.replay.observers import RecordingObserver
from distrl.replay.recordings import RecordingFile

log = logging.getLogger(__name__)


class Recorder:
    """An observer. A full disk ends the recording, never the run."""

    def __init__(self, root: Path, policy_spec: PolicySpec, role: str) -> None:
        self._folder = root / "recordings" / policy_spec.name
        self._observer: RecordingObserver | None = None
        with self._giving_up():
            self._observer = RecordingObserver(RecordingFile(self._folder, role, policy_spec.policy.spaces))

    def __call__(self, row: Trajectory) -> None:
        self._record(RecordingObserver.__call__, row)

    def end_episodes(self, time_step: TimeStep) -> None:
        self._record(RecordingObserver.end_episodes, time_step)

    def add_lanes(self, row: Trajectory, lanes: Lanes) -> None:
        self._record(RecordingObserver.add_lanes, row, lanes)

    def end_lanes(self, observation: Any, lanes: Lanes) -> None:
        self._record(RecordingObserver.end_lanes, observation, lanes)

    def _record(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._observer:
            with self._giving_up():
                method(self._observer, *arguments)

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._observer = None
            log.warning(f"cannot record to {self._folder}: {error}. This role goes on without recording.")
