"""Observers cut a driver's rows into items, for a Reverb table or a file. Roles and users' programs share them."""

import os
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Overflow, ReplaySpec
from distrl.core.errors import ConfigError, RunError
from distrl.core.files import local_path
from distrl.core.types import PLAYER, Lanes, Trajectory, steps_of
from distrl.replay.hindsight import HindsightCutter, Judge
from distrl.replay.recordings import LENGTH, RecordingFile, without_state
from distrl.replay.table_writer import BlockingWriter, ItemList, TableWriter
from distrl.replay.windows import Cutter, EpisodeCutter, PackedCutter, PaddedCutter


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
