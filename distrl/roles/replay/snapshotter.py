"""Saves the server's experience now and then, and on shutdown. It also decides whether to start from what was saved."""

import contextlib
import json
import logging
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from distrl.config.flat import Flat, changes, flat_settings, in_words
from distrl.config.history import naming_changes, stored_bindings
from distrl.config.limits import most_items
from distrl.config.run_spec import ENV_SOURCE_KEYS, RunSpec
from distrl.core.errors import RunError
from distrl.core.specs import flat_spaces
from distrl.core.threads import start_thread
from distrl.replay import server, tables
from distrl.replay.client.connection import Connection
from distrl.replay.pieces import write_piece
from distrl.replay.restore import Start
from distrl.saving.snapshots import Snapshots

_POLL_SECONDS = 0.5
_SNAPSHOT_REST = 20  # Times as long as the last snapshot took, so that snapshots cost 5% of a core at most.
_MOST_WHOLE_BYTES = 100_000_000  # Reverb compresses noise at 27 MB/s, and cannot be interrupted.

log = logging.getLogger(__name__)


def snapshots_of(run_spec: RunSpec, root: Path) -> Snapshots | None:
    """A queue is not worth keeping: after a restart, its items are too old to train on."""
    contents: dict[str, Any] = {}
    for name, spec in run_spec.trained.items():
        if spec.replay.limiter == "ratio":
            contents[f"{name}: env"] = run_spec.env.name
            contents[f"{name}: algorithm"] = type(spec.algorithm).__name__
            contents[f"{name}: sequence_length"] = spec.replay.length
            contents[f"{name}: item layout"] = spec.layout.digest
            contents |= flat_spaces(spec.policy.spaces, f"{name}: ")
    if not contents or not run_spec.runtime.snapshot_replay:
        return None
    return Snapshots(root / "replay" / "snapshots", contents, run_spec.experience_source())


def starting_point(run_spec: RunSpec, snapshots: Snapshots, root: Path) -> Start | None:
    def what_differs(source: Flat | None) -> str:
        defaults = {f"{owner.rpartition('.')[2]}.{name}": text for _, owner, name, text in run_spec.env.defaults}
        # For format 1, the run's config has to do. It spells out defaults that this process may not know.
        theirs = flat_settings(stored_bindings(root), ENV_SOURCE_KEYS, with_helpers=True) if source is None else source
        if source is None and not theirs:
            return ""
        return in_words(changes(run_spec.experience_source(), theirs, defaults, source is not None), "there")

    # The server may have been stopped before it heard of it.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((root / "summary.json").read_bytes())["status"] == "diverged":
            snapshots.mark_diverged(is_over=True)
    with naming_changes(root, run_spec.config):
        return snapshots.start(what_differs)


def saved_in_pieces(run_spec: RunSpec) -> list[str]:
    """The policies whose snapshots hold only what is new. Other programs' items would not be in those."""
    lasting = {name: spec for name, spec in run_spec.trained.items() if not spec.replay.is_queue}
    size = sum(most_items(run_spec, spec) * spec.layout.item_bytes for spec in lasting.values())
    is_ours = run_spec.runtime.table_format == "packed"
    return list(lasting) if run_spec.runtime.snapshot_replay and is_ours and size > _MOST_WHOLE_BYTES else []


class Snapshotter:
    def __init__(
        self, run_spec: RunSpec, snapshots: Snapshots, connection: Connection, scratch: Path, root: Path
    ) -> None:
        self._root = root
        self._run_spec, self._snapshots, self._connection, self._scratch = run_spec, snapshots, connection, scratch
        self._in_pieces = {name: run_spec.policies[name].layout.item_bytes for name in saved_in_pieces(run_spec)}
        self._closing, self._deadline = threading.Event(), math.inf
        self._saved = self._steps_written()

    @contextlib.contextmanager
    def running(self, has_time: Callable[[], Any]) -> Iterator[None]:
        """`has_time` says whether the last snapshot may take as long as it needs."""
        thread = start_thread("snapshots", self._run)
        try:
            yield
        finally:
            if not has_time():
                self._deadline = time.monotonic() + self._run_spec.runtime.last_snapshot_seconds
            self._closing.set()
            thread.join()

    def _run(self) -> None:
        rest = 0.0
        while not self._closing.wait(max(rest, _POLL_SECONDS)):
            started, cpu = time.monotonic(), time.process_time()  # CPU time leaves out being frozen.
            self._save_after(self._run_spec.experiment.save_period)
            # Pieces cost the same in all, however often they are written.
            rest = 0 if self._in_pieces else _SNAPSHOT_REST * min(time.monotonic() - started, time.process_time() - cpu)
        self._save_after(1)

    def _save_after(self, new_steps: int) -> None:
        try:
            steps = self._steps_written()
            if steps - self._saved >= new_steps:
                self._saved = steps
                save = self._save_piece if self._in_pieces else self._save_whole
                save()
                self._run_spec.env.save(self._root / "replay")
                log.info("saved a snapshot of the experience.")
        except (RunError, OSError) as error:
            self._saved -= 1  # So that the last snapshot is tried even if no step comes.
            shutil.rmtree(self._scratch, ignore_errors=True)  # Half a snapshot would keep a full disk full.
            log.warning(f"could not save a snapshot ({error}). The earlier ones are intact.")

    def _save_whole(self) -> None:
        with server.without_notices(self._scratch):
            folder = Path(self._connection.checkpoint())
        self._snapshots.keep(folder)

    def _save_piece(self) -> None:
        folder, waiting = self._scratch / "piece", self._unsaved()
        items = write_piece(self._connection, self._in_pieces, folder, lambda: self._deadline)
        info = self._connection.info(timeout=30.0).tables
        sizes = {table: info[table].size for table in map(tables.episodes, self._in_pieces)}
        if items:
            self._snapshots.keep(folder, {"items": items, "sizes": sizes})
        shutil.rmtree(folder, ignore_errors=True)
        if time.monotonic() > self._deadline and self._unsaved():
            log.warning(
                f"saved the newest {sum(items.values()):,} items, and had no time for {self._unsaved():,} before them. "
                "The earlier ones are intact. Raise Runtime.last_snapshot_seconds, or lower Experiment.save_period."
            )
        elif sum(items.values()) < waiting:
            raise RunError(f"the disk has no room for {self._unsaved():,} items")

    def _unsaved(self) -> int:
        info = self._connection.info(timeout=30.0).tables
        return sum(info[tables.unsaved(name)].size for name in self._in_pieces)

    def _steps_written(self) -> int:
        info = self._connection.info(timeout=30.0).tables
        return max(
            info[tables.episodes(name)].inserts * spec.replay.length for name, spec in self._run_spec.trained.items()
        )
