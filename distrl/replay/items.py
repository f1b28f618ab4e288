"""How an item is stored: as one column of bytes, since Reverb's cost is per column, or else field by field."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.protos import DTYPES, Structure, encode_spec
from distrl.core.specs import Spaces, Spec
from distrl.core.types import FIRST, HINDSIGHT, LAST, SAMPLED_ACTION, STATE, UNKNOWN, Trajectory, steps_of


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


_MARK = "distrl:"
_DTYPE_NAMES = {number: name for name, number in DTYPES.items()}


class Field(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...] | None  # -1 stands for any size, and None for any shape.

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(a in (-1, b) for a, b in zip(self.shape, shape, strict=True))


@dataclasses.dataclass(frozen=True)
class PlainSignature:
    """Of a table that is not a run's. Without `fields`, it takes anything."""

    fields: Mapping[str, Field]
    other_tables = ()

    def columns(self, items: Trajectory) -> list[np.ndarray]:
        given = dict(nests.named_leaves(items))
        if not self.fields:
            return list(given.values())
        fields = self.fields
        if fields.keys().isdisjoint(given) and len(fields) == len(given):  # A flat signature has only an order.
            fields = dict(zip(given, fields.values(), strict=True))
        extra = [name for name in given if name not in fields]
        if extra:
            raise ConfigError(f"it has no {', '.join(extra)}, but only {', '.join(fields)}")
        # TF-Agents writes a signature with or without the axis of time.
        timeless = {name: Field(x.dtype, (-1, *x.shape)) for name, x in fields.items() if x.shape is not None}
        has_time = "step_type" not in timeless or timeless["step_type"].shape != (-1,)
        return _by_name(fields if has_time else {**fields, **timeless}, given)

    def report(self, items: Trajectory) -> tuple[str, int] | None:
        return None


@dataclasses.dataclass(frozen=True)
class RunSignature:
    """Of a table that a learner reads."""

    layout: Layout
    action: Nest  # Of `Spec`.
    stride: int  # The new steps in each item.
    other_tables: tuple[str, ...] = ()  # These get every item too.
    reports: str | None = None  # The table that counts env steps.

    def columns(self, items: Trajectory) -> list[np.ndarray]:
        """Fields that the table lacks are left out."""
        info = items.policy_info if isinstance(items.policy_info, Mapping) else {}
        is_outside = "version" not in info  # Then distrl's own actor did not make these rows.
        if is_outside:
            stamps = dict.fromkeys(("version", "generation"), np.full(items.step_type.shape, UNKNOWN))
            items = items._replace(action=info.get(SAMPLED_ACTION, items.action), policy_info={**info, **stamps})
        if HINDSIGHT in self.layout.blank.policy_info and HINDSIGHT not in info:  # Only collectors relabel.
            blank = nests.map_leaves(lambda x: x[None].repeat(len(items.step_type), 0), self.layout.blank.policy_info)
            items = items._replace(policy_info={**items.policy_info, HINDSIGHT: blank[HINDSIGHT]})
        fields = {name: Field(x.dtype, x.shape) for name, x in nests.named_leaves(self.layout.blank)}
        items = nests.unflatten(self.layout.blank, _by_name(fields, dict(nests.named_leaves(items))))
        if is_outside and SAMPLED_ACTION not in info:
            items = items._replace(action=as_sampled(self.action, items))
        return self.layout.columns(items)

    def report(self, items: Trajectory) -> tuple[str, int] | None:
        """Where to count these items' env steps, and how many they are."""
        return (self.reports, int(steps_of(items)[:, : self.stride].sum())) if self.reports else None

    def encode(self) -> bytes:
        """What Reverb takes as the table's signature."""
        layout = self.layout
        described = vars(self) | {"layout": layout.to_json(), "action": Spaces((), self.action).to_json()}
        specs = Structure.FromString(
            encode_spec(layout.blank if layout.by_field else (np.empty(layout.item_bytes, np.uint8),))
        )
        _, first = next(_tensor_specs(specs))
        first.name = _MARK + json.dumps(described)
        return bytes(specs.SerializeToString())


def read_fields(data: bytes) -> dict[str, Field]:
    """By path, from an encoded nest of `TensorSpec`s."""
    return {path: _field(spec) for path, spec in _tensor_specs(Structure.FromString(data))}


def read_signature(data: bytes) -> PlainSignature | RunSignature:
    specs = dict(_tensor_specs(Structure.FromString(data)))
    name = next((spec.name for spec in specs.values()), "")
    if name.startswith(_MARK):
        described = json.loads(name.removeprefix(_MARK))
        layout, action = Layout.from_json(described["layout"]), Spaces.from_json(described["action"]).action
        return RunSignature(**described | {"layout": layout, "action": action})
    return PlainSignature(read_fields(data))


def as_sampled(action_spec: Nest, items: Trajectory) -> Nest:
    """The items' actions, which are in the env's units, in those of the data contract."""

    def convert(spec: Spec, leaf: np.ndarray) -> np.ndarray:
        if not spec.categorical:
            factor, offset = spec.unit_scale
            return spec.clip_unit((leaf - offset) / np.where(factor, factor, 1)).astype(np.float32)
        choice = leaf.astype(np.int64) - spec.low
        legal = (choice >= 0) & (choice < spec.choices.reshape(spec.shape))
        if not steps_of(items, legal)[steps_of(items)].all():
            raise ConfigError(f"an action lies outside this env's action space, {spec.low} to {spec.high}")
        return np.where(legal, choice, 0).astype(np.int32)

    return nests.map_leaves(convert, action_spec, items.action)


def _by_name(fields: Mapping[str, Field], given: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    missing = [name for name in fields if name not in given]
    if missing:
        raise ConfigError(f"it needs {', '.join(missing)}, but the rows have only {', '.join(given)}")
    for name, field in fields.items():
        leaf = given[name]
        if not field.takes(leaf.shape[1:]):
            rows = " An item of sequence_length steps has one row more." if name == "step_type" else ""
            raise ConfigError(f"its {name} has shape {field.shape}, but an item's has {leaf.shape[1:]}.{rows}")
        if not np.can_cast(leaf.dtype, field.dtype, "same_kind"):
            raise ConfigError(f"its {name} is {field.dtype}, but the rows' is {leaf.dtype}")
    return [given[name].astype(field.dtype, copy=False) for name, field in fields.items()]


def _tensor_specs(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """By path, in the order of the table's columns."""
    for kind in filter(value.HasField, ("tensor_spec_value", "bounded_tensor_spec_value")):
        yield path, getattr(value, kind)
    parts: list[tuple[Any, Any]] = [*enumerate(value.list_value.values), *enumerate(value.tuple_value.values)]
    parts += sorted((pair.key, pair.value) for pair in value.dict_value.fields)
    parts += [(pair.key, pair.value) for pair in value.named_tuple_value.values]
    for key, part in parts:
        yield from _tensor_specs(part, f"{path}/{key}" if path else str(key))


def _field(spec: Any) -> Field:
    shape = None if spec.shape.unknown_rank else tuple(axis.size for axis in spec.shape.dim)
    return Field(np.dtype(_DTYPE_NAMES.get(spec.dtype, "void")), shape)
