"""A weight on a device, whose value stays as it was for whoever has read it."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from distrl.backends.torch.ops import as_tensor
from distrl.core.types import Array

_notes: list[dict["TorchVariable", None]] = []  # Those of `noting_uses`.


class TorchVariable:
    """A `Variable` of torch. Once `value` has been read, a change goes to new memory.

    A step relies on that when it reads weights, trains them, and then uses what it has read, as SAC does.
    """

    is_traced = False  # Whether a step is being traced for the compiler.

    def __init__(self, tensor: Array) -> None:
        self.tensor = tensor
        self.shape = tensor.shape
        self.is_shared = False

    def value(self) -> Array:
        self.is_shared = True
        _note([self])
        return self.tensor.detach()

    def assign(self, value: Any, read_value: bool = True) -> Array:
        _note([self])
        if not isinstance(value, torch.Tensor):
            value = as_tensor(value, self.tensor.device).clone()
        if (value.shape, value.dtype) != (self.shape, self.tensor.dtype):
            value = value.to(self.tensor.dtype).reshape(self.shape)
        self.tensor, self.is_shared = value.detach().contiguous(), True
        return self.value() if read_value else None

    def assign_sub(self, delta: Array, read_value: bool = True) -> Array:
        return self.assign(self.tensor - delta, read_value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Lets torch's functions take a variable for its value."""
        return function(*_values(arguments), **(keywords or {}))


def writable(variables: Sequence[TorchVariable]) -> list[Array]:
    """Returns the variables' tensors, to change in place. It first copies those that have been read."""
    _note(variables)
    if shared := [variable for variable in variables if variable.is_shared]:
        for variable, copy in zip(shared, torch._foreach_mul([x.tensor for x in shared], 1.0), strict=True):
            variable.tensor, variable.is_shared = copy, False
    return [variable.tensor for variable in variables]


@contextlib.contextmanager
def noting_uses() -> Iterator[dict[TorchVariable, None]]:
    """Yields a dict whose keys become the variables that the block reads or changes, in that order."""
    _notes.append({})
    try:
        yield _notes[-1]
    finally:
        _notes.pop()


def _note(variables: Sequence[TorchVariable]) -> None:
    if _notes:
        _notes[-1].update(dict.fromkeys(variables))


def _values(given: Any) -> Any:
    if type(given) in (list, tuple):
        return type(given)(map(_values, given))
    return given.value() if isinstance(given, TorchVariable) else given


def _on_values(function: Callable[..., Array], is_reflected: bool) -> Callable[..., Array]:
    return lambda *operands: function(*_values(operands[::-1] if is_reflected else operands))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(TorchVariable, f"__{_name}__", _on_values(getattr(operator, _name), is_reflected=False))
    setattr(TorchVariable, f"__r{_name}__", _on_values(getattr(operator, _name), is_reflected=True))
for _name in ("neg", "lt", "le", "gt", "ge"):
    setattr(TorchVariable, f"__{_name}__", _on_values(getattr(operator, _name), is_reflected=False))
