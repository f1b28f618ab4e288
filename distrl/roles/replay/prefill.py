"""Turns a recording into a policy's items, for the replay role to start with."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distrl.config.run_spec import PolicySpec
from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.errors import ConfigError, differences
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.specs import Spec, flat_spaces
from distrl.core.stop import Stop
from distrl.core.types import Trajectory, steps_of
from distrl.replay import tables
from distrl.replay.client.connection import Connection
from distrl.replay.observers import observer_for
from distrl.replay.recordings import Recording, find_recordings
from distrl.replay.signatures import as_sampled
from distrl.replay.table_writer import ItemList, TableWriter

_WINDOWS_AT_ONCE = 64
_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


class Prefill:
    """Reads the recording twice, to count and to write, since it may be as large as the table."""

    def __init__(self, path: Path, policy_spec: PolicySpec, stop: Stop) -> None:
        self._policy_spec, self._stop = policy_spec, stop
        self._path = path / policy_spec.name if (path / policy_spec.name).is_dir() else path
        self._recordings = find_recordings(self._path)
        self._blank_row = nests.take(policy_spec.layout.blank, 0)
        for recording in self._recordings:
            self._check(recording)
        self._count = sum(len(items.step_type) for items in self._items())

    def with_room(self, replay: ReplaySpec) -> ReplaySpec:
        """The rate limiter lets a warm-up in at once and pays no samples for it, so the recording counts as one."""
        return dataclasses.replace(replay, min_size=max(replay.min_size, self._count))

    def write(self, connection: Connection) -> None:
        writer = TableWriter([connection], tables.episodes(self._policy_spec.name))
        for items in self._items():
            writer.add(items)
            writer.send()
            while not writer.flush(_POLL_SECONDS):
                self._stop.check()
        writer.close()
        log.info(f"prefilled {writer.table} with {self._count:,} items from {self._path}.")

    def _items(self) -> Iterator[Trajectory]:
        room = self._policy_spec.replay.pools[0].capacity
        for recording in self._recordings:
            try:
                for windows in recording.dataset().batch(_WINDOWS_AT_ONCE).as_numpy_iterator():
                    self._stop.check()
                    items = self._cut(self._as_collected(windows, recording))
                    if items and len(kept := np.flatnonzero(steps_of(items).any(1))[:room]):
                        yield nests.take(items, kept)
                        if not (room := room - len(kept)):
                            return
            except tf.errors.OpError as error:
                raise ConfigError(f"{recording.path} is damaged ({error.message}). Move it away.") from None

    def _cut(self, windows: Trajectory) -> Trajectory | None:
        """Each window plays the part of an env. Its last row is the next one's first, so here it is only a boundary."""
        cut = ItemList()
        observer = observer_for(self._policy_spec.replay, cut)
        for row in range(windows.step_type.shape[1]):
            observer(nests.take(windows, np.s_[:, row]))
        observer.end_episodes()
        return nests.concatenate(cut) if cut else None

    def _as_collected(self, windows: Trajectory, recording: Recording) -> Trajectory:
        def clipped(spec: Spec, leaf: np.ndarray) -> np.ndarray:
            return leaf if spec.categorical else spec.clip_unit(leaf)  # The env saw that, and a critic should too.

        action_spec, rows = self._policy_spec.policy.spaces.action, windows.step_type.shape
        try:
            is_sampled = recording.spaces is not None  # An observer on its own records the env's actions.
            action = nests.map_leaves(
                clipped, action_spec, windows.action if is_sampled else as_sampled(action_spec, windows)
            )
        except ConfigError as error:
            raise self._refusal(recording, [str(error)]) from None
        # A recording's observations may have dtypes that stand in for the real ones.
        blank = self._blank_row
        observation = nests.map_leaves(lambda x, leaf: leaf.astype(x.dtype), blank.observation, windows.observation)
        info = nests.map_leaves(lambda x: np.broadcast_to(x, (*rows, *x.shape)), blank.policy_info)
        return windows._replace(observation=observation, action=action, policy_info=info)

    def _check(self, recording: Recording) -> None:
        def shapes(row: Nest, skip: int) -> dict[str, str]:
            named = nests.named_leaves(row._replace(policy_info=()))
            return {f"the shape of {path}": str(tuple(leaf.shape[skip:])) for path, leaf in named}

        ours, theirs = shapes(self._blank_row, 0), shapes(recording.spec, 1)
        if recording.spaces:
            ours, theirs = ours | flat_spaces(self._policy_spec.policy.spaces), theirs | flat_spaces(recording.spaces)
        if found := differences(ours, theirs, "in the recording"):
            raise self._refusal(recording, found)

    @staticmethod
    def _refusal(recording: Recording, found: list[str]) -> ConfigError:
        return ConfigError(
            f"Experiment.prefill: {recording.path} has other spaces than this env: {'; '.join(found[:6])}. "
            "Use a recording of the same env and wrappers."
        )
