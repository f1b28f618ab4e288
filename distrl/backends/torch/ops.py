"""`TrainingOps` on PyTorch, in float32 or in mixed precision."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.types import Array
from distrl.system.machine import cpu_has

_WORD = 4  # Bytes.
_MANY_NUMBERS = 4096  # From this many on, the work in an operation matters more than the count of operations.
_MANY_PRODUCTS = 2**22  # Multiplications in one product of matrices, from which oneDNN's cost for a call is small.


@functools.cache
def torch_type(dtype: Any) -> Any:
    """Returns torch's name for a NumPy type."""
    return getattr(torch, np.dtype(dtype).name)


def as_tensor(array: Any, device: Any) -> Array:
    """Returns a NumPy array as a tensor. On the CPU, the two may share their memory."""
    array = np.asarray(array)
    if array.dtype.kind == "u" and array.itemsize > 1:  # Most of torch's operations refuse these.
        array = array.astype(np.int64)
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)


def as_array(tensor: Array) -> np.ndarray:
    """Returns a tensor's values. On the CPU, the two share their memory."""
    return np.asarray(tensor.numpy(force=True) if isinstance(tensor, torch.Tensor) else tensor)


def rows_of(inputs: Nest) -> list[Nest]:
    """Returns the rows of the tensors `inputs [T, ...]`. Unbinding has one gradient, where indexing would have `T`."""
    columns = [leaf.unbind() for leaf in nests.leaves(inputs)]
    return [nests.unflatten(inputs, list(row)) for row in zip(*columns, strict=True)]


def _stacked(rows: Sequence[Nest]) -> Nest:
    return nests.map_leaves(lambda *leaves: torch.stack(leaves), *rows)


@functools.cache
def _has_slow_products() -> bool:
    """Returns whether torch multiplies matrices with MKL on an AMD CPU, where oneDNN takes half as long."""
    has_both = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_both and cpu_has("AuthenticAMD")


# Torch has no public function for oneDNN's product. Its compiler fails on the private one, unless that has a new name.
_library = torch.library.Library("distrl", "FRAGMENT")
_library.define("dense(Tensor x, Tensor kernel, Tensor? bias) -> Tensor")
_library.impl("dense", lambda x, y, bias: torch.ops.mkldnn._linear_pointwise(x, y.T, bias, "none", [], ""), "CPU")
_library.impl("dense", lambda x, y, bias: x.new_empty(len(x), y.shape[1]), "Meta")


class _OneDnnDense(torch.autograd.Function):
    """Computes `x @ kernel + bias` with oneDNN."""

    @staticmethod
    def forward(context: Any, x: Array, kernel: Array, bias: Array | None) -> Array:
        context.save_for_backward(x, kernel)
        return torch.ops.distrl.dense(x, kernel, bias)

    @staticmethod
    def backward(context: Any, gradient: Array) -> tuple[Array, Array, Array]:
        x, kernel = context.saved_tensors
        by_x, by_kernel, by_bias = context.needs_input_grad
        return (
            _OneDnnDense.apply(gradient, kernel.T, None) if by_x else None,
            _OneDnnDense.apply(x.T, gradient, None) if by_kernel else None,
            gradient.sum(0) if by_bias else None,
        )


class TorchOps:
    """`TrainingOps` on tensors of one `device`. Its noise comes from torch's global generator.

    With `mixed`, large products are in bfloat16, by the same rule as on TensorFlow.
    """

    relu: Any = staticmethod(torch.relu)
    silu: Any = staticmethod(functional.silu)
    sigmoid: Any = staticmethod(torch.sigmoid)
    softplus: Any = staticmethod(functional.softplus)
    exp: Any = staticmethod(torch.exp)
    log: Any = staticmethod(torch.log)
    abs: Any = staticmethod(torch.abs)
    sqrt: Any = staticmethod(torch.sqrt)
    reshape: Any = staticmethod(torch.reshape)
    transpose: Any = staticmethod(torch.permute)
    stop_gradient: Any = staticmethod(torch.detach)
    zeros_like: Any = staticmethod(torch.zeros_like)
    total: Any = staticmethod(torch.sum)
    concat_along: Any = staticmethod(torch.cat)
    repeat: Any = staticmethod(torch.repeat_interleave)
    broadcast_to: Any = staticmethod(torch.broadcast_to)

    def __init__(self, device: str = "cpu", mixed: bool = False, portable: bool = True) -> None:
        self.device = torch.device(device)
        self.mixed = mixed
        self.casts_modules = False  # Whether a user's module runs under autocast, which not every module survives.
        self.portable = portable

    def constant(self, array: np.ndarray) -> Array:
        return as_tensor(array, self.device)

    def has_type(self, x: Array, dtype: Any) -> bool:
        return bool(x.dtype == torch_type(dtype))

    def tanh(self, x: Array) -> Array:
        if self.portable or x.numel() < _MANY_NUMBERS:
            return torch.tanh(x)
        return 2 * torch.sigmoid(2 * x) - 1  # On a CPU, torch's own takes four times as long.

    def rms_norm(self, x: Array, epsilon: float) -> Array:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)

    def softmax(self, x: Array) -> Array:
        return torch.softmax(x, -1)

    def log_softmax(self, x: Array) -> Array:
        return torch.log_softmax(x, -1)

    def where(self, condition: Array, x: Array, y: Array) -> Array:
        return torch.where(self._operand(condition), self._operand(x), self._operand(y))

    def minimum(self, x: Array, y: Array) -> Array:
        return self._extreme(torch.minimum, torch.clamp_max, self._operand(x), self._operand(y))

    def maximum(self, x: Array, y: Array) -> Array:
        return self._extreme(torch.maximum, torch.clamp_min, self._operand(x), self._operand(y))

    def sum(self, x: Array) -> Array:
        return torch.sum(x, -1)

    def argmax(self, x: Array) -> Array:
        return torch.argmax(x, -1).int()

    def pick(self, x: Array, index: Array) -> Array:
        places = index.clamp(0, x.shape[-1] - 1).long()  # A masked row may hold anything.
        return x.gather(-1, places.unsqueeze(-1)).squeeze(-1)

    def one_hot(self, x: Array, depth: int) -> Array:
        return (x.unsqueeze(-1) == torch.arange(depth, device=x.device)).float()

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.to(torch_type(dtype))

    def narrow(self, x: Array) -> Array:
        return x.bfloat16() if self.mixed else x.float()

    def split(self, x: Array, parts: int) -> list[Array]:
        return self.split_sizes(x, [x.shape[-1] // parts] * parts)

    def concat(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def matmul(self, x: Array, y: Array) -> Array:
        return torch.matmul(self._operand(x), self._operand(y))

    def pad(self, x: Array, widths: Any) -> Array:
        return functional.pad(x, [int(width) for pair in reversed(widths) for width in pair])

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        if x.dtype == torch.bfloat16:
            return torch.addmm(bias.bfloat16(), x, kernel.bfloat16())
        if not self.portable and len(x) * kernel.numel() >= _MANY_PRODUCTS and _has_slow_products():
            return _OneDnnDense.apply(x, kernel, bias)
        return torch.addmm(bias, x, kernel)

    def block_dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        count, inputs, outputs = kernel.shape
        blocks = x.reshape(-1, count, inputs).transpose(0, 1)
        return torch.bmm(blocks, kernel).transpose(0, 1).reshape(-1, count * outputs) + bias

    def conv2d(self, x: Array, kernel: Array, bias: Array, stride: int | tuple[int, int]) -> Array:
        # Channels stay last in memory, which is torch's faster layout too. Only the order of the axes changes.
        image = self.narrow(x).contiguous().permute(0, 3, 1, 2)
        filters = self.narrow(kernel).permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2)
        return functional.conv2d(image, filters, self.narrow(bias), stride).permute(0, 2, 3, 1).to(x.dtype)

    def max_pool(self, x: Array) -> Array:
        return functional.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)

    def normal_like(self, x: Array) -> Array:
        return torch.randn(x.shape, device=x.device)

    def uniform_like(self, x: Array) -> Array:
        return torch.rand(x.shape, device=x.device)

    def gumbel_like(self, x: Array) -> Array:
        return -torch.log(-torch.log(self.uniform_like(x) + 1e-20))

    def square(self, x: Array) -> Array:
        return x * x

    def clip(self, x: Array, low: Array, high: Array) -> Array:
        return self.minimum(self.maximum(x, low), high)

    def sigmoid_cross_entropy(self, labels: Array, logits: Array) -> Array:
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    def fill(self, shape: Sequence[int], value: Array) -> Array:
        if isinstance(value, torch.Tensor):
            return value.expand(shape).clone()
        return torch.full(shape, value, device=self.device)

    def mean(self, x: Array, axis: int | None = None) -> Array:
        return torch.mean(x, axis)

    def std(self, x: Array) -> Array:
        return torch.std(x, correction=0)

    def add_n(self, arrays: list[Array]) -> Array:
        return functools.reduce(torch.add, arrays)

    def norms(self, arrays: list[Array]) -> Array:
        return torch.stack([torch.linalg.vector_norm(array) for array in arrays])

    def global_norm(self, arrays: list[Array]) -> Array:
        return torch.linalg.vector_norm(self.norms(arrays))

    def cumprod_before(self, x: Array) -> Array:
        return torch.cat([torch.ones_like(x[:1]), torch.cumprod(x[:-1], 0)])

    def split_sizes(self, x: Array, sizes: Sequence[int]) -> list[Array]:
        return list(torch.split(x, list(sizes), -1))

    def unstack(self, x: Array) -> list[Array]:
        return list(torch.unbind(x))

    def gather(self, x: Array, index: Array, batch_dims: int = 0) -> Array:
        if index.ndim == 1 and not batch_dims:
            return torch.index_select(x, 0, index)
        paired = [
            torch.arange(size, device=x.device).reshape(-1, *[1] * (index.ndim - axis - 1))
            for axis, size in enumerate(x.shape[:batch_dims])
        ]
        return x[(*paired, index.long())]

    def scan(self, step: Callable[[Nest, Nest], tuple[Nest, Nest]], state: Nest, inputs: Nest) -> tuple[Nest, Nest]:
        outputs = []
        for row in rows_of(inputs):
            state, output = step(state, row)
            outputs.append(output)
        return state, _stacked(outputs)

    def accumulate(self, step: Callable[[Nest, Nest], Nest], state: Nest, inputs: Nest, reverse: bool = False) -> Nest:
        order = -1 if reverse else 1
        states = []
        for row in rows_of(inputs)[::order]:
            state = step(state, row)
            states.append(state)
        return _stacked(states[::order])

    def conv2d_frames(self, frames: Array, kernel: Array, bias: Array, stride: int) -> Array:
        # Four neighbouring pixels are taken for channels of one, which moves faster and fills more of a register.
        words = frames.contiguous().view(torch.int32).permute(0, 2, 3, 1).contiguous()
        # The kernel is reordered to match, and scaled in place of the pixels.
        size = kernel.shape[0]
        kernel = (kernel / 255).reshape(size, size // _WORD, _WORD, frames.shape[1], -1).transpose(2, 3).flatten(2, 3)
        return self.conv2d(self.narrow(words.view(torch.uint8)), kernel, bias, (stride, stride // _WORD))

    def _operand(self, x: Any) -> Any:
        """Returns a tensor or a Python number for what may be of NumPy."""
        if isinstance(x, np.generic):
            return x.item()
        return self.constant(x) if isinstance(x, np.ndarray) else x

    def _extreme(self, of_tensors: Any, with_number: Any, x: Any, y: Any) -> Array:
        if isinstance(x, int | float):
            x, y = y, x
        return with_number(x, y) if isinstance(y, int | float) else of_tensors(x, y)
