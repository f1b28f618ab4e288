"""Observers cut a driver's rows into items, for a Reverb table or a file. Roles and users' programs share them."""

import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Overflow, ReplaySpec
from distrl.core.errors import ConfigError, RunError
from distrl.core.types import PLAYER, Lanes, Trajectory, steps_of
from distrl.replay import messages, tables
from distrl.replay.items import PlainSignature, RunSignature, read_signature
from distrl.replay.messages import CollectReport
from distrl.replay.recordings import LENGTH, RecordingFile, without_state
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NoSuchTable, Tables, Unreachable, Writer
from distrl.replay.windows import Cutter, EpisodeCutter, HindsightCutter, Judge, PackedCutter, PaddedCutter
from distrl.system.files import local_path

_MAX_PENDING_ITEMS = 256
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 0.5
_EXPLAIN_SECONDS = 8.0

log = logging.getLogger(__name__)


class ItemList(list[Trajectory]):
    """In place of a table, for whoever wants the items in this process."""

    table = ""
    add = list.append


class TableWriter:
    """Holds items until `send`, which gives them to the next shard that answers. Only `flush` waits.

    What a lost shard never confirmed waits for its return.
    """

    def __init__(self, shards: Sequence[Tables], table: str, first: int = 0) -> None:
        self.table = table
        self.held = 0  # Items.
        self._shards, self._current = shards, first % len(shards)
        self._held: list[Trajectory] = []
        self._unsent: list[tuple[Trajectory, float]] = []  # These wait for the signature.
        self._signature: PlainSignature | RunSignature | None = None
        self._writers: list[Writer] = []

    @property
    def pending(self) -> int:
        """How many items have been sent, and are not yet in the table."""
        return sum(len(items.step_type) for items, _ in self._unsent) + sum(x.pending for x in self._writers)

    def add(self, items: Trajectory) -> None:
        self._held.append(items)
        self.held += len(items.step_type)

    def discard(self) -> None:
        self._held, self.held = [], 0

    def send(self, priority: float = 1.0) -> None:
        if self._held:
            self._unsent.append((nests.concatenate(self._held), priority))
            self.discard()
            self._write_unsent()

    def flush(self, timeout: float, leave: int = 0) -> bool:
        """Whether the latest items are in their table, or went to a shard that the run can do without and has lost."""
        self._write_unsent()
        if not self._writers:
            has_room = self.pending <= leave
            time.sleep(0 if has_room else min(timeout, _POLL_SECONDS))
            return has_room
        lost = self._current > 0 and not self._shards[self._current].answers
        return self._writers[0 if lost else self._current].flush(timeout, leave)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _write_unsent(self) -> None:
        if self._unsent and self._signature is None:
            with contextlib.suppress(Unreachable):
                self._signature = signature = read_signature(self._shards[0].table(self.table).signature)
                self._writers = [shard.writer(self.table, signature.other_tables) for shard in self._shards]
        while self._unsent and self._signature:
            self._write(self._signature, *self._unsent.pop(0))

    def _write(self, signature: PlainSignature | RunSignature, items: Trajectory, priority: float) -> None:
        try:
            columns = signature.columns(items)
        except ConfigError as error:
            problem = str(error).rstrip(".")
            raise ConfigError(
                f"The items do not fit the table {self.table!r} at {self._shards[0].address}: {problem}. "
                "Give the observer the table's length, and the driver the same env and wrappers."
            ) from None
        turns = [(self._current + step) % len(self._shards) for step in range(1, len(self._shards) + 1)]
        free = (index for index in turns if self._shards[index].answers and not self._writers[index].pending)
        self._current = next(free, 0)
        self._writers[self._current].write(columns, priority)


class BlockingWriter(TableWriter):
    """For a program that is not a role: it sends at once, waits while the table is full, and says why."""

    def __init__(self, address: str, table: str) -> None:
        self._connection = Connection(address)
        self._reporter: Writer | None = None
        self._checked_at = 0.0
        super().__init__([self._connection], table)

    def add(self, items: Trajectory) -> None:
        super().add(items)
        self.send()
        # A run's steps would go stale in a backlog.
        self.wait(None, 0 if self._reporter else _MAX_PENDING_ITEMS)
        self._check_still_training()

    def wait(self, timeout: float | None, leave: int = 0) -> None:
        now = time.monotonic()
        deadline, explain_at = now + (math.inf if timeout is None else timeout), now + _EXPLAIN_SECONDS
        while not self.flush(_POLL_SECONDS, leave):
            self._check_still_training()
            if time.monotonic() >= deadline:
                raise TimeoutError(self._explain())
            if time.monotonic() >= explain_at:
                explain_at += _EXPLAIN_SECONDS
                log.warning(self._explain())
        if self._reporter and not leave:
            self._reporter.flush(1.0)

    def close(self) -> None:
        super().close()
        if self._reporter:
            self._reporter.close()
        self._connection.close()

    def _write(self, signature: PlainSignature | RunSignature, items: Trajectory, priority: float) -> None:
        super()._write(signature, items, priority)
        report = signature.report(items)
        if report:
            table, env_steps = report
            self._reporter = self._reporter or self._connection.writer(table)
            self._reporter.write_bytes(messages.encode(CollectReport(env_steps, 0, {}, {})))

    def _check_still_training(self) -> None:
        if not self._reporter or time.monotonic() < self._checked_at + _CHECK_SECONDS:  # Only a run has a reporter.
            return
        self._checked_at, ended = time.monotonic(), None
        with contextlib.suppress(Unreachable, NoSuchTable):
            ended = messages.decode_document(self._connection.newest(tables.ENDED) or b"")
        if ended and ended.get("outcome") in ("finished", "diverged"):
            raise RunError(f"Training has ended, so {self.table!r} takes no more items.")

    def _explain(self) -> str:
        waiting = f"{self.pending} items are waiting for table {self.table!r} at {self._connection.address}"
        try:
            self._connection.info(timeout=1.0)
        except Unreachable as error:
            return f"{waiting}: {error}. Check the address, and that the server is running."
        return f"{waiting}, whose rate limiter takes no more until something samples it."


class Observer:
    def __init__(self, cutter: Cutter, write: Callable[[Trajectory], None]) -> None:
        self._cutter, self._write = cutter, write
        self._batched, self._closed = True, False

    def __call__(self, trajectory: Any) -> None:
        """Takes one row of a TF-Agents `Trajectory`, from one env or a batch."""
        if self._closed:
            raise ValueError("This observer is closed. Make a new one.")
        self._batched = np.ndim(trajectory.step_type) > 0
        # Rows of distrl's own driver are in form already, and this runs on every env step.
        is_in_form = self._batched and type(trajectory) is Trajectory
        self._pass_on(self._cutter.add(trajectory if is_in_form else self._as_batch(Trajectory(*trajectory))))

    def end_episodes(self, time_step: Any = None) -> None:
        """Writes the episodes in progress as truncated ones.

        Pass the `TimeStep` that the driver returned. Without it, an unfinished episode's latest step has no successor
        to learn from, and is left out.
        """
        self._pass_on(self._cutter.finish(None if time_step is None else self._as_batch(time_step.observation)))

    def add_lanes(self, row: Trajectory, lanes: Lanes) -> None:
        """For distrl's own driver, when envs keep their own time."""
        self._pass_on(self._cutter.add(row, lanes))

    def end_lanes(self, observation: Any, lanes: Lanes) -> None:
        """As `end_episodes`, for such a driver."""
        self._pass_on(self._cutter.finish(observation, lanes))

    def _pass_on(self, items: Trajectory | None) -> None:
        if items is not None:
            self._write(items)

    def _as_batch(self, nest: Any) -> Any:
        return nests.map_leaves(lambda leaf: np.asarray(leaf) if self._batched else np.asarray(leaf)[None], nest)


class TableObserver(Observer):
    """A role passes its own `TableWriter` for the server, and sends and waits through that."""

    def __init__(self, server: Any, table: str, cutter: Cutter) -> None:
        is_role = isinstance(server, TableWriter | ItemList)
        self._writer: Any = server if is_role else BlockingWriter(getattr(server, "server_address", server), table)
        super().__init__(cutter, self._add)

    @property
    def overflows(self) -> int:
        """How many episodes have been too long."""
        return self._cutter.overflows

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every completed item is in the table. Raises `TimeoutError` after `timeout` seconds."""
        self._writer.wait(timeout)

    def close(self, time_step: Any = None, timeout: float | None = None) -> None:
        """Ends the episodes as `end_episodes` does, flushes, and disconnects.

        After a `TimeoutError` the observer stays open, and `close` can be called again.
        """
        if self._closed:
            return
        try:
            self.end_episodes(time_step)
            self.flush(timeout)
            self._closed = True
        except RunError:
            self._closed = True
            raise
        finally:
            if self._closed:
                self._writer.close()

    def _add(self, items: Trajectory) -> None:
        if isinstance(items.policy_info, dict) and PLAYER in items.policy_info:
            items = nests.take(items, steps_of(items).any(1))  # An agent can be absent for a whole window.
        if len(items.step_type):
            self._writer.add(items)


class SequenceObserver(TableObserver):
    """Writes items of `sequence_length` steps, which have `sequence_length + 1` rows. Blocks while the table is full.

    Args:
        server: `"host:port"`, or a `reverb.Client`.
        table: The table to write to. If it has a signature, items are checked against that, field by field.
        sequence_length: Steps in an item.
        mode: With `"pack"`, the next episode follows in the same item. With `"pad"`, no item spans two episodes.
        stride: The rows from one item's start to the next. The default is `sequence_length`.
    """

    def __init__(
        self,
        server: Any,
        table: str,
        sequence_length: int,
        *,
        mode: Literal["pack", "pad"] = "pack",
        stride: int | None = None,
    ) -> None:
        if mode not in ("pack", "pad"):
            raise ConfigError(f"mode is {mode!r}, but must be 'pack' or 'pad'.")
        super().__init__(server, table, (PackedCutter if mode == "pack" else PaddedCutter)(sequence_length, stride))


class EpisodeObserver(TableObserver):
    """Writes each episode as one item, padded to `max_episode_steps + 1` rows. Blocks while the table is full.

    Args:
        server: `"host:port"`, or a `reverb.Client`.
        table: The table to write to. If it has a signature, items are checked against that, field by field.
        max_episode_steps: The longest episode that fits.
        on_overflow: A longer episode raises `ConfigError`, is split into several items, or is dropped.
    """

    def __init__(self, server: Any, table: str, max_episode_steps: int, *, on_overflow: Overflow = "error") -> None:
        super().__init__(server, table, EpisodeCutter(max_episode_steps, on_overflow))


class RecordingObserver(Observer):
    """Writes packed windows of `sequence_length` steps to a new TFRecord file, each as soon as it is complete.

    Args:
        folder: Where the file goes. Earlier recordings there are kept.
        sequence_length: Steps in a window, which has `sequence_length + 1` rows.
    """

    def __init__(self, folder: str | os.PathLike[str] | RecordingFile, sequence_length: int = LENGTH) -> None:
        cutter = PackedCutter(sequence_length)
        if not isinstance(folder, RecordingFile):
            folder = RecordingFile(local_path(folder, "folder"), "recording")
            folder.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = folder
        super().__init__(cutter, folder.write)

    def __call__(self, trajectory: Any) -> None:
        super().__call__(without_state(trajectory))

    def add_lanes(self, row: Trajectory, lanes: Lanes) -> None:
        super().add_lanes(without_state(row), lanes)

    def close(self, time_step: Any = None) -> None:
        """Ends the episodes as `end_episodes` does, and takes no more rows. After an `OSError`, call it again."""
        if not self._closed:
            self._closed = True
            self.end_episodes(time_step)
        self._file.close()


def observer_for(
    spec: ReplaySpec, writer: TableWriter | ItemList, goals: Judge | None = None, seed: Any = 0
) -> TableObserver:
    """The observer that an algorithm asks for, writing through `writer`. Without `goals`, there is no hindsight."""
    if spec.hindsight and goals:
        return TableObserver(writer, writer.table, HindsightCutter(spec, goals, seed))
    if spec.observer == "episode":
        return EpisodeObserver(writer, writer.table, spec.length, on_overflow=spec.on_overflow)
    return SequenceObserver(writer, writer.table, spec.length, mode=spec.observer, stride=spec.stride)


class HeldOutWriter(TableWriter):
    """Sends at once, and drops items while a table's worth of them has not reached the server."""

    def __init__(self, connection: Tables, policy: str, capacity: int) -> None:
        super().__init__([connection], tables.held_out(policy))
        self._capacity = capacity

    def add(self, items: Trajectory) -> None:
        self.flush(0)
        room = self._capacity - self.pending
        if room > 0:
            super().add(nests.take(items, slice(room)))
            self.send()


def held_out_observer(connection: Tables, policy: str, spec: ReplaySpec) -> TableObserver:
    # Eval's episodes may be longer than any that a collector sees, and that must not end the run.
    splitting = dataclasses.replace(spec, on_overflow="split")
    return observer_for(splitting, HeldOutWriter(connection, policy, spec.held_out))
