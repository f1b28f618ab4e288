"""Records what one policy does in a collector or in eval."""

import errno
import logging
import queue
from pathlib import Path
from typing import Any

from distrl.config.run_spec import PolicySpec
from distrl.core.errors import ConfigError, NotSaved
from distrl.core.specs import Spaces
from distrl.core.types import Trajectory
from distrl.replay.recordings import RecordingFile, RecordingObserver
from distrl.system.stop import start_thread
from distrl.system.waits import WaitTimer

_MOST_WAITING_BYTES = 256 << 20
_NEVER_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)

log = logging.getLogger(__name__)


class Recorder(RecordingObserver):
    """An observer that writes to the run's `recordings` folder, and outlasts a full disk."""

    def __init__(self, root: Path, policy_spec: PolicySpec, role: str, in_background: bool = False) -> None:
        kind = _BackgroundFile if in_background else _RetryingFile
        self._recording = kind(root / "recordings" / policy_spec.name, role, policy_spec.policy.spaces)
        super().__init__(self._recording)

    def close(self, time_step: Any = None) -> None:
        """Closes the file, or raises `NotSaved`. It is the driver that ends the episodes in progress."""
        self._recording.close()


class _RetryingFile(RecordingFile):
    """Holds windows in memory while the disk is full. It raises `NotSaved` sooner than lose one."""

    def __init__(self, folder: Path, name: str, spaces: Spaces) -> None:
        super().__init__(folder, name, spaces)
        self._warning = WaitTimer(first=0.0, every=60.0)

    def write(self, windows: Trajectory) -> None:
        try:
            super().write(windows)
        except OSError as error:
            folder = self.path.parent
            if error.errno in _NEVER_WRITABLE:
                self.waiting.clear()
                raise ConfigError(f"Cannot record to {folder}: {error.strerror}. Choose another --root_dir.") from None
            if len(self.waiting) * len(self.waiting[0]) > _MOST_WAITING_BYTES:
                raise self._not_saved(error) from None
            if self._warning.is_due():
                log.warning(f"waiting to record to {folder}: {error.strerror}. The steps are held in memory.")

    def close(self) -> None:
        try:
            super().close()
        except OSError as error:
            if self.waiting:  # Otherwise the file is whole, and only lacks its count.
                raise self._not_saved(error) from None

    def _not_saved(self, error: OSError) -> NotSaved:
        return NotSaved(
            f"Could not record the last {len(self.waiting):,} windows to {self.path}: {error.strerror}. "
            "The earlier ones are intact. Free some space, and run again to resume."
        )


class _BackgroundFile(_RetryingFile):
    """Writes on a thread of its own, so that a slow disk holds up no action."""

    def __init__(self, folder: Path, name: str, spaces: Spaces) -> None:
        super().__init__(folder, name, spaces)
        self._windows: queue.SimpleQueue[Trajectory | None] = queue.SimpleQueue()
        self._thread = start_thread("recording", self._write_all)

    def write(self, windows: Trajectory) -> None:
        self._windows.put(windows)

    def close(self) -> None:
        self._windows.put(None)
        self._thread.join()
        super().close()

    def _write_all(self) -> None:
        while (windows := self._windows.get()) is not None:
            super().write(windows)
