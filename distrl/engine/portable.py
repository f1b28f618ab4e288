"""Lets a pickle cross between versions of Python and of NumPy, as from a light install to the engine."""

import contextlib
import pickle
from typing import Any

import numpy as np

_CORES = ("numpy._core", "numpy.core")  # In NumPy 2 and NumPy 1.
_OUR_CORE = _CORES[np.__version__.startswith("1.")]


def reduce(value: Any) -> Any:
    """Reduces those of NumPy's objects whose own pickles changed in NumPy 2. Others give `NotImplemented`."""
    if isinstance(value, np.random.Generator):
        return np.random.Generator, (value.bit_generator,)
    if isinstance(value, np.random.BitGenerator):
        return _with_state, (type(value), value.state)
    if type(value) is np.random.RandomState and value.get_state(legacy=False)["bit_generator"] == "MT19937":
        return np.random.RandomState, (), value.get_state(legacy=False)
    if value is np.bool_:
        return getattr, (np.dtype(bool), "type")
    if type(value) is np.ndarray and not (value.flags.c_contiguous or value.flags.f_contiguous):
        return np.array, (np.ascontiguousarray(value),)
    return NotImplemented


def _with_state(kind: type, state: dict[str, Any]) -> Any:
    bits = kind()
    bits.state = state
    return bits


class Unpickler(pickle.Unpickler):
    """Finds a name that another version keeps in another private module, such as `pathlib._local.PosixPath`."""

    def find_class(self, module: str, name: str) -> Any:
        for core in _CORES:
            if f"{module}.".startswith(f"{core}."):
                module = _OUR_CORE + module.removeprefix(core)
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            public = module.partition("._")[0]
            if public != module:
                with contextlib.suppress(ImportError, AttributeError):
                    return super().find_class(public, name)
            raise
