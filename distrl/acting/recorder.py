"""Records what one policy does in a collector or in eval."""

import errno
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrl.config.run_spec import PolicySpec
from distrl.core.errors import ConfigError, NotSaved
from distrl.core.types import Lanes, TimeStep, Trajectory
from distrl.replay.recordings import RecordingFile, RecordingObserver

_MOST_WAITING_BYTES = 256 << 20
_WARNING_SECONDS = 60.0
_NEVER_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)

log = logging.getLogger(__name__)


class Recorder:
    """An observer. While the disk is full, windows wait in memory. It raises `NotSaved` sooner than lose one."""

    def __init__(self, root: Path, policy_spec: PolicySpec, role: str) -> None:
        self._file = RecordingFile(root / "recordings" / policy_spec.name, role, policy_spec.policy.spaces)
        self._observer, self._warned_at = RecordingObserver(self._file), -math.inf

    def __call__(self, row: Trajectory) -> None:
        self._record(RecordingObserver.__call__, row)

    def end_episodes(self, time_step: TimeStep) -> None:
        self._record(RecordingObserver.end_episodes, time_step)

    def add_lanes(self, row: Trajectory, lanes: Lanes) -> None:
        self._record(RecordingObserver.add_lanes, row, lanes)

    def end_lanes(self, observation: Any, lanes: Lanes) -> None:
        self._record(RecordingObserver.end_lanes, observation, lanes)

    def close(self) -> None:
        try:
            self._file.close()
        except OSError as error:
            if self._file.waiting:  # Otherwise the file is whole, and only lacks its count.
                raise self._not_saved(error) from None

    def _record(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            method(self._observer, *arguments)
        except OSError as error:
            folder, waiting = self._file.path.parent, self._file.waiting
            if error.errno in _NEVER_WRITABLE:
                waiting.clear()
                raise ConfigError(f"Cannot record to {folder}: {error.strerror}. Choose another --root_dir.") from None
            if len(waiting) * len(waiting[0]) > _MOST_WAITING_BYTES:
                raise self._not_saved(error) from None
            if time.monotonic() > self._warned_at + _WARNING_SECONDS:
                self._warned_at = time.monotonic()
                log.warning(f"waiting to record to {folder}: {error.strerror}. The steps are held in memory.")

    def _not_saved(self, error: OSError) -> NotSaved:
        return NotSaved(
            f"Could not record the last {len(self._file.waiting):,} windows to {self._file.path}: {error.strerror}. "
            "The earlier ones are intact. Free some space, and run again to resume."
        )
