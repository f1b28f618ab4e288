"""Records what one policy does in a collector or in eval."""

import logging
from pathlib import Path

from distrl.core.nests import Nest
from distrl.core.types import Trajectory
from distrl.replay.recordings import LENGTH, RecordingFile, without_state
from distrl.replay.windows import PackedCutter
from distrl.runtime.plan import PolicyPlan

log = logging.getLogger(__name__)


class Recorder:
    """An observer. A full disk ends the recording, never the run."""

    def __init__(self, root: Path, own: PolicyPlan, role: str) -> None:
        self._folder, self._cutter = root / "recordings" / own.name, PackedCutter(LENGTH)
        self._file: RecordingFile | None = None
        try:
            self._file = RecordingFile(self._folder, role, own.policy.spaces)
        except OSError as error:
            self._give_up(error)

    def __call__(self, row: Trajectory) -> None:
        self._write(self._cutter.add(without_state(row)))

    def finish(self, observation: Nest) -> None:
        """Writes the episodes in progress as truncated ones. More may follow."""
        self._write(self._cutter.finish(observation))

    def _write(self, windows: Trajectory | None) -> None:
        try:
            if self._file:
                self._file.write(windows)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._file = None
        log.warning(f"cannot record to {self._folder}: {error}. This role goes on without recording.")
