"""`TrainingOps` on TensorFlow: in float32, in mixed precision, and as XLA runs them fastest on a CPU."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import Array

_WORD = 4  # Bytes.
_VECTOR_COLUMNS = 8  # As many as fill a vector register.
_FEW_ROWS = 16  # As in one step of a sequence. Transposing a kernel then costs more than the product.
_MANY_ROWS = 1024  # Beyond these, XLA's own code falls out of the cache, and takes four times as long as the library's.


class TensorFlowOps:
    """`TrainingOps` on TensorFlow tensors. Its noise comes from TensorFlow's global generator.

    Unless it is `portable`, as an export must be, networks may use operations that only suit TensorFlow on a CPU.
    """

    def __init__(self, portable: bool = True) -> None:
        self.portable = portable
        self.tanh = tf.tanh
        self.relu = tf.nn.relu
        self.sigmoid = tf.sigmoid
        self.softplus = tf.nn.softplus
        self.exp = tf.exp
        self.log = tf.math.log
        self.softmax = tf.nn.softmax
        self.log_softmax = tf.nn.log_softmax
        self.where = tf.where
        self.minimum = tf.minimum
        self.maximum = tf.maximum
        self.cast = tf.cast
        self.reshape = tf.reshape
        self.transpose = tf.transpose
        self.matmul = tf.matmul
        self.pad = tf.pad
        self.stop_gradient = tf.stop_gradient
        self.abs = tf.abs
        self.square = tf.square
        self.sqrt = tf.sqrt
        self.clip = tf.clip_by_value
        self.sigmoid_cross_entropy = tf.nn.sigmoid_cross_entropy_with_logits
        self.zeros_like = tf.zeros_like
        self.fill = tf.fill
        self.total = tf.reduce_sum
        self.mean = tf.reduce_mean
        self.std = tf.math.reduce_std
        self.add_n = tf.add_n
        self.global_norm = tf.linalg.global_norm
        self.concat_along = tf.concat
        self.unstack = tf.unstack
        self.repeat = tf.repeat
        self.broadcast_to = tf.broadcast_to

    def constant(self, array: Array) -> Array:
        return array  # TensorFlow converts it to the type of whatever it meets.

    def has_type(self, x: Array, dtype: Any) -> bool:
        return bool(x.dtype == dtype)

    def silu(self, x: Array) -> Array:
        return x * tf.sigmoid(x)

    def rms_norm(self, x: Array, epsilon: float) -> Array:
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + epsilon)

    def sum(self, x: Array) -> Array:
        return tf.reduce_sum(x, -1)

    def argmax(self, x: Array) -> Array:
        return tf.argmax(x, -1, tf.int32)

    def pick(self, x: Array, index: Array) -> Array:
        return self.sum(x * self.one_hot(index, x.shape[-1]))

    def one_hot(self, x: Array, depth: int) -> Array:
        return tf.one_hot(x, depth)

    def narrow(self, x: Array) -> Array:
        return tf.cast(x, tf.float32)

    def split(self, x: Array, parts: int) -> list[Array]:
        return list(tf.split(x, parts, -1))

    def concat(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else tf.concat(parts, -1)

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        return _add_bias(tf.matmul(x, tf.cast(kernel, x.dtype)), bias)

    def block_dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        count, inputs, outputs = kernel.shape
        blocks = tf.transpose(tf.reshape(x, (-1, count, inputs)), (1, 0, 2))
        products = tf.transpose(self._blocks_product(blocks, kernel), (1, 0, 2))
        return tf.reshape(products, (-1, count * outputs)) + bias

    def conv2d(self, x: Array, kernel: Array, bias: Array, stride: int | tuple[int, int]) -> Array:
        return _add_bias(tf.nn.conv2d(x, kernel, stride, "VALID"), bias)

    def max_pool(self, x: Array) -> Array:
        return tf.nn.max_pool2d(x, 2, 2, "VALID")

    def normal_like(self, x: Array) -> Array:
        return tf.random.normal(tf.shape(x))

    def uniform_like(self, x: Array) -> Array:
        return tf.random.uniform(tf.shape(x))

    def gumbel_like(self, x: Array) -> Array:
        return -tf.math.log(-tf.math.log(self.uniform_like(x) + 1e-20))

    def norms(self, arrays: list[Array]) -> Array:
        return tf.sqrt(2 * tf.stack(list(map(tf.nn.l2_loss, arrays))))

    def cumprod_before(self, x: Array) -> Array:
        return tf.math.cumprod(x, exclusive=True)

    def split_sizes(self, x: Array, sizes: Sequence[int]) -> list[Array]:
        return list(tf.split(x, sizes, -1))

    def gather(self, x: Array, index: Array, batch_dims: int = 0) -> Array:
        return tf.gather(x, index, batch_dims=batch_dims)

    def scan(self, step: Callable[[Nest, Nest], tuple[Nest, Nest]], state: Nest, inputs: Nest) -> tuple[Nest, Nest]:
        length = nests.leaves(inputs)[0].shape[0]
        state_spec = nests.map_leaves(tf.TensorSpec.from_tensor, state)
        row_spec = nests.map_leaves(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), inputs)
        traced = tf.function(step, autograph=False).get_concrete_function(state_spec, row_spec)
        outputs = traced.structured_outputs[1]

        def iterate(index: Array, state: Nest, arrays: list[Array]) -> tuple[Array, Nest, list[Array]]:
            state, output = traced(state, nests.map_leaves(lambda x: tf.gather(x, index), inputs))
            pairs = zip(arrays, nests.leaves(output), strict=True)
            return index + 1, state, [array.write(index, x) for array, x in pairs]

        arrays = [tf.TensorArray(x.dtype, length, element_shape=x.shape) for x in nests.leaves(outputs)]
        _, state, arrays = tf.while_loop(
            lambda index, *_: index < length,
            iterate,
            (0, state, arrays),
            parallel_iterations=1,
            maximum_iterations=length,
        )
        stacked = [tf.ensure_shape(array.stack(), (length, *array.element_shape)) for array in arrays]
        return state, nests.unflatten(outputs, stacked)

    def accumulate(self, step: Callable[[Nest, Nest], Nest], state: Nest, inputs: Nest, reverse: bool = False) -> Nest:
        return tf.scan(step, inputs, state, parallel_iterations=1, reverse=reverse)

    def conv2d_frames(self, frames: Array, kernel: Array, bias: Array, stride: int) -> Array:
        # Four neighbouring pixels are taken for channels of one. TensorFlow moves such a word to the last axis ten
        # times as fast as its bytes, and more channels fill more of a vector register.
        _, channels, height, width = frames.shape
        words = tf.bitcast(tf.reshape(frames, (-1, channels, height * width // _WORD, _WORD)), tf.float32)
        pixels = tf.bitcast(tf.transpose(words, (0, 2, 1)), tf.uint8)
        x = self.narrow(tf.reshape(pixels, (-1, height, width // _WORD, channels * _WORD)))
        # The kernel is reordered to match, and scaled in place of the pixels.
        size = kernel.shape[0]
        kernel = tf.reshape(kernel / 255, (size, size // _WORD, _WORD, channels, -1))
        kernel = tf.reshape(tf.transpose(kernel, (0, 1, 3, 2, 4)), (size, size // _WORD, channels * _WORD, -1))
        return self.conv2d(x, kernel, bias, (stride, stride // _WORD))

    def slope_of_lower(self, kernels: list[list[Array]], outputs: list[list[Array]], activation: str) -> Array:
        def backward(kernels: list[Array], outputs: list[Array], rows: Array) -> Array:
            slope = tf.matmul(tf.ones((tf.size(rows), 1)), kernels[-1], transpose_b=True)
            for kernel, output in zip(kernels[-2::-1], outputs[-2::-1], strict=True):
                output = tf.gather(output, rows)
                slope = tf.cast(slope, output.dtype)
                if activation == "relu":
                    slope = tf.raw_ops.ReluGrad(gradients=slope, features=output)
                else:
                    slope = tf.raw_ops.TanhGrad(dy=slope, y=output)
                slope = tf.matmul(slope, tf.cast(kernel, slope.dtype), transpose_b=True)
            return tf.cast(slope, tf.float32)

        first, second = (tf.reshape(layers[-1], [-1]) for layers in outputs)
        rows = tf.dynamic_partition(tf.range(first.shape[0]), tf.cast(second < first, tf.int32), 2)
        return tf.dynamic_stitch(rows, list(map(backward, kernels, outputs, rows)))

    def _blocks_product(self, blocks: Array, kernel: Array) -> Array:
        return blocks @ kernel


class MixedOps(TensorFlowOps):
    """Lets networks compute in bfloat16, which has the range of float32, so that losses need no scaling."""

    def narrow(self, x: Array) -> Array:
        return tf.cast(x, tf.bfloat16)

    def conv2d(self, x: Array, kernel: Array, bias: Array, stride: int | tuple[int, int]) -> Array:
        return tf.cast(super().conv2d(self.narrow(x), self.narrow(kernel), bias, stride), x.dtype)


def _add_bias(x: Array, bias: Array) -> Array:
    """Returns `x + bias` in the type of `x`."""
    if x.dtype != tf.bfloat16:
        return tf.nn.bias_add(x, bias)

    # TensorFlow sums a bias's gradient in bfloat16, in which 32,768 ones make 512. A product sums in float32.
    @tf.custom_gradient
    def added(x: Array, bias: Array) -> tuple[Array, Any]:
        def backward(upstream: Array) -> tuple[Array, Array]:
            rows = tf.reshape(upstream, (-1, bias.shape[0]))
            return upstream, tf.reshape(tf.ones((1, tf.shape(rows)[0]), x.dtype) @ rows, [-1])

        return tf.nn.bias_add(x, bias), backward

    return added(x, tf.cast(bias, x.dtype))


class CpuXlaOps(TensorFlowOps):
    """Shapes products so that XLA writes its own code for them, which is twice as fast as its library's if small.

    It does so only if neither factor is transposed, and only for whole groups of four columns.
    """

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        outputs = kernel.shape[1]
        if outputs % 4:
            padded = tf.pad(kernel, [[0, 0], [0, -outputs % 4]])
            return _product(x, padded)[..., :outputs] + bias
        return _product(x, kernel) + bias

    def concat(self, parts: Sequence[Array]) -> Array:
        # What XLA fuses into its own concatenation becomes scalar code, which took a third of Dreamer's imagined step.
        from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

        widths = [part.shape[-1] for part in parts]
        if len(parts) == 1 or min(widths) < _VECTOR_COLUMNS or parts[0].shape.rank != 2:
            return super().concat(parts)

        @tf.custom_gradient
        def joined(*pieces: Array) -> tuple[Array, Any]:
            whole = blank = tf.zeros((pieces[0].shape[0], sum(widths)), pieces[0].dtype)
            for piece, start in zip(pieces, itertools.accumulate(widths, initial=0), strict=False):
                whole = dynamic_update_slice(whole, piece, tf.constant([0, start]))
            return tf.ensure_shape(whole, blank.shape), lambda upstream: tf.split(upstream, widths, 1)

        return joined(*parts)

    def _blocks_product(self, blocks: Array, kernel: Array) -> Array:
        return _product(blocks, kernel)


def _barrier(x: Array) -> Array:
    """Returns `x` in a way that keeps XLA from folding a transposition back into a product."""
    from tensorflow.compiler.tf2xla.python.xla import optimization_barrier

    return optimization_barrier(x)[0]


def _transposed(matrix: Array) -> Array:
    return _barrier(tf.linalg.matrix_transpose(matrix))


def _product(left: Array, right: Array) -> Array:
    """Returns `left @ right`. Transposing is slow, so each product of its gradient transposes its smaller factor."""
    rows = left.shape[-2]
    may_transpose_result = left.shape.rank == 2  # XLA aborts on some batched products whose results are transposed.

    def by_left(upstream: Array) -> Array:
        if may_transpose_result and rows <= _FEW_ROWS and rows % 4 == 0:
            return tf.linalg.matrix_transpose(_barrier(right @ _transposed(upstream)))
        return upstream @ _transposed(right)

    def by_right(upstream: Array) -> Array:
        if rows > _MANY_ROWS:
            return tf.matmul(left, upstream, transpose_a=True)
        if may_transpose_result and rows > _FEW_ROWS and upstream.shape[-1] < left.shape[-1]:
            return tf.linalg.matrix_transpose(_barrier(_transposed(upstream) @ left))
        return _transposed(left) @ upstream

    @tf.custom_gradient
    def product(a: Array, b: Array) -> tuple[Array, Any]:
        return a @ b, lambda upstream: (by_left(upstream), by_right(upstream))

    return product(left, right)
