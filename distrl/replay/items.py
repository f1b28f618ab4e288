"""The format of an item: its layout as bytes, and the signature that tells a writer what a table takes.

A run's table describes itself in JSON, as the name of its first column. So a writer needs nothing but its address.
"""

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
from distrl.core.types import COSTS, FIRST, HINDSIGHT, LAST, SAMPLED_ACTION, STATE, UNKNOWN, Trajectory, steps_of

_MARK = "distrl:"  # Starts the name of the first column of a run's table.
_DTYPE_NAMES = {number: name for name, number in DTYPES.items()}


def describe_arrays(arrays: Nest) -> Nest:
    """Returns each array's dtype and shape as text, such as "float32 8 4"."""
    return nests.map_leaves(lambda array: " ".join(map(str, (array.dtype, *array.shape))), arrays)


def blank_arrays(described: Nest) -> Nest:
    """Returns zeros in the form that `describe_arrays` has described."""

    def zeros(text: str) -> np.ndarray:
        dtype, *shape = text.split()
        return np.zeros([int(size) for size in shape], dtype)

    return nests.map_leaves(zeros, described)


class Layout:
    """Packs each item into one column of bytes, since Reverb's cost is per column, and unpacks it again.

    Of a recurrent state, only row 0 is kept. With `stacked` observations, each frame is kept once. `by_field` does
    neither, and has a column for each field, so that any reader gets plain trajectories.

    Attributes:
        blank: Zeros in the form of one item, `[L+1, ...]`.
        item_bytes: The size of one item as it is stored.
        digest: Tells this layout from any other. Snapshots store it.
    """

    def __init__(self, blank_item: Trajectory, stacked: bool = False, by_field: bool = False) -> None:
        self.blank = blank_item
        self.by_field = by_field
        self._stacked = stacked and not by_field
        paths = [path for path, _ in nests.named_leaves(blank_item)]
        self._frame_leaves = [i for i, path in enumerate(paths) if self._stacked and path.startswith("observation")]
        self._state_leaves = [i for i, path in enumerate(paths) if path.split("/")[:2] == ["policy_info", STATE]]
        stored = [leaf[0] for leaf in self._stored_leaves(nests.take(blank_item, None))]
        self._record = np.dtype([("", leaf.dtype, leaf.shape) for leaf in stored], align=not by_field)
        self._names = self._record.names or ()
        self.item_bytes = self._record.itemsize
        described = [f"{path} {leaf.dtype.str} {leaf.shape}" for path, leaf in zip(paths, stored, strict=True)]
        if by_field:
            described.append("by field")
        self.digest = hashlib.sha256("; ".join(described).encode()).hexdigest()[:16]

    def to_json(self) -> dict[str, Any]:
        return {"item": describe_arrays(self.blank), "stacked": self._stacked, "by_field": self.by_field}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        return cls(Trajectory(*blank_arrays(data["item"])), data["stacked"], data["by_field"])

    def columns(self, items: Trajectory) -> list[np.ndarray]:
        """Returns what a `Writer` takes for `items [B, L+1, ...]`."""
        return nests.leaves(items) if self.by_field else [self.pack(items)]

    def pack(self, items: Trajectory) -> np.ndarray:
        """Returns `items [B, L+1, ...]` as bytes `[B, item_bytes]`."""
        records = np.zeros(len(items.step_type), self._record)
        for name, leaf in zip(self._names, self._stored_leaves(items), strict=True):
            records[name] = leaf
        return records.view(np.uint8).reshape(-1, self.item_bytes)

    def unpack(self, buffers: Sequence[Any]) -> tuple[Trajectory, int]:
        """Returns the items in `buffers`, and how many held impossible values. Those are blanked and masked."""
        records = np.frombuffer(bytearray().join(buffers), self._record)
        leaves = [records[name] for name in self._names]
        step_type = leaves[0]
        is_bad = ((step_type < FIRST) | (step_type > LAST)).any(1)
        for leaf in leaves:
            if leaf.dtype.kind == "f" and not (is_finite := np.isfinite(leaf)).all():
                is_bad |= ~is_finite.reshape(len(leaf), -1).all(1)
        if is_bad.any():
            records[is_bad] = 0
            step_type[is_bad] = LAST
        for index in self._state_leaves:
            leaves[index] = leaves[index][:, :1]
        for index in self._frame_leaves:
            leaves[index] = _restack(leaves[index], step_type)
        return nests.unflatten(self.blank, leaves), int(is_bad.sum())

    def _stored_leaves(self, items: Trajectory) -> list[np.ndarray]:
        """Returns the leaves of `items`, without the states and frames that are not stored."""
        leaves = nests.leaves(items)
        if not self.by_field:
            for index in self._state_leaves:
                leaves[index] = leaves[index][:, :1]
        for index in self._frame_leaves:
            stacks = leaves[index]
            leaves[index] = np.concatenate([stacks[:, 0], stacks[:, 1:, -1]], 1)
        return leaves


def _restack(frames: np.ndarray, step_type: np.ndarray) -> np.ndarray:
    """Returns the stacks `[B, L+1, K, ...]`, from `frames [B, K+L, ...]`: row 0's stack, then each row's new frame."""
    rows = np.arange(step_type.shape[1])
    depth = frames.shape[1] - len(rows) + 1
    newest = rows + depth - 1
    # A stack reaches back no further than the first frame of its episode.
    starts_episode = (step_type == FIRST) & (rows > 0)
    oldest = np.maximum.accumulate(np.where(starts_episode, newest, 0), 1)
    # Padding repeats the boundary row, and does not shift its stack.
    is_padding = (step_type == LAST) & (np.roll(step_type, 1, 1) == LAST) & (rows > 0)
    newest = np.maximum.accumulate(np.where(is_padding, 0, newest), 1)
    index = np.maximum(newest[..., None] + np.arange(1 - depth, 1), oldest[..., None])
    return frames[np.arange(len(frames))[:, None, None], index]


class Field(NamedTuple):
    """The dtype and shape of one column. In a shape, -1 stands for any size, and None for any shape."""

    dtype: np.dtype
    shape: tuple[int, ...] | None

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(a in (-1, b) for a, b in zip(self.shape, shape, strict=True))


@dataclasses.dataclass(frozen=True)
class PlainSignature:
    """The signature of a table that a user has made. Without `fields`, the table takes anything."""

    fields: Mapping[str, Field]
    other_tables = ()

    def columns(self, items: Trajectory) -> list[np.ndarray]:
        """Returns the table's columns for `items`. Raises `ConfigError` if they do not fit."""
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
        if "step_type" in fields and fields["step_type"].shape == ():
            fields = {name: x if x.shape is None else Field(x.dtype, (-1, *x.shape)) for name, x in fields.items()}
        return _checked_columns(fields, given)


@dataclasses.dataclass(frozen=True)
class RunSignature:
    """The signature of a table that a learner reads."""

    layout: Layout
    action: Nest  # Of `Spec`.
    stride: int  # The new steps in each item.
    other_tables: tuple[str, ...] = ()  # These get every item too.
    reports: str | None = None  # The table that counts env steps.

    def columns(self, items: Trajectory) -> list[np.ndarray]:
        """Returns the table's columns for `items`, less the fields that it lacks. Raises `ConfigError` for a misfit."""
        blank = self.layout.blank
        info = items.policy_info if isinstance(items.policy_info, Mapping) else {}
        is_outside = "version" not in info  # Then distrl's own actor did not make these rows.
        if is_outside:
            stamps = dict.fromkeys(("version", "generation"), np.full(items.step_type.shape, UNKNOWN))
            items = items._replace(action=info.get(SAMPLED_ACTION, items.action), policy_info={**info, **stamps})
        for name in {HINDSIGHT, COSTS}.intersection(blank.policy_info) - info.keys():  # Only collectors have these.
            unknown = nests.take(nests.take(blank.policy_info[name], None), np.zeros(len(items.step_type), int))
            items = items._replace(policy_info={**items.policy_info, name: unknown})
        fields = {name: Field(leaf.dtype, leaf.shape) for name, leaf in nests.named_leaves(blank)}
        items = nests.unflatten(blank, _checked_columns(fields, dict(nests.named_leaves(items))))
        if is_outside and SAMPLED_ACTION not in info:
            items = items._replace(action=as_sampled(self.action, items))
        return self.layout.columns(items)

    def encode(self) -> bytes:
        """Returns the signature as Reverb stores it: a serialised nest of `TensorSpec`s."""
        layout = self.layout
        columns = layout.blank if layout.by_field else (np.empty(layout.item_bytes, np.uint8),)
        specs = Structure.FromString(encode_spec(columns))
        described = vars(self) | {"layout": layout.to_json(), "action": Spaces((), self.action).to_json()}
        _, first = next(_tensor_specs(specs))
        first.name = _MARK + json.dumps(described)
        return bytes(specs.SerializeToString())


Signature = PlainSignature | RunSignature


def read_signature(data: bytes) -> Signature:
    """Returns the signature that a table's `TableInfo` holds."""
    name = next((spec.name for _, spec in _tensor_specs(Structure.FromString(data))), "")
    if not name.startswith(_MARK):
        return PlainSignature(read_fields(data))
    described = json.loads(name.removeprefix(_MARK))
    layout = Layout.from_json(described["layout"])
    action = Spaces.from_json(described["action"]).action
    return RunSignature(**described | {"layout": layout, "action": action})


def read_fields(data: bytes) -> dict[str, Field]:
    """Returns the fields of a serialised nest of `TensorSpec`s, by path."""
    fields = {}
    for path, spec in _tensor_specs(Structure.FromString(data)):
        shape = None if spec.shape.unknown_rank else tuple(axis.size for axis in spec.shape.dim)
        fields[path] = Field(np.dtype(_DTYPE_NAMES.get(spec.dtype, "void")), shape)
    return fields


def as_sampled(action_spec: Nest, items: Trajectory) -> Nest:
    """Returns the items' actions, which are in the env's units, in those that a policy samples them in."""

    def convert(spec: Spec, leaf: np.ndarray) -> np.ndarray:
        if not spec.categorical:
            return spec.as_sampled(leaf)
        choice = leaf.astype(np.int64) - spec.low
        is_legal = (choice >= 0) & (choice < spec.choices.reshape(spec.shape))
        if not steps_of(items, is_legal)[steps_of(items)].all():
            raise ConfigError(f"an action lies outside this env's action space, {spec.low} to {spec.high}")
        return np.where(is_legal, choice, 0).astype(np.int32)

    return nests.map_leaves(convert, action_spec, items.action)


def _checked_columns(fields: Mapping[str, Field], given: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Returns the `given` arrays in the order and dtypes of `fields`. Raises `ConfigError` for a misfit."""
    missing = [name for name in fields if name not in given]
    if missing:
        raise ConfigError(f"it needs {', '.join(missing)}, but the rows have only {', '.join(given)}")
    for name, field in fields.items():
        leaf = given[name]
        if not field.takes(leaf.shape[1:]):
            hint = " An item of sequence_length steps has one row more." if name == "step_type" else ""
            raise ConfigError(f"its {name} has shape {field.shape}, but an item's has {leaf.shape[1:]}.{hint}")
        if not np.can_cast(leaf.dtype, field.dtype, "same_kind"):
            raise ConfigError(f"its {name} is {field.dtype}, but the rows' is {leaf.dtype}")
    return [given[name].astype(field.dtype, copy=False) for name, field in fields.items()]


def _tensor_specs(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the `TensorSpec`s in a `Structure` with their paths, in the order of the table's columns."""
    for kind in filter(value.HasField, ("tensor_spec_value", "bounded_tensor_spec_value")):
        yield path, getattr(value, kind)
    parts: list[tuple[Any, Any]] = [*enumerate(value.list_value.values), *enumerate(value.tuple_value.values)]
    parts += sorted((pair.key, pair.value) for pair in value.dict_value.fields)
    parts += [(pair.key, pair.value) for pair in value.named_tuple_value.values]
    for key, part in parts:
        yield from _tensor_specs(part, f"{path}/{key}" if path else str(key))
