"""Stores an item as one column of bytes, since Reverb's cost is per column."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.types import FIRST, LAST, Trajectory


class Layout:
    def __init__(self, blank_item: Trajectory) -> None:
        self._blank = blank_item
        fields = [(f"f{index}", leaf.dtype, leaf.shape) for index, leaf in enumerate(nests.leaves(blank_item))]
        self._record = np.dtype(fields, align=True)
        self._names = [name for name, _, _ in fields]
        self.item_bytes = self._record.itemsize
        described = [f"{path} {leaf.dtype.str} {leaf.shape}" for path, leaf in nests.named_leaves(blank_item)]
        self.digest = hashlib.sha256("; ".join(described).encode()).hexdigest()[:16]

    def pack(self, items: Trajectory) -> np.ndarray:
        """`[items, L+1, ...]` -> `[items, item_bytes]`"""
        records = np.zeros(len(items.step_type), self._record)
        for name, leaf in zip(self._names, nests.leaves(items), strict=True):
            records[name] = leaf
        return records.view(np.uint8).reshape(-1, self.item_bytes)

    def unpack(self, buffers: Sequence[Any]) -> tuple[Trajectory, int]:
        """Returns the items, and how many held impossible values. Those are blanked and masked."""
        records = np.frombuffer(bytearray().join(buffers), self._record)
        items = nests.unflatten(self._blank, [records[name] for name in self._names])
        bad = ((items.step_type < FIRST) | (items.step_type > LAST)).any(1)
        for leaf in nests.leaves(items):
            if leaf.dtype.kind == "f" and not (finite := np.isfinite(leaf)).all():
                bad |= ~finite.reshape(len(leaf), -1).all(1)
        if bad.any():
            records[bad] = 0
            items.step_type[bad] = LAST
        return items, int(bad.sum())
