"""The TensorFlow `Backend`: its variables, gradients, and calls from NumPy into traced functions."""

import functools
import logging
import math
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from distrl.backends.devices import announce_mixed_precision
from distrl.backends.protocol import Devices, ExportedModel, FusedSteps, Step, Terms, TrainingOps, Variable
from distrl.backends.tensorflow import exports
from distrl.backends.tensorflow.devices import choose_devices, default_devices, found_gpus, split_batch
from distrl.backends.tensorflow.ops import CpuXlaOps, MixedOps, TensorFlowOps
from distrl.backends.workers import Peers, WorkerPlace
from distrl.core import nests
from distrl.core.algorithm import Policy
from distrl.core.experiment import Runtime
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import Array, Weights
from distrl.system.process import native_output_hidden
from distrl.system.stop import Stop

_LEAST_STAGED_BYTES = 1 << 18

_staged: dict[tuple[int, int], Array] = {}  # The device's copy of each staged array, by that array's memory.

log = logging.getLogger(__name__)


class TensorFlowBackend:
    """Trains with TensorFlow. `Backend` describes each method."""

    @functools.cached_property
    def ops(self) -> TrainingOps:
        return TensorFlowOps()

    @functools.cached_property
    def devices(self) -> Devices:
        return default_devices()

    def use_devices(self, devices: Devices) -> None:
        self.devices = devices

    def take_devices(self, runtime: Runtime, place: WorkerPlace) -> str:
        self.devices, name = choose_devices(runtime, place)
        if runtime.is_deterministic and self.devices.has_gpu:
            tf.config.experimental.enable_op_determinism()
        return name

    def act_on_gpu(self) -> None:
        found_gpus().require_for_acting()

    def connect_workers(
        self, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, runtime: Runtime, stop: Stop
    ) -> Peers:
        from distrl.backends.tensorflow.collectives import TensorFlowPeers  # Late, since it imports gRPC.

        return TensorFlowPeers(place, listeners, run, runtime, stop)

    def training_ops(self, xla_on_cpu: bool) -> TrainingOps:
        portable = self.devices.has_gpu
        if xla_on_cpu:
            if self.devices.mixed:
                log.info(
                    "training in float32: this network runs under XLA, which gains nothing from bfloat16 on a CPU."
                )
            return CpuXlaOps(portable)
        if self.devices.mixed:
            announce_mixed_precision()
            return MixedOps(portable)
        return TensorFlowOps(portable)

    def seed(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def variable(self, array: np.ndarray, trainable: bool = True) -> Variable:
        return tf.Variable(array, trainable=trainable)

    def to_numpy(self, tensor: Array) -> np.ndarray:
        return np.asarray(tensor.numpy())

    def move_towards(self, variables: Sequence[Variable], goals: Sequence[Array], rate: Array) -> None:
        for variable, goal in zip(variables, goals, strict=True):
            tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=variable.value() - goal)

    def apply_adam(self, variables: Sequence[Sequence[Variable]], gradients: Sequence[Array], **numbers: Array) -> None:
        for weight, mean, variance, gradient in zip(*variables, gradients, strict=True):
            tf.raw_ops.ResourceApplyAdam(var=weight.handle, m=mean.handle, v=variance.handle, grad=gradient, **numbers)

    def gradients(self, function: Callable[[], Terms], weights: Weights) -> tuple[Terms, Weights]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            terms = function()
        gradients = tape.gradient(terms["loss"], weights, unconnected_gradients="zero")
        return terms, {name: tf.convert_to_tensor(x) for name, x in gradients.items()}  # An embedding's is sparse.

    def split(
        self, function: Callable[[Nest], tuple[Nest, Nest]], batch: Nest, xla: bool, threads: int
    ) -> tuple[Nest, Nest]:
        return split_batch(self.ops, self.devices, function, batch, xla, threads)

    def compile(self, function: Callable[..., Nest], xla: bool = False, any_batch: bool = False) -> Callable[..., Nest]:
        return _Traced(function, xla, any_batch)

    def fuse(self, step: Step, xla: bool, unroll: int = 1, is_pure: bool = False) -> FusedSteps:
        return _Fused(step, xla, unroll)

    def prepare_xla(self) -> None:
        _start_xla_quietly()

    def relocate(self, variables: Iterable[Variable], never: Array) -> None:
        # In a loop, XLA updates a variable in place. LLVM then finds an overlap, and falls back to scalar code. A
        # reversal that XLA cannot rule out moves the value to other memory.
        first_axis = tf.constant([0])
        for variable in variables:
            if variable.shape.rank:
                value = variable.value()
                variable.assign(tf.where(never, tf.reverse(value, first_axis), value), read_value=False)

    def stage(self, nest: Nest) -> Nest:
        def staged(leaf: np.ndarray) -> np.ndarray:
            if leaf.dtype != np.uint8 or leaf.nbytes < _LEAST_STAGED_BYTES:
                return leaf
            array = np.array(leaf, order="C")
            array.flags.writeable = False  # So that its copy stays true.
            with tf.device(self.devices.names[0]):
                _staged[_memory_of(array)] = tf.identity(array)
            weakref.finalize(array, _staged.pop, _memory_of(array))
            return array

        return nests.map_leaves(staged, nest)

    def is_out_of_memory(self, error: BaseException) -> bool:
        loaded = sys.modules.get("tensorflow")
        return loaded is not None and isinstance(error, loaded.errors.ResourceExhaustedError)

    def to_onnx(self, policy: Policy, weights: Weights) -> ExportedModel:
        return exports.to_onnx(policy, weights)


def _memory_of(array: np.ndarray) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes


def _as_tensor(leaf: Array) -> Array:
    """Returns the device's copy of a staged array, in the shape that the array has now, or else a new tensor."""
    may_be_staged = _staged and isinstance(leaf, np.ndarray) and leaf.dtype == np.uint8 and leaf.flags.c_contiguous
    if not may_be_staged or (tensor := _staged.get(_memory_of(leaf))) is None:
        return tf.constant(leaf)
    with tf.device(tensor.device):
        return tf.reshape(tensor, leaf.shape)


@functools.cache
def _start_xla_quietly() -> None:
    """Compiles something small with its output hidden, since XLA announces its first compilation at any log level."""
    with native_output_hidden():
        tf.function(tf.negative, autograph=False, jit_compile=True)(tf.zeros(()))


class _Traced:
    """Calls a function of tensors with nests of NumPy arrays. The first call traces it."""

    def __init__(self, function: Callable[..., Nest], xla: bool, any_batch: bool = False) -> None:
        self._function = function
        self._xla = xla
        self._any_batch = any_batch
        self._traced: Any = None

    def __call__(self, *arguments: Nest) -> Nest:
        tensors = [_as_tensor(leaf) for leaf in nests.leaves(arguments)]
        if tf.config.functions_run_eagerly():  # A user has asked for that, to debug.
            results = self._function(*nests.unflatten(arguments, tensors))
            return nests.map_leaves(lambda tensor: tf.convert_to_tensor(tensor).numpy(), results)
        if self._traced is None:
            self._traced = self._trace(nests.map_leaves(lambda _: None, arguments), tensors)
        return nests.map_leaves(lambda tensor: tensor.numpy(), self._traced(*tensors))

    def _trace(self, structure: Nest, tensors: list[Array]) -> Any:
        def on_leaves(*leaves: Array) -> Nest:
            return self._function(*nests.unflatten(structure, list(leaves)))

        if self._xla:
            _start_xla_quietly()
        inputs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in tensors] if self._any_batch else tensors
        return tf.function(on_leaves, autograph=False, jit_compile=self._xla).get_concrete_function(*inputs)


class _Fused:
    """Takes many steps in one traced loop, since TensorFlow's cost is per call.

    One iteration of the loop ends before the next starts. With `unroll` steps in an iteration, the parts of a step that
    need not wait for all of the previous one keep a second thread busy.
    """

    def __init__(self, step: Step, xla: bool, unroll: int) -> None:
        self._step = step
        self._unroll = unroll
        self._loop = _Traced(self._repeat, xla)
        self._hyper_names: list[str] = []
        self._term_shapes: dict[str, tuple[int, ...]] = {}

    def __call__(self, rows: Nest, draws: Nest, count: int, hyper: dict[str, float]) -> dict[str, np.ndarray]:
        self._hyper_names = list(hyper)
        results = self._loop(rows, draws, np.int32(count), np.array(list(hyper.values()), np.float32))
        ends = np.cumsum([math.prod(shape) for shape in self._term_shapes.values()])
        columns = zip(self._term_shapes.items(), np.split(results[:count], ends[:-1], axis=1), strict=True)
        return {name: column.reshape(count, *shape) for (name, shape), column in columns}

    def _repeat(self, rows: Nest, draws: Nest, count: Array, hyper_values: Array) -> Array:
        """Returns a row for each draw, with all of its step's terms end to end."""
        hyper = dict(zip(self._hyper_names, tf.unstack(hyper_values), strict=True))

        def one_step(index: Array, results: Any) -> tuple[Array, Any]:
            draw = nests.map_leaves(lambda leaf: tf.gather(leaf, index), draws)
            terms = self._step(rows, draw, hyper)
            self._term_shapes = {name: tuple(term.shape) for name, term in terms.items()}
            row = tf.concat([tf.reshape(term, [-1]) for term in terms.values()], 0)
            return index + 1, results.write(index, row)

        def loop(steps_at_once: int, progress: tuple[Array, Any]) -> tuple[Array, Any]:
            def fits(index: Array, _: Any) -> Array:
                return index + steps_at_once <= count

            def iterate(*state: Any) -> tuple[Any, ...]:
                for _ in range(steps_at_once):
                    state = one_step(*state)
                return state

            return tuple(tf.while_loop(fits, iterate, progress, parallel_iterations=1))

        progress = (0, tf.TensorArray(tf.float32, nests.leaves(draws)[0].shape[0]))
        if self._unroll > 1:
            progress = loop(self._unroll, progress)
        _, results = loop(1, progress)
        return results.stack()
