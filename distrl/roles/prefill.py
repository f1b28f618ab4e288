"""Turns a recording into a policy's items, for the replay role to start with."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import ReplayPlan
from distrl.core.errors import ConfigError
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.specs import Spec
from distrl.core.types import Trajectory, steps_of
from distrl.replay import tables
from distrl.replay.connection import Connection
from distrl.replay.recordings import Recording, find_recordings
from distrl.replay.windows import make_cutter
from distrl.replay.writer import Writer
from distrl.runtime.plan import PolicyPlan, differences, flat_spaces
from distrl.runtime.stop import Stop

_WINDOWS_AT_ONCE = 64
_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


class Prefill:
    """Reads the recording twice, to count and to write, since it may be as large as the table."""

    def __init__(self, path: Path, own: PolicyPlan, stop: Stop) -> None:
        self._own, self._stop = own, stop
        self._path = path / own.name if (path / own.name).is_dir() else path
        self._recordings = find_recordings(self._path)
        self._blank_row = nests.take(own.layout.unpack([bytes(own.layout.item_bytes)])[0], (0, 0))
        for recording in self._recordings:
            self._check(recording)
        self._count = sum(len(items.step_type) for items in self._items())

    def with_room(self, plan: ReplayPlan) -> ReplayPlan:
        """The rate limiter lets a warm-up in at once and pays no samples for it, so the recording counts as one."""
        return dataclasses.replace(plan, min_size=max(plan.min_size, self._count))

    def write(self, connection: Connection) -> None:
        table, *others = tables.pools(self._own.name, self._own.replay)
        writer = Writer(connection, table, others)
        for items in self._items():
            writer.write([self._own.layout.pack(items)])
            while not writer.flush(_POLL_SECONDS):
                self._stop.check()
        writer.close()
        log.info(f"prefilled {table} with {self._count:,} items from {self._path}.")

    def _items(self) -> Iterator[Trajectory]:
        room = self._own.replay.pools[0].capacity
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
        cutter = make_cutter(self._own.replay)
        parts = [cutter.add(nests.take(windows, np.s_[:, row])) for row in range(windows.step_type.shape[1])]
        cut = [part for part in (*parts, cutter.finish()) if part is not None]
        return nests.concatenate(cut) if cut else None

    def _as_collected(self, windows: Trajectory, recording: Recording) -> Trajectory:
        def action(spec: Spec, leaf: np.ndarray) -> np.ndarray:
            if not spec.categorical:
                factor, offset = spec.unit_scale
                unit = leaf if recording.spaces else (leaf - offset) / np.where(factor, factor, 1)
                # The env saw a clipped action, and a critic should too.
                return np.where(spec.bounded, np.clip(unit, -1, 1), unit)
            choice = leaf if recording.spaces else leaf.astype(np.int64) - spec.low
            legal = (choice >= 0) & (choice < spec.choices.reshape(spec.shape))
            if not steps_of(windows, legal)[steps_of(windows)].all():
                raise self._refusal(recording, ["it holds an action outside this env's action space"])
            return np.where(legal, choice, 0)

        info = nests.map_leaves(
            lambda x: np.broadcast_to(x, (*windows.step_type.shape, *x.shape)), self._blank_row.policy_info
        )
        actions = nests.map_leaves(action, self._own.policy.spaces.action, windows.action)
        return windows._replace(action=actions, policy_info=info)

    def _check(self, recording: Recording) -> None:
        def shapes(row: Nest, skip: int) -> dict[str, str]:
            named = nests.named_leaves(row._replace(policy_info=()))
            return {f"the shape of {path}": str(tuple(leaf.shape[skip:])) for path, leaf in named}

        ours, theirs = shapes(self._blank_row, 0), shapes(recording.spec, 1)
        if recording.spaces:
            ours, theirs = ours | flat_spaces(self._own.policy.spaces), theirs | flat_spaces(recording.spaces)
        if found := differences(ours, theirs, "in the recording"):
            raise self._refusal(recording, found)

    @staticmethod
    def _refusal(recording: Recording, found: list[str]) -> ConfigError:
        return ConfigError(
            f"Experiment.prefill: {recording.path} has other spaces than this env: {'; '.join(found[:6])}. "
            "Use a recording of the same env and wrappers."
        )
