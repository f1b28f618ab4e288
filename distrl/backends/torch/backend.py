"""The PyTorch `Backend`: its devices, gradients and optimizer steps, and calls from NumPy into functions of tensors."""

import contextlib
import functools
import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from distrl.backends.devices import Gpus, announce_mixed_precision, is_mixed, pack_share, unpack_total
from distrl.backends.protocol import Devices, ExportedModel, FusedSteps, Step, Terms, TrainingOps, Variable
from distrl.backends.torch import exports
from distrl.backends.torch.noise import drawing_from
from distrl.backends.torch.ops import TorchOps, as_array
from distrl.backends.torch.steps import TorchSteps
from distrl.backends.torch.variables import TorchVariable, writable
from distrl.backends.workers import Peers, WorkerPlace
from distrl.core import nests
from distrl.core.algorithm import Policy
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.lazy import apply_role_threads
from distrl.core.nests import Nest
from distrl.core.types import Array, Weights
from distrl.system.process import keep_freed_memory
from distrl.system.stop import Stop

_MANY_STEPS = 1e30  # After so many, torch's Adam makes no correction of its own.

log = logging.getLogger(__name__)


class TorchBackend:
    """Trains with PyTorch, on one device in each process. `Backend` describes each method."""

    def __init__(self) -> None:
        apply_role_threads()
        self.use_devices(Devices(["cpu"]))
        self.compiles: bool | None = None  # As `Runtime.xla`. A method's `xla` only says that a network is small.
        self.casts_modules = False  # Whether the user has asked for mixed precision by name.

    def use_devices(self, devices: Devices) -> None:
        self.devices = devices
        self.ops: Any = TorchOps(devices.names[0])

    def take_devices(self, runtime: Runtime, place: WorkerPlace) -> str:
        if runtime.learner_gpus and runtime.learner_gpus > 1:
            raise ConfigError(
                f"Runtime.learner_gpus is {runtime.learner_gpus}, but with torch each GPU has a process of its own. "
                f"Set it to 1, and Runtime.learner_workers to {runtime.learner_gpus * place.count}."
            )
        torch.set_flush_denormal(True)  # Numbers so small are slow, and Adam's averages decay to them.
        keep_freed_memory()
        if runtime.is_deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, products on a GPU may vary.
            # An operation that has no such form is refused only if the user has asked for the same bits.
            torch.set_deterministic_debug_mode("error" if runtime.repeatable else "warn")
            torch.utils.deterministic.fill_uninitialized_memory = False
        on_host = _found_gpus()
        gpus = on_host.of_worker(runtime.learner_gpus, place)
        capability = torch.cuda.get_device_capability(gpus[0]) if gpus else None
        mixed = is_mixed(runtime.precision, capability, place.count)
        names = [f"cuda:{gpus[0]}" if gpus else "cpu"]
        self.use_devices(Devices(names, place.index, place.count, mixed=mixed, has_gpu=bool(gpus)))
        self.compiles = runtime.xla
        self.casts_modules = runtime.precision == "mixed"
        if not gpus:
            on_host.explain_cpu(runtime)
            return "CPU"
        torch.cuda.set_device(gpus[0])
        name = str(torch.cuda.get_device_name(gpus[0]))
        log.info(f"training on {name}.")
        return name

    def act_on_gpu(self) -> None:
        _found_gpus().require_for_acting()
        self.use_devices(Devices(["cuda:0"], has_gpu=True))

    def connect_workers(
        self, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, runtime: Runtime, stop: Stop
    ) -> Peers:
        if not torch.distributed.is_available():
            raise ConfigError("This build of torch lacks torch.distributed. Install one with it, or use one worker.")
        from distrl.backends.torch.collectives import RingGroup, TorchPeers  # Late, since it imports gRPC.

        peers = TorchPeers(place, listeners, run, runtime, stop)
        self._group = RingGroup(peers)
        return peers

    def training_ops(self, xla_on_cpu: bool) -> TrainingOps:
        if self.devices.mixed:
            announce_mixed_precision()
        ops: Any = TorchOps(self.devices.names[0], self.devices.mixed, portable=self.devices.has_gpu)
        ops.casts_modules = self.devices.mixed and self.casts_modules
        return ops

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def variable(self, array: np.ndarray, trainable: bool = True) -> Variable:
        return TorchVariable(self.ops.constant(array).clone())

    def to_numpy(self, tensor: Array) -> np.ndarray:
        array = as_array(tensor)
        array.flags.writeable = False  # It may be a variable's own memory.
        return array

    def move_towards(self, variables: Sequence[Variable], goals: Sequence[Array], rate: Array) -> None:
        for variable, goal in zip(variables, goals, strict=True):
            variable.assign(torch.lerp(variable.value(), goal, rate), read_value=False)

    def apply_adam(self, variables: Sequence[Sequence[Variable]], gradients: Sequence[Array], **numbers: Array) -> None:
        # The corrections for the first steps are in the rate, as on TensorFlow, so `epsilon` means the same on both.
        rate = numbers["lr"] * torch.sqrt(1 - numbers["beta2_power"]) / (1 - numbers["beta1_power"])
        if TorchVariable.is_traced:  # The compiler fuses these itself.
            for weight, mean, variance, gradient in zip(*variables, gradients, strict=True):
                mean.assign(torch.lerp(mean, gradient, 1 - numbers["beta1"]))
                variance.assign(torch.lerp(variance, gradient * gradient, 1 - numbers["beta2"]))
                weight.assign_sub(rate * mean / (torch.sqrt(variance) + numbers["epsilon"]))
            return
        weights, means, variances = map(writable, variables)
        steps = [_many_steps(self.ops.device)] * len(weights)
        settings = {"beta1": numbers["beta1"], "beta2": numbers["beta2"], "eps": numbers["epsilon"]}
        unused = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
        gradients = [gradient.contiguous() for gradient in gradients]  # The fused step goes by their memory.
        torch._fused_adam_(weights, gradients, means, variances, [], steps, lr=rate, **settings, **unused)

    def gradients(self, function: Callable[[], Terms], weights: Weights) -> tuple[Terms, Weights]:
        tensors = [tensor.requires_grad_() for tensor in weights.values()]
        with torch.enable_grad():
            terms = function()
        if not terms["loss"].requires_grad:
            return terms, {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        gradients = torch.autograd.grad(terms["loss"], tensors, materialize_grads=True)
        return terms, {name: x.to_dense() for name, x in zip(weights, gradients, strict=True)}  # Of an embedding.

    def split(
        self, function: Callable[[Nest], tuple[Nest, Nest]], batch: Nest, xla: bool, threads: int
    ) -> tuple[Nest, Nest]:
        worker, workers, device = self.devices.worker, self.devices.workers, self.ops.device
        if workers == 1:
            return function(batch)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # That holds for one thread, and a follower trains on another.
        # Each share has noise of its own. All else has the same noise on every worker, so that they stay identical.
        with drawing_from(int(torch.randint(2**31, (), device=device)) + worker, device):
            flat, results = pack_share(self.ops, function, batch, worker, workers)
        flat = flat.detach()
        torch.distributed.all_reduce(flat, group=self._group)
        return unpack_total(self.ops, flat, results)

    def compile(self, function: Callable[..., Nest], xla: bool = False, any_batch: bool = False) -> Callable[..., Nest]:
        @torch.no_grad()
        def call(*arguments: Nest) -> Nest:
            return nests.map_leaves(as_array, function(*nests.map_leaves(self.ops.constant, arguments)))

        return _on_one_thread()(call) if xla else call

    def fuse(self, step: Step, xla: bool, unroll: int = 1, is_pure: bool = False) -> FusedSteps:
        steps = TorchSteps(step, self.ops.device)
        if self.devices.count == 1 and (self.compiles or (self.compiles is None and is_pure)):
            steps.compile_later(only_if_it_pays=not self.compiles)
        return _on_one_thread()(steps) if xla else steps

    def prepare_xla(self) -> None:
        pass

    def relocate(self, variables: Iterable[Variable], never: Array) -> None:
        pass

    def stage(self, nest: Nest) -> Nest:
        return nest

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def to_onnx(self, policy: Policy, weights: Weights) -> ExportedModel:
        return exports.to_onnx(policy, weights)


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """Keeps a network that is small enough for XLA on one thread. More would only take the collectors' cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _found_gpus() -> Gpus:
    return Gpus(range(torch.cuda.device_count() if torch.cuda.is_available() else 0), "torch", "a CUDA build of torch")


@functools.cache
def _many_steps(device: Any) -> Array:
    return torch.tensor(_MANY_STEPS, device=device)
