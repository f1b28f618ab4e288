"""Writes a driver's rows to a table. Roles and users' programs share these observers.

An observer has a cutter make items of the rows, and gives those to a `TableWriter`, which checks and sends them.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Overflow, ReplaySpec
from distrl.core.errors import ConfigError, RunError
from distrl.core.types import PLAYER, Lanes, Trajectory, steps_of
from distrl.replay import messages, tables
from distrl.replay.items import RunSignature, Signature, read_signature
from distrl.replay.messages import CollectReport
from distrl.replay.tables import NoSuchTable, Tables, Unreachable, Writer
from distrl.replay.windows import Cutter, EpisodeCutter, HindsightCutter, Judge, PackedCutter, PaddedCutter
from distrl.system.waits import WaitTimer

_MOST_PENDING_ITEMS = 256
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 0.5
_EXPLAIN_SECONDS = 8.0

log = logging.getLogger(__name__)


class Observer:
    """Passes rows to a cutter, and the items that it completes to `write`."""

    def __init__(self, cutter: Cutter, write: Callable[[Trajectory], None]) -> None:
        self._cutter = cutter
        self._write = write
        self._is_batched = True
        self._is_closed = False

    def __call__(self, trajectory: Any) -> None:
        """Takes one row of a TF-Agents `Trajectory`, from one env or a batch."""
        if self._is_closed:
            raise ValueError("This observer is closed. Make a new one.")
        self._is_batched = np.ndim(trajectory.step_type) > 0
        # Rows of distrl's own driver need no conversion, and this runs on every env step.
        if not (self._is_batched and type(trajectory) is Trajectory):
            trajectory = self._as_batch(Trajectory(*trajectory))
        self._pass_on(self._cutter.add(trajectory))

    def end_episodes(self, time_step: Any = None) -> None:
        """Writes the episodes in progress as truncated ones.

        Pass the `TimeStep` that the driver returned. Without it, an unfinished episode's latest step has no successor
        to learn from, and is left out.
        """
        observation = None if time_step is None else self._as_batch(time_step.observation)
        self._pass_on(self._cutter.finish(observation))

    def add_lanes(self, row: Trajectory, lanes: Lanes) -> None:
        """Takes a row for only some of the envs. It is for distrl's own driver."""
        self._pass_on(self._cutter.add(row, lanes))

    def end_lanes(self, observation: Any, lanes: Lanes) -> None:
        """Ends the episodes of only some of the envs. It is for distrl's own driver."""
        self._pass_on(self._cutter.finish(observation, lanes))

    def _pass_on(self, items: Trajectory | None) -> None:
        if items is not None:
            self._write(items)

    def _as_batch(self, nest: Any) -> Any:
        return nests.map_leaves(lambda leaf: np.asarray(leaf) if self._is_batched else np.asarray(leaf)[None], nest)


class TableObserver(Observer):
    """An observer that writes to a table. As `server`, a role passes its own `TableWriter`, and sends through that."""

    def __init__(self, server: Any, table: str, cutter: Cutter) -> None:
        is_role = isinstance(server, TableWriter | ItemList)
        self._writer: Any = server if is_role else _BlockingWriter(getattr(server, "server_address", server), table)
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
        if self._is_closed:
            return
        try:
            self.end_episodes(time_step)
            self.flush(timeout)
            self._is_closed = True
        except RunError:
            self._is_closed = True
            raise
        finally:
            if self._is_closed:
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


class ItemList(list[Trajectory]):
    """Keeps an observer's items in this process, in place of a `TableWriter`."""

    table = ""
    add = list.append


class TableWriter:
    """Holds items until `send`, which checks them and writes them to the next shard that answers.

    Only `flush` waits. Items that a lost shard never confirmed wait for its return.
    """

    def __init__(self, shards: Sequence[Tables], table: str, first: int = 0) -> None:
        self.table = table
        self.held = 0  # How many items wait for `send`.
        self._shards = shards
        self._current = first % len(shards)  # The shard that got the latest items.
        self._held: list[Trajectory] = []
        self._unsent: list[tuple[Trajectory, float]] = []  # These wait for the signature.
        self._signature: Signature | None = None
        self._writers: list[Writer] = []

    @property
    def pending(self) -> int:
        """How many items have been sent, and are not yet in the table."""
        unsent = sum(len(items.step_type) for items, _ in self._unsent)
        return unsent + sum(writer.pending for writer in self._writers)

    def add(self, items: Trajectory) -> None:
        """Holds `items [B, L+1, ...]` for the next `send`."""
        self._held.append(items)
        self.held += len(items.step_type)

    def take(self) -> list[Trajectory]:
        """Returns the items that are held, and holds them no more."""
        held, self._held = self._held, []
        self.held = 0
        return held

    def send(self, priority: float = 1.0) -> None:
        """Writes the items that are held. Raises `ConfigError` if they do not fit the table."""
        if self._held:
            self._unsent.append((nests.concatenate(self.take()), priority))
            self._write_unsent()

    def flush(self, timeout: float, leave: int = 0) -> bool:
        """Waits until at most `leave` of the latest items are pending. It waits for no lost shard but the first."""
        self._write_unsent()
        if not self._writers:
            has_room = self.pending <= leave
            time.sleep(0 if has_room else min(timeout, _POLL_SECONDS))
            return has_room
        shard = self._current if self._shards[self._current].answers else 0
        return self._writers[shard].flush(timeout, leave)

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

    def _write(self, signature: Signature, items: Trajectory, priority: float) -> None:
        try:
            columns = signature.columns(items)
        except ConfigError as error:
            problem = str(error).rstrip(".")
            raise ConfigError(
                f"The items do not fit the table {self.table!r} at {self._shards[0].address}: {problem}. "
                "Give the observer the table's length, and the driver the same env and wrappers."
            ) from None
        count = len(self._shards)
        in_turn = [(self._current + step) % count for step in range(1, count + 1)]
        free = (shard for shard in in_turn if self._shards[shard].answers and not self._writers[shard].pending)
        self._current = next(free, 0)
        self._writers[self._current].write(columns, priority)


class _HeldOutWriter(TableWriter):
    """Sends eval's items at once, and drops them while a table's worth has not reached the server."""

    def __init__(self, server: Tables, policy: str, capacity: int) -> None:
        super().__init__([server], tables.held_out(policy))
        self._capacity = capacity

    def add(self, items: Trajectory) -> None:
        self.flush(0)
        room = self._capacity - self.pending
        if room > 0:
            super().add(nests.take(items, slice(room)))
            self.send()


class _BlockingWriter(TableWriter):
    """Sends the items of a user's program at once, waits while the table is full, and says why it waits.

    If the table is a run's, it also reports the env steps, and raises `RunError` once training has ended.
    """

    def __init__(self, address: str, table: str) -> None:
        from distrl.replay.reverb.client import Connection  # Late, since a run in one process needs no gRPC.

        self._server = Connection(address)
        self._reporter: Writer | None = None  # Only for a run's table.
        self._checked_at = 0.0
        super().__init__([self._server], table)

    def add(self, items: Trajectory) -> None:
        super().add(items)
        self.send()
        # A run's steps would go stale in a backlog.
        self.wait(None, 0 if self._reporter else _MOST_PENDING_ITEMS)
        self._check_still_training()

    def wait(self, timeout: float | None, leave: int = 0) -> None:
        """Waits until at most `leave` items are pending. Raises `TimeoutError` after `timeout` seconds."""
        timer = WaitTimer(_EXPLAIN_SECONDS, _EXPLAIN_SECONDS)
        while not self.flush(_POLL_SECONDS, leave):
            self._check_still_training()
            if timeout is not None and timer.seconds >= timeout:
                raise TimeoutError(self._explain())
            if timer.is_due():
                log.warning(self._explain())
        if self._reporter and not leave:
            self._reporter.flush(1.0)

    def close(self) -> None:
        super().close()
        if self._reporter:
            self._reporter.close()
        self._server.close()

    def _write(self, signature: Signature, items: Trajectory, priority: float) -> None:
        super()._write(signature, items, priority)
        if isinstance(signature, RunSignature) and signature.reports:
            env_steps = int(steps_of(items)[:, : signature.stride].sum())
            self._reporter = self._reporter or self._server.writer(signature.reports)
            self._reporter.write_bytes(messages.encode(CollectReport(env_steps, 0, {}, {})))

    def _check_still_training(self) -> None:
        if not self._reporter or time.monotonic() < self._checked_at + _CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        with contextlib.suppress(Unreachable, NoSuchTable):
            ended = messages.decode_document(self._server.newest(tables.ENDED) or b"")
            if ended and ended.get("outcome") in ("finished", "diverged"):
                raise RunError(f"Training has ended, so {self.table!r} takes no more items.")

    def _explain(self) -> str:
        waiting = f"{self.pending} items are waiting for table {self.table!r} at {self._server.address}"
        try:
            self._server.info(timeout=1.0)
        except Unreachable as error:
            return f"{waiting}: {error}. Check the address, and that the server is running."
        return f"{waiting}, whose rate limiter takes no more until something samples it."


def observer_for(
    spec: ReplaySpec, writer: TableWriter | ItemList, goals: Judge | None = None, seed: Any = 0
) -> TableObserver:
    """Returns the observer that an algorithm asks for, writing to `writer`. Without `goals`, there is no hindsight."""
    if spec.hindsight and goals:
        return TableObserver(writer, writer.table, HindsightCutter(spec, goals, seed))
    if spec.observer == "episode":
        return EpisodeObserver(writer, writer.table, spec.length, on_overflow=spec.on_overflow)
    return SequenceObserver(writer, writer.table, spec.length, mode=spec.observer, stride=spec.stride)


def held_out_observer(server: Tables, policy: str, spec: ReplaySpec) -> TableObserver:
    """Returns the observer with which eval fills the held-out table. It never waits."""
    # Eval's episodes may be longer than any that a collector sees, and that must not end the run.
    splitting = dataclasses.replace(spec, on_overflow="split")
    return observer_for(splitting, _HeldOutWriter(server, policy, spec.held_out))
