"""Frozen dataclasses that check their fields against their type hints, so that gin's silent mistakes become errors."""

import dataclasses
import functools
import inspect
import numbers
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from distrl.core.errors import ConfigError

_LARGEST = sys.float_info.max  # Beyond it lie infinity, and whole numbers that no float can hold.


class Range(NamedTuple):
    """The numbers that a setting may take, as an annotation of its type, and the same in words."""

    words: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("1 or more", lambda x: x >= 1)]  # A setting of 1 or more.
Whole = Annotated[int, Range("0 or more", lambda x: x >= 0)]  # A setting of 0 or more.
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]  # A setting above 0.
NonNegative = Annotated[float, Range("0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]  # A setting from 0 to 1.
Schedule = NonNegative | tuple[tuple[Whole, NonNegative], ...]  # A number, or (env_steps, value) points.


def scheduled(
    settings: object, names: Sequence[str], anneal: Sequence[str], env_steps: int, max_env_steps: int | None
) -> dict[str, float]:
    """Returns the named fields at `env_steps`.

    Each is a constant, or `(env_steps, value)` points joined by straight lines. Those in `anneal` also fall to 0 at
    `max_env_steps`.
    """
    values = {}
    for name in names:
        value = getattr(settings, name)
        if isinstance(value, tuple):
            steps, levels = zip(*value, strict=True)
            value = float(np.interp(env_steps, steps, levels))
        if name in anneal and max_env_steps:
            value *= max(0.0, 1 - env_steps / max_env_steps)
        values[name] = value
    return values


class SettingError(ConfigError):
    """Says which field is wrong, and which `other` one it clashes with, so that the config reader can add a line."""

    def __init__(self, owner: object, field: str, problem: str, other: str | None = None) -> None:
        self.parameters = [f"{type(owner).__name__}.{name}" for name in (field, other) if name]
        self.message = f"{self.parameters[0]} {problem}"
        super().__init__(self.message)


@dataclasses.dataclass(frozen=True)
class Settings:
    """A frozen dataclass whose fields are checked against their type hints on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            hint = _hints(type(self))[field.name]
            try:
                value = _convert(value, hint)
            except TypeError:
                quotes = " Leave out the quotes." if isinstance(value, str) and _reads_as_value(value) else ""
                raise SettingError(self, field.name, f"is {value!r}, but must be {describe(hint)}.{quotes}") from None
            object.__setattr__(self, field.name, value)
            if hint == Schedule and isinstance(value, tuple):
                steps = [point[0] for point in value]
                if not steps or steps != sorted(set(steps)):
                    raise SettingError(self, field.name, f"is {value!r}, but needs points with rising env steps.")
        self.check()

    def check(self) -> None:
        """Raises `SettingError` if the fields do not go together."""

    def to_json(self) -> dict[str, Any]:
        """Returns every field as text, by its gin name."""
        fields = dataclasses.fields(self)
        return {f"{type(self).__name__}.{field.name}": as_text(getattr(self, field.name)) for field in fields}


_hints: Callable[[type], dict[str, Any]] = functools.cache(
    functools.partial(typing.get_type_hints, include_extras=True)
)


def is_number(value: Any) -> bool:
    """Returns whether a value is a real number of Python's or NumPy's, and no flag."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_text(value: Any) -> str:
    """Returns a value as text that is the same in every process."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(as_text, value))})"
    if isinstance(value, dict):
        try:
            keys = sorted(value)
        except TypeError:  # They are of several types.
            keys = sorted(value, key=repr)
        return f"{{{', '.join(f'{key!r}: {as_text(value[key])}' for key in keys)}}}"
    if isinstance(value, Settings):
        return f"{type(value).__name__}{as_text(value.to_json())}"
    if value is None or isinstance(value, str | numbers.Number):
        return repr(value)
    # The repr of a function or an object holds an address, which differs between processes.
    return f"@{name_of(value)}"


def name_of(value: Any) -> str:
    """Returns what to call a function, a class or an object of the user's."""
    value = value.func if isinstance(value, functools.partial) else value
    return str(getattr(value, "__name__", type(value).__name__))


def _reads_as_value(text: str) -> bool:
    """Returns whether quoted text would be a number, a flag or None without its quotes."""
    return bool(re.fullmatch(r"true|false|none|-?\.?\d[\d_.]*(e[-+]?\d+)?", text.lower()))


def _convert(value: Any, hint: Any) -> Any:
    """Returns `value` as a `hint`, or raises TypeError."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint is Any:
        return value
    if origin is Annotated:
        value = _convert(value, arguments[0])
        if not isinstance(arguments[1], Range) or arguments[1].holds(value):
            return value
    elif origin in (typing.Union, types.UnionType):
        for option in arguments:
            try:
                return _convert(value, option)
            except TypeError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        if isinstance(value, tuple | list):
            hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
            if len(hints) == len(value):
                return tuple(map(_convert, value, hints))
    elif origin is dict:
        if isinstance(value, dict):
            return {_convert(key, arguments[0]): _convert(part, arguments[1]) for key, part in value.items()}
    elif hint in (int, float):
        if (
            is_number(value)
            and abs(value if isinstance(value, int) else float(value)) <= _LARGEST
            and hint(value) == value
        ):
            return hint(value)
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif isinstance(value, origin or hint):
        return value
    raise TypeError(hint)


def describe(hint: Any) -> str:
    """Returns a type hint in words."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint == Schedule:
        return "a number, 0 or more, or a list of (env_steps, value) points"
    if origin is Annotated:
        return f"{describe(arguments[0])}, {arguments[1].words}"
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(describe, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        parts = f"each {describe(arguments[0])}" if arguments[-1] is ... else "; ".join(map(describe, arguments))
        return f"a list ({parts})"
    if origin is dict:
        return f"a dict (each value {describe(arguments[1])})"
    words = {int: "a whole number", float: "a number", bool: "True or False", str: "a quoted string", Any: "anything"}
    words |= {type(None): "None", Callable: "a function or class (in gin, an @reference)"}
    return words.get(origin or hint) or f"{_describe_instances(hint)} (in gin, an @reference with ())"


def _describe_instances(base: type) -> str:
    """Returns words for the instances of a class, with distrl's own subclasses as examples."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # An algorithm's own encoders, for one, are not public.
    home = "distrl." if base.__module__.startswith("distrl.core.") else base.__module__.rpartition(".")[0]
    ours = {kind.__name__ for kind in kinds if kind.__module__.startswith(home) and not inspect.isabstract(kind)}
    examples = f", such as {' or '.join(f'{name}()' for name in sorted(ours))}" if ours - {base.__name__} else ""
    return f"an instance of distrl's {base.__name__}{examples}"
