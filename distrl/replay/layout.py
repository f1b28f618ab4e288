"""How an item is stored: as one column of bytes, since Reverb's cost is per column, or else field by field."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.types import FIRST, LAST, STATE, Trajectory


class Layout:
    """Of a recurrent state, only row 0 is kept. With `stacked` observations, each frame is kept once.

    `by_field` does neither, so that any reader gets plain trajectories.
    """

    def __init__(self, blank_item: Trajectory, stacked: bool = False, by_field: bool = False) -> None:
        self.blank, self.by_field, self._stacked = blank_item, by_field, stacked and not by_field
        paths = [path for path, _ in nests.named_leaves(blank_item)]
        self._frames = [i for i, path in enumerate(paths) if self._stacked and path.split("/")[0] == "observation"]
        self._state = [i for i, path in enumerate(paths) if path.split("/")[:2] == ["policy_info", STATE]]
        stored = [leaf[0] for leaf in self._shrunk(nests.map_leaves(lambda leaf: leaf[None], blank_item))]
        self._names = [f"f{index}" for index in range(len(stored))]
        fields = [(name, leaf.dtype, leaf.shape) for name, leaf in zip(self._names, stored, strict=True)]
        self._record = np.dtype(fields, align=not by_field)
        self.item_bytes = self._record.itemsize
        described = [f"{path} {leaf.dtype.str} {leaf.shape}" for path, leaf in zip(paths, stored, strict=True)]
        described += ["by field"] if by_field else []
        self.digest = hashlib.sha256("; ".join(described).encode()).hexdigest()[:16]

    def to_json(self) -> dict[str, Any]:
        item = nests.map_leaves(lambda leaf: " ".join(map(str, (leaf.dtype, *leaf.shape))), self.blank)
        return {"item": item, "stacked": self._stacked, "by_field": self.by_field}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        def zeros(described: str) -> np.ndarray:
            dtype, *shape = described.split()
            return np.zeros([int(size) for size in shape], dtype)

        return cls(Trajectory(*nests.map_leaves(zeros, data["item"])), data["stacked"], data["by_field"])

    def columns(self, items: Trajectory) -> list[np.ndarray]:
        return nests.leaves(items) if self.by_field else [self.pack(items)]

    def pack(self, items: Trajectory) -> np.ndarray:
        """`[items, L+1, ...]` -> `[items, item_bytes]`"""
        records = np.zeros(len(items.step_type), self._record)
        for name, leaf in zip(self._names, self._shrunk(items), strict=True):
            records[name] = leaf
        return records.view(np.uint8).reshape(-1, self.item_bytes)

    def unpack(self, buffers: Sequence[Any]) -> tuple[Trajectory, int]:
        """Returns the items, and how many held impossible values. Those are blanked and masked."""
        records = np.frombuffer(bytearray().join(buffers), self._record)
        leaves = [records[name] for name in self._names]
        step_type = leaves[0]
        bad = ((step_type < FIRST) | (step_type > LAST)).any(1)
        for leaf in leaves:
            if leaf.dtype.kind == "f" and not (finite := np.isfinite(leaf)).all():
                bad |= ~finite.reshape(len(leaf), -1).all(1)
        if bad.any():
            records[bad] = 0
            step_type[bad] = LAST
        for index in self._state:
            leaves[index] = leaves[index][:, :1]
        for index in self._frames:
            leaves[index] = _restack(leaves[index], step_type)
        return nests.unflatten(self.blank, leaves), int(bad.sum())

    def _shrunk(self, items: Trajectory) -> list[np.ndarray]:
        leaves = nests.leaves(items)
        for index in () if self.by_field else self._state:
            leaves[index] = leaves[index][:, :1]
        for index in self._frames:
            leaves[index] = np.concatenate([leaves[index][:, 0], leaves[index][:, 1:, -1]], 1)
        return leaves


def _restack(frames: np.ndarray, step_type: np.ndarray) -> np.ndarray:
    """`frames [B, K+L, ...]` holds row 0's stack, then each later row's newest frame. Returns `[B, L+1, K, ...]`."""
    rows = np.arange(step_type.shape[1])
    depth = frames.shape[1] - len(rows) + 1
    newest = rows + depth - 1
    oldest = np.maximum.accumulate(np.where((step_type == FIRST) & (rows > 0), newest, 0), 1)
    # Padding repeats the boundary row, and does not shift its stack.
    repeats = (step_type == LAST) & (np.roll(step_type, 1, 1) == LAST) & (rows > 0)
    newest = np.maximum.accumulate(np.where(repeats, 0, newest), 1)
    index = np.maximum(newest[..., None] + np.arange(1 - depth, 1), oldest[..., None])
    return frames[np.arange(len(frames))[:, None, None], index]
