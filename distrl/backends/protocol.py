"""What a backend provides: array operations, variables, gradients, compiled calls and devices.

Networks and algorithms are written once, against `Ops` and `TrainingOps`. `distrl.learning` builds on `Backend`.
"""

import dataclasses
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distrl.backends.workers import Peers, WorkerPlace
from distrl.core.algorithm import Policy
from distrl.core.experiment import Runtime
from distrl.core.nests import Nest
from distrl.core.types import Array, Weights
from distrl.system.stop import Stop

Terms = dict[str, Array]  # Named tensors, such as the parts of a loss.
# One weight on a device. It has `shape` and `value()`, and does arithmetic as its value. `assign(x)` and
# `assign_sub(x)` return the new value, unless they are given `read_value=False`.
Variable = Any
Step = Callable[[Nest, Nest, Terms], Terms]  # `step(rows, draw, hyper)` takes one update, and returns its metrics.
# `steps(rows, draws, count, hyper)` takes a step for each of the first `count` of `draws [K, ...]`, in one call. It
# returns `count` values of each term.
FusedSteps = Callable[[Nest, Nest, int, dict[str, float]], dict[str, np.ndarray]]


class Ops(Protocol):
    """The array operations that a network computes with. Reductions act on the last axis.

    Collectors and eval pass `ops` for NumPy, where a small call costs a tenth of a call into TensorFlow. Learners and
    exports pass their backend's. Arithmetic, comparisons, `@` and slices work on the arrays of all, and with numbers.
    """

    portable: bool  # Whether networks must keep to operations that every device and export has.

    def constant(self, array: np.ndarray) -> Array:
        """Returns a NumPy array of your own in a form that arithmetic and `@` take on every backend."""

    def has_type(self, x: Array, dtype: Any) -> bool:
        """Returns whether `x` is of the NumPy type `dtype`."""

    def tanh(self, x: Array, /) -> Array:
        """Returns the hyperbolic tangent of each entry."""

    def relu(self, x: Array, /) -> Array:
        """Returns `max(x, 0)`."""

    def silu(self, x: Array, /) -> Array:
        """Returns `x * sigmoid(x)`."""

    def sigmoid(self, x: Array, /) -> Array:
        """Returns `1 / (1 + exp(-x))`."""

    def softplus(self, x: Array, /) -> Array:
        """Returns `log(1 + exp(x))`."""

    def exp(self, x: Array, /) -> Array:
        """Returns e to the power of each entry."""

    def log(self, x: Array, /) -> Array:
        """Returns the natural logarithm of each entry."""

    def rms_norm(self, x: Array, epsilon: float) -> Array:
        """Returns `x / sqrt(mean(x ** 2) + epsilon)`."""

    def softmax(self, x: Array, /) -> Array:
        """Returns the probabilities of the logits `x [..., N]`."""

    def log_softmax(self, x: Array, /) -> Array:
        """Returns the log-probabilities of the logits `x [..., N]`."""

    def where(self, condition: Array, x: Array, y: Array, /) -> Array:
        """Returns `x` where `condition` holds, and `y` elsewhere."""

    def minimum(self, x: Array, y: Array, /) -> Array:
        """Returns the lower of each pair of entries."""

    def maximum(self, x: Array, y: Array, /) -> Array:
        """Returns the higher of each pair of entries."""

    def sum(self, x: Array) -> Array:
        """Returns the sums `[...]` of `x [..., N]`."""

    def argmax(self, x: Array) -> Array:
        """Returns the int32 places `[...]` of the highest entries of `x [..., N]`."""

    def pick(self, x: Array, index: Array) -> Array:
        """Returns the entries `[...]` of `x [..., N]` at `index [...]`."""

    def one_hot(self, x: Array, depth: int) -> Array:
        """Returns the whole numbers `x [...]` as float32 `[..., depth]`."""

    def cast(self, x: Array, dtype: Any, /) -> Array:
        """Returns `x` as the NumPy type `dtype`."""

    def narrow(self, x: Array) -> Array:
        """Returns `x` as the floats that large products compute in: bfloat16 in mixed precision, or float32."""

    def reshape(self, x: Array, shape: Sequence[int], /) -> Array:
        """Returns `x` in another `shape`, of which one size may be -1."""

    def split(self, x: Array, parts: int) -> list[Array]:
        """Cuts the last axis into `parts` equal parts."""

    def concat(self, parts: Sequence[Array]) -> Array:
        """Joins `parts` along the last axis."""

    def transpose(self, x: Array, axes: Sequence[int], /) -> Array:
        """Returns `x` with its axes in the order `axes`."""

    def matmul(self, x: Array, y: Array, /) -> Array:
        """Returns the product `[..., M, N]` of `x [..., M, K]` and `y [..., K, N]`."""

    def pad(self, x: Array, widths: Any, /) -> Array:
        """Surrounds `x` with zeros. `widths` has a pair `(before, after)` for each axis."""

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        """Returns `x [B, I] @ kernel [I, O] + bias [O]`, in the type of `x`."""

    def block_dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        """Applies the block-diagonal `kernel [G, I, O]` and `bias [G * O]` to `x [B, G * I]`."""

    def conv2d(self, x: Array, kernel: Array, bias: Array, stride: int) -> Array:
        """Convolves `x [B, H, W, C]` with `kernel [K, K, C, F]`, without padding, and adds `bias [F]`."""

    def max_pool(self, x: Array) -> Array:
        """Halves the even sides of `x [B, H, W, C]`, keeping the highest of each four entries."""

    def normal_like(self, x: Array) -> Array:
        """Draws standard normal noise in the shape of `x`."""

    def uniform_like(self, x: Array) -> Array:
        """Draws noise from 0 to 1 in the shape of `x`."""

    def gumbel_like(self, x: Array) -> Array:
        """Draws Gumbel noise in the shape of `x`."""


class TrainingOps(Ops, Protocol):
    """The further operations that a loss computes with. A learner's `self.ops` has them, and a collector's does not."""

    def stop_gradient(self, x: Array, /) -> Array:
        """Returns `x` as a constant, through which no gradient flows."""

    def abs(self, x: Array, /) -> Array:
        """Returns the absolute value of each entry."""

    def square(self, x: Array, /) -> Array:
        """Returns `x * x`."""

    def sqrt(self, x: Array, /) -> Array:
        """Returns the square root of each entry."""

    def clip(self, x: Array, low: Array, high: Array, /) -> Array:
        """Returns `x`, limited to the range from `low` to `high`."""

    def sigmoid_cross_entropy(self, labels: Array, logits: Array, /) -> Array:
        """Returns the binary cross-entropy of each of `logits`, against `labels` from 0 to 1."""

    def zeros_like(self, x: Array, /) -> Array:
        """Returns zeros of the shape and type of `x`."""

    def fill(self, shape: Sequence[int], value: Array, /) -> Array:
        """Returns an array of `shape`, with the single `value` in each entry."""

    def total(self, x: Array, /) -> Array:
        """Returns the sum of all entries."""

    def mean(self, x: Array, axis: int | None = None, /) -> Array:
        """Returns the mean along `axis`, or of all entries."""

    def std(self, x: Array, /) -> Array:
        """Returns the standard deviation of all entries."""

    def add_n(self, arrays: list[Array], /) -> Array:
        """Returns the sum of `arrays`, which have one shape."""

    def norms(self, arrays: list[Array]) -> Array:
        """Returns the Euclidean norm `[N]` of each of `N` arrays."""

    def global_norm(self, arrays: list[Array], /) -> Array:
        """Returns the Euclidean norm of all entries of `arrays` together."""

    def cumprod_before(self, x: Array) -> Array:
        """Returns, for each row of `x [T, ...]`, the product of the rows before it."""

    def concat_along(self, parts: Sequence[Array], axis: int, /) -> Array:
        """Joins `parts` along `axis`."""

    def split_sizes(self, x: Array, sizes: Sequence[int]) -> list[Array]:
        """Cuts the last axis into parts of the given `sizes`."""

    def unstack(self, x: Array, /) -> list[Array]:
        """Returns the rows of `x [N, ...]`."""

    def repeat(self, x: Array, times: int, /) -> Array:
        """Returns `[N * times]`, with each entry of `x [N]` that many `times` running."""

    def broadcast_to(self, x: Array, shape: Sequence[int], /) -> Array:
        """Repeats `x` along its axes of size 1, until it has `shape`."""

    def gather(self, x: Array, index: Array, batch_dims: int = 0) -> Array:
        """Returns the rows of `x` at `index`. The first `batch_dims` axes of the two are paired."""

    def scan(self, step: Callable[[Nest, Nest], tuple[Nest, Nest]], state: Nest, inputs: Nest) -> tuple[Nest, Nest]:
        """Calls `state, output = step(state, row)` for each row of `inputs [T, ...]`.

        Returns the last state, and the outputs `[T, ...]`.
        """

    def accumulate(self, step: Callable[[Nest, Nest], Nest], state: Nest, inputs: Nest, reverse: bool = False) -> Nest:
        """Calls `state = step(state, row)` for each row of `inputs [T, ...]`, and returns the states `[T, ...]`."""

    def conv2d_frames(self, frames: Array, kernel: Array, bias: Array, stride: int) -> Array:
        """Returns `conv2d` of the bytes `frames [B, C, H, W]`, divided by 255 and with their channels last.

        `W`, the kernel's side and `stride` must be multiples of 4. It is only for `ops` that are not `portable`.
        """

    def slope_of_lower(self, kernels: list[list[Array]], outputs: list[list[Array]], activation: str) -> Array:
        """Returns the gradient `[B, inputs]` of the lower of two MLPs' single outputs, by their shared input.

        `kernels` and `outputs` have those of each layer of each MLP. Only TensorFlow has it, and XLA cannot compile it.
        """


class TrainingWeights(dict[str, Array]):
    """The weights that a loss is differentiated by. Any other mapping of weights, such as a copy, means inference.

    A network notes here what its training pass changes, apart from the gradients.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.assigned: Weights = {}  # New values of weights, such as running statistics.
        self.penalties: dict[str, Array] = {}  # What each network's regularizers add to the loss.
        self.constraints: dict[str, Callable[[Array], Array]] = {}  # What maps a weight to its value after a step.


@dataclasses.dataclass
class Devices:
    """Where and how a learner computes. Each worker keeps the weights and the optimizer on its first device."""

    names: list[str]  # Of this worker's devices. Every worker has as many.
    worker: int = 0
    workers: int = 1
    xla: bool | None = None  # None decides by the network's size.
    mixed: bool = False  # Whether large products are in bfloat16.
    has_gpu: bool = False

    @property
    def count(self) -> int:
        """The number of devices of all workers together."""
        return len(self.names) * self.workers


class ExportedModel(NamedTuple):
    """A policy as the content of one file, with an example batch of each input and output."""

    content: bytes
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]


class Backend(Protocol):
    """A framework that learners train with."""

    @property
    def ops(self) -> TrainingOps:
        """The portable operations, in float32."""

    @property
    def devices(self) -> Devices:
        """The devices of the learners that are made from now on. By default the first GPU, or else the CPU."""

    def use_devices(self, devices: Devices) -> None:
        """Sets `devices`."""

    def take_devices(self, runtime: Runtime, place: WorkerPlace) -> str:
        """Sets `devices` as `runtime` asks, before any operation runs. Returns their name, for people."""

    def act_on_gpu(self) -> None:
        """Has the actors that are made from now on compute on a GPU. Raises `ConfigError` if there is none."""

    def connect_workers(
        self, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, runtime: Runtime, stop: Stop
    ) -> Peers:
        """Returns this worker's connections to the others of the same `run`. Call it before any operation runs."""

    def training_ops(self, xla_on_cpu: bool) -> TrainingOps:
        """Returns the fastest operations for `devices` and their precision."""

    def seed(self, seed: int) -> None:
        """Seeds the noise that `ops` draws."""

    def variable(self, array: np.ndarray, trainable: bool = True) -> Variable:
        """Returns a new variable that holds `array`."""

    def to_numpy(self, tensor: Array) -> np.ndarray:
        """Returns a tensor's values."""

    def move_towards(self, variables: Sequence[Variable], goals: Sequence[Array], rate: Array) -> None:
        """Moves each of `variables` the share `rate` of the way to its goal."""

    def apply_adam(self, variables: Sequence[Sequence[Variable]], gradients: Sequence[Array], **numbers: Array) -> None:
        """Takes Adam's step. `variables` are three lists: the weights, their running means, and their variances.

        `numbers` are `lr`, `beta1`, `beta2`, `epsilon`, and the decays so far, `beta1_power` and `beta2_power`.
        """

    def gradients(self, function: Callable[[], Terms], weights: Weights) -> tuple[Terms, Weights]:
        """Returns the terms that `function` returns, and the gradient of their `loss` by each of `weights`."""

    def split(
        self, function: Callable[[Nest], tuple[Nest, Nest]], batch: Nest, xla: bool, threads: int
    ) -> tuple[Nest, Nest]:
        """Calls `function` on a share of `batch` for each device, or with one device for each of `threads`.

        `function` returns float32 sums over its share, which are added up, and values for each row, which are joined.
        """

    def compile(self, function: Callable[..., Nest], xla: bool = False, any_batch: bool = False) -> Callable[..., Nest]:
        """Returns `function` of tensors as one of NumPy arrays. Only with `any_batch` may their first axis change."""

    def fuse(self, step: Step, xla: bool, unroll: int = 1, is_pure: bool = False) -> FusedSteps:
        """Returns a function that takes many steps in one call. `unroll` steps at a time may overlap.

        `is_pure` says that `step` is known to read no Python value that changes, so tracing it later changes nothing.
        """

    def prepare_xla(self) -> None:
        """Starts the compiler ahead of its first use."""

    def relocate(self, variables: Iterable[Variable], never: Array) -> None:
        """Starts a fused step under XLA on a CPU, without changing a value. `never` is a tensor that is False."""

    def stage(self, nest: Nest) -> Nest:
        """Returns the same values, having started to copy large images to the first device."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Returns whether `error` is the framework's for a failed allocation. It imports nothing."""

    def to_onnx(self, policy: Policy, weights: Weights) -> ExportedModel:
        """Converts the greedy policy. Raises `ConfigError` unless the result runs in onnxruntime."""
