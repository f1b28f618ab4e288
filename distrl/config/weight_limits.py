"""Refuses networks that memory cannot hold, before their first weights have filled it."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrl.backends import current_backend
from distrl.core.algorithm import Algorithm, Policy
from distrl.core.errors import ConfigError
from distrl.core.settings import as_text, name_of
from distrl.core.types import Weights
from distrl.system.machine import in_units, memory

MOST_BYTES = 2**31 - 2**20  # Weights travel as one protobuf message.
_COPIES_WHILE_DRAWN = 6  # An orthogonal kernel is factorised in float64.
_SIZE_FIELDS = ("hidden_sizes", "lstm_size", "memory_size", "latents", "classes", "recurrent_core", "encoders", "agent")


def first_weights(algorithm: Algorithm, policy: Policy) -> Weights:
    """Returns a policy's initial weights, or raises `ConfigError` as soon as it is clear that they will not fit."""
    # The largest matrices are checked first, since the layers before them may take long to draw.
    hidden = getattr(algorithm, "hidden_sizes", None) or ()
    core = getattr(algorithm, "recurrent_core", None)
    memory_size = getattr(algorithm, "lstm_size", None) or getattr(core, "size", None) or 0
    at_least = sum(map(math.prod, itertools.pairwise(hidden))) + memory_size**2
    check_weights(algorithm, at_least, _COPIES_WHILE_DRAWN)
    with refusing_large_networks(algorithm):
        return policy.initial_weights(_CountingGenerator(algorithm))


def check_weights(algorithm: Algorithm, count: int, copies: int, free: int | None = None) -> None:
    """Raises `ConfigError` if `count` weights are too many to send, or `copies` of them too many for memory."""
    if 4 * count > MOST_BYTES or 4 * count * copies > (memory().free if free is None else free):
        raise ConfigError(
            f"{_sizes(algorithm)} at least {count:,} weights, which need about {in_units(4 * count * copies)}, and "
            f"{memory()}. No policy can have more than {MOST_BYTES // 4:,}. Make the networks smaller."
        )


@contextlib.contextmanager
def refusing_large_networks(algorithm: Algorithm) -> Iterator[None]:
    """Turns a failed allocation in the block into a `ConfigError` that names the algorithm's sizes."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, MemoryError) or _is_overflow(error) or current_backend().is_out_of_memory(error)):
            raise
        cause = str(error).partition("\n")[0][:200].rstrip(". ")
        raise ConfigError(
            f"{_sizes(algorithm)} too large networks ({cause}), and {memory()}. Make them smaller."
        ) from None


def _is_overflow(error: Exception) -> bool:
    """Returns whether `error` is NumPy's for an array of 2**63 bytes or more. That is a plain `ValueError`."""
    try:
        np.empty((2**62, 4))
    except ValueError as overflow:
        return type(error) is ValueError and error.args == overflow.args
    return False


def _sizes(algorithm: Algorithm) -> str:
    """Returns the start of a sentence that names the settings on which the networks' size depends."""
    values = {name: getattr(algorithm, name, None) for name in _SIZE_FIELDS}
    given = [f"{name_of(algorithm)}.{name} = {as_text(value)}" for name, value in values.items() if value]
    return f"With {' and '.join(given)}, this env's spaces make" if given else f"{name_of(algorithm)} makes"


class _CountingGenerator(np.random.Generator):
    """A random generator that checks, before each draw, that all that has been drawn still fits in memory."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__(np.random.PCG64(0))
        self._algorithm = algorithm
        self._count = 0
        self._free = memory().free

    def _counted(self, size: Any) -> Any:
        self._count += math.prod(map(int, size if isinstance(size, tuple | list) else [size or 1]))
        check_weights(self._algorithm, self._count, _COPIES_WHILE_DRAWN, self._free)
        return size

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return super().uniform(low, high, self._counted(size))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return super().normal(loc, scale, self._counted(size))

    def standard_normal(self, size: Any = None, *others: Any, **keywords: Any) -> Any:
        return super().standard_normal(self._counted(size), *others, **keywords)
