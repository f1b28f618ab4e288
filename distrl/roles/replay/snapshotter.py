"""Saves the server's experience now and then, and on shutdown."""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.config.run_spec import RunSpec
from distrl.core.specs import flat_spaces
from distrl.replay import tables
from distrl.replay.client.connection import Connection, Unreachable
from distrl.saving.snapshots import Snapshots

_POLL_SECONDS = 0.5
_SNAPSHOT_REST = 20  # Times as long as the last snapshot took, so that snapshots cost 5% of a core at most.

log = logging.getLogger(__name__)


def snapshots_of(run_spec: RunSpec, root: Path) -> Snapshots | None:
    """A queue is not worth keeping: after a restart, its items are too old to train on."""
    contents: dict[str, Any] = {}
    for name, spec in run_spec.trained.items():
        if not spec.replay.is_queue:
            contents[f"{name}: env"] = run_spec.env.name
            contents[f"{name}: algorithm"] = type(spec.algorithm).__name__
            contents[f"{name}: sequence_length"] = spec.replay.length
            contents[f"{name}: item layout"] = spec.layout.digest
            contents |= flat_spaces(spec.policy.spaces, f"{name}: ")
    return Snapshots(root / "replay" / "snapshots", contents) if contents and run_spec.runtime.snapshot_replay else None


class Snapshotter:
    def __init__(
        self, run_spec: RunSpec, snapshots: Snapshots, connection: Connection, scratch: Path, root: Path
    ) -> None:
        self._root = root
        self._run_spec, self._snapshots, self._connection, self._scratch = run_spec, snapshots, connection, scratch
        self._closing = threading.Event()
        self._saved = self._steps_written()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="snapshots", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing.set()
            thread.join()

    def _run(self) -> None:
        rest = 0.0
        while not self._closing.wait(max(rest, _POLL_SECONDS)):
            started, cpu = time.monotonic(), time.process_time()  # CPU time leaves out being frozen.
            self._save_after(self._run_spec.experiment.save_period)
            rest = _SNAPSHOT_REST * min(time.monotonic() - started, time.process_time() - cpu)
        self._save_after(1)

    def _save_after(self, new_steps: int) -> None:
        try:
            if (steps := self._steps_written()) - self._saved >= new_steps:
                self._saved = steps
                self._snapshots.keep(Path(self._connection.checkpoint()))
                self._run_spec.env.save(self._root / "replay")
                log.info("saved a snapshot of the experience.")
        except (Unreachable, OSError) as error:
            shutil.rmtree(self._scratch, ignore_errors=True)  # Half a snapshot would keep a full disk full.
            log.warning(f"could not save a snapshot ({error}). The earlier ones are intact.")

    def _steps_written(self) -> int:
        info = self._connection.info(timeout=30.0).tables
        return max(
            info[tables.episodes(name)].inserts * spec.replay.length for name, spec in self._run_spec.trained.items()
        )
