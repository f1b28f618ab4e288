"""Turns a dataset into a policy's items, for the replay role to start with."""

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

from distrl.config.history import (
    FlatSettings,
    defaults_of,
    flat_settings,
    naming_changes,
    stored_bindings,
)
from distrl.config.limits import most_items
from distrl.config.run_spec import ENV_SOURCE_KEYS, ITEM_OVERHEAD, PolicySpec, RunSpec
from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, RunError
from distrl.core.settings import name_of
from distrl.core.specs import flat_spaces
from distrl.core.types import Trajectory
from distrl.datasets.opening import open_dataset
from distrl.datasets.units import Starts
from distrl.replay import tables
from distrl.replay.items import RunSignature
from distrl.replay.observers import TableWriter
from distrl.replay.reverb import server
from distrl.replay.reverb.checkpoints import Start, write_piece
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import Unreachable, key_in_table
from distrl.saving.snapshots import Snapshots
from distrl.system.machine import in_units, memory
from distrl.system.stop import Stop, start_thread

_ITEMS_AT_ONCE = 128
_POLL_SECONDS = 0.1
_GOLDEN_RATIO = 1.6180339887  # In the order of its multiples' fractions, the pieces that fit are an even sample.

log = logging.getLogger(__name__)


class Prefill:
    """Reads the dataset twice, to count and to write, since it may be as large as the table."""

    def __init__(self, name: str, policy_spec: PolicySpec, stop: Stop, starts: Starts | None = None) -> None:
        self._name, self._policy_spec, self._stop = name, policy_spec, stop
        self._dataset = open_dataset(
            name, policy_spec.name, policy_spec.policy.spaces, "Experiment.prefill", starts=starts
        )
        self._count = sum(len(items.step_type) for items in self._items())

    def with_room(self, replay: ReplaySpec) -> ReplaySpec:
        """The rate limiter lets a warm-up in at once and pays no samples for it, so the dataset counts as one."""
        return replay.with_limiter(min_size=max(replay.limiter.min_size, self._count))

    def write(self, connection: Connection) -> None:
        writer = TableWriter([connection], tables.episodes(self._policy_spec.name))
        for items in self._items():
            writer.add(items)
            if writer.held >= _ITEMS_AT_ONCE:
                self._send(writer)
        self._send(writer)
        writer.close()
        log.info(f"prefilled {writer.table} with {self._count:,} items from {self._name}.")

    def _send(self, writer: TableWriter) -> None:
        writer.send()
        while not writer.flush(_POLL_SECONDS):
            self._stop.check()

    def _items(self) -> Iterator[Trajectory]:
        spec = self._policy_spec
        order = sorted(range(self._dataset.size), key=lambda i: i * _GOLDEN_RATIO % 1)
        room, blank = spec.replay.pools[0].capacity, nests.take(spec.layout.blank.policy_info, None)
        for items in self._dataset.items(order, spec.policy.spaces, spec.replay):
            self._stop.check()
            kept = nests.take(items, slice(room))
            yield kept._replace(policy_info=nests.take(blank, [0] * len(kept.step_type)))
            room -= len(items.step_type)
            if room <= 0:
                return


_SNAPSHOT_REST = 20  # Times as long as the last snapshot took, so that snapshots cost 5% of a core at most.
_MOST_WHOLE_BYTES = 100_000_000  # Reverb compresses noise at 27 MB/s, and cannot be interrupted.


def snapshots_of(run_spec: RunSpec, root: Path) -> Snapshots | None:
    """A queue is not worth keeping: after a restart, its items are too old to train on."""
    contents: dict[str, Any] = {}
    for name, spec in run_spec.trained.items():
        if spec.replay.limiter.kind == "ratio":
            contents[f"{name}: env"] = run_spec.env.name
            contents[f"{name}: algorithm"] = type(spec.algorithm).__name__
            contents[f"{name}: sequence_length"] = spec.replay.length
            contents[f"{name}: item layout"] = spec.layout.digest
            contents |= flat_spaces(spec.policy.spaces, f"{name}: ")
    if not contents or not run_spec.runtime.snapshot_replay:
        return None
    return Snapshots(root / "replay" / "snapshots", contents, run_spec.experience_source())


def starting_point(run_spec: RunSpec, snapshots: Snapshots, root: Path) -> Start | None:
    def what_differs(source: FlatSettings | None) -> str:
        defaults = {f"{owner.rpartition('.')[2]}.{name}": text for _, owner, name, text in run_spec.env.defaults}
        # For format 1, the run's config has to do. It spells out defaults that this process may not know.
        theirs = flat_settings(stored_bindings(root), ENV_SOURCE_KEYS, with_helpers=True) if source is None else source
        if source is None and not theirs:
            return ""
        ours = run_spec.experience_source()
        return in_words(differences(ours, theirs, defaults_of(ours, theirs) | defaults, source is not None), "there")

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
        while not self._closing.wait(max(rest, 0.5)):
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
            folder = self._connection.snapshot()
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


_CALL_SECONDS = 20.0
_SHRINK = 0.9


class MemoryGuard:
    """Reverb cannot change a table's capacity, so this deletes the oldest items. Make it before the tables fill."""

    def __init__(self, run_spec: RunSpec) -> None:
        lasting = {name: spec for name, spec in run_spec.trained.items() if not spec.replay.is_queue}
        needed = sum(most_items(run_spec, spec) * (spec.layout.item_bytes + ITEM_OVERHEAD) for spec in lasting.values())
        at_hand = memory()
        # What is left for the other roles, and for requests in progress.
        self._reserve = self._mark = min(0.2 * at_hand.total, 0.4 * at_hand.free)
        # Roles on the same machine have yet to take their part.
        self.policies = lasting if needed > at_hand.free / 3 else {}
        self._held: dict[str, int] = {}
        if needed > at_hand.free - self._reserve:
            log.warning(
                f"replay needs {in_units(needed)} for its {_setting(next(iter(lasting.values())), 'capacity')} unless "
                f"the items compress, and {at_hand}. It will stop growing short of that limit."
            )

    @contextlib.contextmanager
    def running(self, connection: Connection, signatures: dict[str, RunSignature]) -> Iterator[None]:
        closed = threading.Event()
        if self.policies:
            start_thread("memory guard", self._run, connection, signatures, closed)
        try:
            yield
        finally:
            closed.set()

    def _run(self, connection: Connection, signatures: dict[str, RunSignature], closed: threading.Event) -> None:
        while not closed.wait(0.05):
            with contextlib.suppress(Unreachable):
                if memory().free < self._mark:
                    self._hold(connection)
                for name in self._held:
                    self._trim(connection, name, signatures[name])

    def _hold(self, connection: Connection) -> None:
        """Memory that deleted items free is used again, not given back. So only a further fall is news."""
        info, at_hand, is_first = connection.info(_CALL_SECONDS).tables, memory(), not self._held
        self._mark = at_hand.free - self._reserve / 5
        for name, spec in self.policies.items():
            table, length = info[tables.episodes(name)], spec.replay.steps_per_item
            if table.size < table.min_size:
                raise ConfigError(
                    f"Memory is short with {table.size * length:,} steps in replay, and {at_hand}. Training cannot "
                    f"start before {_setting(spec, 'warmup_steps')}. Lower that, or give the server more memory."
                )
            self._held[name] = max(table.min_size + 1, table.size if is_first else int(_SHRINK * self._held[name]))
            log.warning(
                f"memory is short: {at_hand}. Replay of {name} is held at {self._held[name] * length:,} steps, in "
                f"place of its {_setting(spec, 'capacity')}."
            )

    def _trim(self, connection: Connection, policy: str, signature: RunSignature) -> None:
        info = connection.info(_CALL_SECONDS).tables
        count = min(info[tables.episodes(policy)].size - self._held[policy], info[tables.oldest(policy)].size)
        if count > 0:
            keys = [entry.info.item.key for entry in connection.entries(tables.oldest(policy), count, _CALL_SECONDS)]
            for index, table in enumerate((tables.episodes(policy), *signature.other_tables)):
                connection.delete(table, [key_in_table(key, index) for key in keys])


def _setting(spec: PolicySpec, field: str) -> str:
    value = getattr(spec.algorithm, field, None)
    return f"{name_of(spec.algorithm)}.{field} of {value:,}" if isinstance(value, int) else field
