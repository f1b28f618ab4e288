"""Looks after the experience in a server's tables: prefills it, snapshots it, and keeps it within memory."""

import contextlib
import dataclasses
import json
import logging
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.core import nests
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, OtherSetup, RunError
from distrl.core.specs import flat_spaces
from distrl.core.types import Trajectory
from distrl.replay import tables
from distrl.replay.items import read_signature
from distrl.replay.observers import TableWriter
from distrl.replay.registration import ITEM_OVERHEAD, ExperienceSource, PolicyTables, Registration, TableSpec
from distrl.replay.reverb.checkpoints import RestorePoint, write_piece
from distrl.replay.tables import Tables, Unreachable, key_in_table
from distrl.saving.snapshots import Snapshots
from distrl.system.machine import in_units, memory, require_memory
from distrl.system.stop import Stop, start_thread

_ITEMS_AT_ONCE = 128
_GOLDEN_RATIO = 1.6180339887  # Ordered by the fractions of its multiples, any first part of a list is an even sample.
_SNAPSHOT_REST = 20  # Times as long as the last snapshot took, so that snapshots cost 5% of a core at most.
_MOST_WHOLE_BYTES = 100_000_000  # Reverb compresses noise at 27 MB/s, and cannot be interrupted.
_CALL_SECONDS = 30.0
_SHRINK = 0.9

log = logging.getLogger(__name__)


# Takes the tables' specs, a folder for unfinished snapshots, and the saved experience to start with.
OpenTables = Callable[[Sequence[TableSpec], Path, RestorePoint | None], contextlib.AbstractContextManager[Tables]]


@contextlib.contextmanager
def holding(
    registration: Registration, open_tables: OpenTables, root: Path, stop: Stop, outcome: Callable[[], str | None]
) -> Iterator[Tables]:
    """Yields a run's tables, with its saved experience or its prefill. `outcome` says how training has ended."""
    for need in registration.memory_needs:
        require_memory(*need)
    snapshots = snapshots_of(registration, root)
    restore_point = find_restore_point(snapshots, registration.source, root) if snapshots else None
    prefills = {}
    if registration.prefill and not restore_point:
        prefills = {name: Prefill(registration, name, stop) for name in registration.off_policy}
    with_room = {name: prefill.policy_with_room() for name, prefill in prefills.items()}
    registration = dataclasses.replace(registration, trained=registration.trained | with_room)
    guard = MemoryGuard(registration.off_policy, may_trim=not registration.runtime.repeatable)
    companions = [*map(tables.oldest, guard.policies), *map(tables.unsaved, saved_in_pieces(registration))]
    scratch = root / "replay" / ".scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        opened = stack.enter_context(open_tables(registration.table_specs(companions), scratch, restore_point))
        stack.enter_context(guard.running(opened))
        for prefill in prefills.values():
            prefill.write(opened)
        if snapshots:
            stack.enter_context(Snapshotter(registration, snapshots, opened, scratch).running(outcome))
        yield opened


class Prefill:
    """Turns `Experiment.prefill` into one policy's first items.

    It reads the dataset twice, to count and to write, since that may be as large as the table.
    """

    def __init__(self, registration: Registration, policy: str, stop: Stop) -> None:
        from distrl.datasets.opening import open_dataset  # It imports gymnasium, which a server needs for nothing else.

        self._path = str(registration.prefill)
        self._name = policy
        self._policy = registration.trained[policy]
        self._spaces = registration.spaces[self._policy.base]
        self._stop = stop
        options = registration.dataset_options | {"starts": registration.starts}
        self._dataset = open_dataset(self._path, policy, self._spaces, "Experiment.prefill", **options)
        self.count = sum(len(items.step_type) for items in self.items())

    def policy_with_room(self) -> PolicyTables:
        """Returns the policy with a warm-up that holds the dataset, which then goes in at once and earns no samples."""
        replay = self._policy.replay
        with_room = replay.with_limiter(min_size=max(replay.limiter.min_size, self.count))
        return dataclasses.replace(self._policy, replay=with_room)

    def items(self) -> Iterator[Trajectory]:
        """Yields the dataset's items, or an even sample of them if the table cannot hold all."""
        order = sorted(range(self._dataset.size), key=lambda index: index * _GOLDEN_RATIO % 1)
        room = self._policy.replay.pools[0].capacity
        blank_info = nests.take(self._policy.layout.blank.policy_info, None)
        for items in self._dataset.items(order, self._spaces, self._policy.replay):
            self._stop.check()
            kept = nests.take(items, slice(room))
            yield kept._replace(policy_info=nests.take(blank_info, [0] * len(kept.step_type)))
            room -= len(items.step_type)
            if room <= 0:
                return

    def write(self, server: Tables) -> None:
        """Writes the items, and returns once they are all in the table."""
        writer = TableWriter([server], tables.episodes(self._name))
        for items in self.items():
            writer.add(items)
            if writer.held >= _ITEMS_AT_ONCE:
                self._send(writer)
        self._send(writer)
        writer.close()
        log.info(f"prefilled {writer.table} with {self.count:,} items from {self._path}.")

    def _send(self, writer: TableWriter) -> None:
        writer.send()
        while not writer.flush(0.1):
            self._stop.check()


def snapshots_of(registration: Registration, root: Path) -> Snapshots | None:
    """Returns the run's snapshots, or None if it keeps none. After a restart, a queue's items would be too old."""
    contents: dict[str, Any] = {}
    for name, policy in registration.off_policy.items():
        contents[f"{name}: env"] = registration.source.env_name
        contents[f"{name}: algorithm"] = policy.algorithm
        contents[f"{name}: sequence_length"] = policy.replay.length
        contents[f"{name}: item layout"] = policy.layout.digest
        contents |= flat_spaces(registration.spaces[policy.base], f"{name}: ")
    if not contents or not registration.runtime.snapshot_replay:
        return None
    return Snapshots(root / "replay" / "snapshots", contents, registration.source.settings)


def find_restore_point(snapshots: Snapshots, source: ExperienceSource, root: Path) -> RestorePoint | None:
    """Returns the saved experience to start with, if any applies. Raises `ConfigError` if it is another setup's."""

    def what_differs(stored: dict[str, str] | None) -> str:
        # In place of what format 1 lacks, `config.gin` has to do. It spells out defaults that may be unknown here.
        if stored is None and not source.earlier_settings:
            return ""
        theirs = source.earlier_settings if stored is None else stored
        return in_words(differences(source.settings, theirs, source.defaults, is_strict=stored is not None), "there")

    # The server may have been stopped before it heard that the run had diverged.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((root / "summary.json").read_bytes())["status"] == "diverged":
            snapshots.mark_diverged(is_over=True)
    try:
        return snapshots.restore_point(what_differs)
    except OtherSetup as error:
        if source.changes:
            raise OtherSetup(f"Settings have changed: {source.changes}. {error}") from None
        raise


def saved_in_pieces(registration: Registration) -> dict[str, int]:
    """Returns the item sizes of the policies whose snapshots hold only what is new.

    Tables by field are saved whole, since the items that other programs write to those would be in no piece.
    """
    policies = registration.off_policy
    size = sum(policy.most_items * policy.layout.item_bytes for policy in policies.values())
    is_by_field = any(policy.layout.by_field for policy in policies.values())
    if not registration.runtime.snapshot_replay or is_by_field or size <= _MOST_WHOLE_BYTES:
        return {}
    return {name: policy.layout.item_bytes for name, policy in policies.items()}


class Snapshotter:
    """Saves the experience each `save_period`, and when the server stops."""

    def __init__(self, registration: Registration, snapshots: Snapshots, connection: Tables, scratch: Path) -> None:
        self._registration = registration
        self._snapshots = snapshots
        self._connection = connection
        self._scratch = scratch
        self._in_pieces = saved_in_pieces(registration)
        self._closing = threading.Event()
        self._deadline = math.inf
        self._saved_steps = self._steps_written()

    @contextlib.contextmanager
    def running(self, outcome: Callable[[], str | None]) -> Iterator[None]:
        """Saves on a thread. Unless training has finished, as `outcome` tells, the last snapshot has a time limit."""
        thread = start_thread("snapshots", self._run)
        try:
            yield
        finally:
            if outcome() == "diverged":
                with contextlib.suppress(OSError):
                    self._snapshots.mark_diverged()
            if outcome() != "finished":
                self._deadline = time.monotonic() + self._registration.runtime.last_snapshot_seconds
            self._closing.set()
            thread.join()

    def _run(self) -> None:
        rest = 0.0
        while not self._closing.wait(max(rest, 0.5)):
            started = time.monotonic()
            started_cpu = time.process_time()  # CPU time leaves out being frozen.
            self._save_after(self._registration.save_period)
            if not self._in_pieces:  # Pieces cost the same in all, however often they are written.
                rest = _SNAPSHOT_REST * min(time.monotonic() - started, time.process_time() - started_cpu)
        self._save_after(1)

    def _save_after(self, new_steps: int) -> None:
        """Saves if so many steps have come since the last snapshot. A failure is only a warning."""
        try:
            steps = self._steps_written()
            if steps - self._saved_steps >= new_steps:
                self._saved_steps = steps
                save = self._save_piece if self._in_pieces else self._save_whole
                save()
                log.info("saved a snapshot of the experience.")
        except (RunError, OSError) as error:
            self._saved_steps -= 1  # So that the last snapshot is tried even if no step comes.
            shutil.rmtree(self._scratch, ignore_errors=True)  # Half a snapshot would keep a full disk full.
            log.warning(f"could not save a snapshot ({error}). The earlier ones are intact.")

    def _save_whole(self) -> None:
        self._snapshots.keep(self._connection.snapshot())

    def _save_piece(self) -> None:
        folder = self._scratch / "piece"
        waiting = self._unsaved()
        items = write_piece(self._connection, self._in_pieces, folder, lambda: self._deadline)
        if items:
            self._snapshots.keep(folder, {"items": items, "sizes": self._sizes(tables.episodes)})
        shutil.rmtree(folder, ignore_errors=True)
        saved = sum(items.values())
        if time.monotonic() > self._deadline and self._unsaved():
            log.warning(
                f"saved the newest {saved:,} items, and had no time for {self._unsaved():,} before them. "
                "The earlier ones are intact. Raise Runtime.last_snapshot_seconds, or lower Experiment.save_period."
            )
        elif saved < waiting:
            raise RunError(f"the disk has no room for {self._unsaved():,} items")

    def _sizes(self, table_of: Callable[[str], str]) -> dict[str, int]:
        """Returns the size of one table of each policy that is saved in pieces."""
        info = self._connection.info(_CALL_SECONDS).tables
        return {table: info[table].size for table in map(table_of, self._in_pieces)}

    def _unsaved(self) -> int:
        return sum(self._sizes(tables.unsaved).values())

    def _steps_written(self) -> int:
        info = self._connection.info(_CALL_SECONDS).tables
        trained = self._registration.trained
        return max(info[tables.episodes(name)].inserts * policy.replay.length for name, policy in trained.items())


class MemoryGuard:
    """Deletes the oldest items when memory runs short, since Reverb cannot change a table's capacity.

    How well items compress shows only as a table fills. Make the guard before that, so that it sees what is free.
    """

    def __init__(self, policies: dict[str, PolicyTables], may_trim: bool = True) -> None:
        self._may_trim = may_trim
        needed = sum(policy.most_items * (policy.layout.item_bytes + ITEM_OVERHEAD) for policy in policies.values())
        at_hand = memory()
        # The policies to watch. Roles on the same machine have yet to take their part of what is free.
        self.policies = policies if needed > at_hand.free / 3 else {}
        self._reserve = min(0.2 * at_hand.total, 0.4 * at_hand.free)  # For other roles, and requests in progress.
        self._least_free = self._reserve
        self._limits: dict[str, int] = {}  # By policy, in items.
        if needed > at_hand.free - self._reserve:
            setting = next(iter(policies.values())).capacity_setting
            log.warning(
                f"replay needs {in_units(needed)} for its {setting} unless the items compress, and {at_hand}. "
                "It will stop growing short of that limit."
            )

    @contextlib.contextmanager
    def running(self, connection: Tables) -> Iterator[None]:
        """Calls `check` on a thread, if there is anything to watch."""
        closed = threading.Event()

        def run() -> None:
            while not closed.wait(0.05):
                with contextlib.suppress(Unreachable):
                    self.check(connection)

        if self.policies:
            start_thread("memory guard", run)
        try:
            yield
        finally:
            closed.set()

    def check(self, connection: Tables) -> None:
        """Lowers the tables' limits if memory is short, and trims them. Raises `ConfigError` if no warm-up fits."""
        if memory().free < self._least_free:
            self._lower_limits(connection)
        for name, limit in self._limits.items():
            info = connection.info(_CALL_SECONDS).tables
            episodes = info[tables.episodes(name)]
            count = min(episodes.size - limit, info[tables.oldest(name)].size)
            if count > 0:
                keys = [entry.info.item.key for entry in connection.entries(tables.oldest(name), count, _CALL_SECONDS)]
                sharing = (tables.episodes(name), *read_signature(episodes.signature).other_tables)
                for index, table in enumerate(sharing):
                    connection.delete(table, [key_in_table(key, index) for key in keys])

    def _lower_limits(self, connection: Tables) -> None:
        info = connection.info(_CALL_SECONDS).tables
        at_hand = memory()
        # Memory that deleted items free is used again, not given back. So only a further fall calls for more.
        self._least_free = at_hand.free - self._reserve / 5
        for name, policy in self.policies.items():
            table = info[tables.episodes(name)]
            steps = policy.replay.steps_per_item
            if table.size < table.min_size:
                raise ConfigError(
                    f"Memory is short with {table.size * steps:,} steps in replay, and {at_hand}. Training cannot "
                    f"start before {policy.warmup_setting}. Lower that, or give the server more memory."
                )
            if not self._may_trim:
                raise ConfigError(
                    f"Memory is short with {table.size * steps:,} steps in replay, and {at_hand}. Dropping some would "
                    f"not repeat, as Runtime.repeatable asks. Lower {policy.capacity_setting}."
                )
            limit = int(_SHRINK * self._limits[name]) if name in self._limits else table.size
            self._limits[name] = max(table.min_size + 1, limit)
            log.warning(
                f"memory is short: {at_hand}. Replay of {name} is held at {self._limits[name] * steps:,} steps, in "
                f"place of its {policy.capacity_setting}."
            )
