"""Chooses a learner's devices and precision, and divides each minibatch among the devices."""

import functools
import itertools
import logging
import os
from collections.abc import Callable
from typing import Any

from distrl.backends.devices import Gpus, is_mixed, pack_share, unpack_total
from distrl.backends.protocol import Devices, TrainingOps
from distrl.backends.workers import STARTED_EARLY, WorkerPlace
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.lazy import is_whole_install, tf
from distrl.core.nests import Nest
from distrl.core.types import Array

CPU = "/device:CPU:0"

_FIRST_WITHOUT_KERNELS = (9, 0)  # The compute capability. TensorFlow 2.15 has only PTX for it.
_GROUP_KEY = 1

# All workers trace the same functions in the same order, so they give each all-reduce the same key.
_instance_keys = itertools.count(1)

log = logging.getLogger(__name__)


def found_gpus() -> Gpus:
    found = tf.config.list_physical_devices("GPU") if is_whole_install() else []
    return Gpus(found, "TensorFlow", "distrl's whole install with the gpu extra")


def default_devices() -> Devices:
    """Returns the first GPU, or else the CPU."""
    has_gpu = bool(tf.config.list_physical_devices("GPU"))
    return Devices(["/device:GPU:0" if has_gpu else CPU], has_gpu=has_gpu)


def choose_devices(runtime: Runtime, place: WorkerPlace) -> tuple[Devices, str]:
    """Hides the GPUs that are not this worker's. Returns its devices, and their name for people."""
    on_host = found_gpus()
    gpus = on_host.of_worker(runtime.learner_gpus, place)
    try:
        tf.config.set_visible_devices(gpus, "GPU")
    except RuntimeError:
        if not gpus or gpus[0] != on_host.found[0]:
            raise ConfigError(f"Cannot choose this learner's GPUs. {STARTED_EARLY}") from None
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
    capability = details.get("compute_capability", (0, 0))
    mixed = is_mixed(runtime.precision, capability if gpus else None, place.count)
    names = [f"/device:GPU:{index}" for index in range(len(gpus))] or [CPU]
    devices = Devices(names, place.index, place.count, runtime.xla, mixed, has_gpu=bool(gpus))
    if not gpus:
        on_host.explain_cpu(runtime)
        return devices, "CPU"
    name = details.get("device_name", "GPU")
    if len(gpus) > 1:
        name = f"{len(gpus)} x {name}"
    log.info(f"training on {name}.")
    if capability >= _FIRST_WITHOUT_KERNELS:
        log.warning(
            f"TensorFlow 2.15 has no machine code for {name}, so the first updates wait, perhaps for minutes, while "
            f"the driver compiles it. Later starts find it in {os.environ.get('CUDA_CACHE_PATH', '~/.nv')} "
            "(CUDA_CACHE_PATH)."
        )
    return devices, name


def split_batch(
    ops: TrainingOps,
    devices: Devices,
    function: Callable[[Nest], tuple[Nest, Nest]],
    batch: Nest,
    xla: bool,
    threads: int,
) -> tuple[Nest, Nest]:
    """Does `Backend.split`. All workers hold the same batch, and one all-reduce joins all devices' results."""
    if devices.count == 1:
        return function(batch) if threads == 1 else _split_among_threads(function, batch, threads)
    key = next(_instance_keys)
    totals = []
    for index, name in enumerate(devices.names, devices.worker * len(devices.names)):
        with tf.device(name):
            flat, results = pack_share(ops, _under_xla(function) if xla else function, batch, index, devices.count)
            totals.append(_all_reduce(flat, devices, name, key))
    with tf.control_dependencies(totals):
        return unpack_total(ops, totals[0], results)


def _split_among_threads(function: Callable[[Nest], tuple[Nest, Nest]], batch: Nest, threads: int) -> tuple[Nest, Nest]:
    """Calls `function` on several shares at once, since XLA's code for a CPU runs on one thread."""
    rows = nests.leaves(batch)[0].shape[0]
    edges = sorted({index * rows // threads for index in range(threads + 1)})
    compiled = _under_xla(function)
    results = [compiled(nests.take(batch, slice(start, end))) for start, end in itertools.pairwise(edges)]
    sums, values = zip(*results, strict=True)
    return nests.map_leaves(lambda *x: tf.add_n(x), *sums), nests.map_leaves(lambda *x: tf.concat(x, 0), *values)


def _under_xla(function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
    """Compiles a part of a step, once for each shape. XLA can hold neither an all-reduce nor threads."""
    structures: dict[str, Nest] = {}

    def on_leaves(*leaves: Array) -> list[Array]:
        structures["result"] = function(nests.unflatten(structures["argument"], list(leaves)))
        return nests.leaves(structures["result"])

    traced = tf.function(on_leaves, autograph=False, jit_compile=True)

    def call(argument: Nest) -> Nest:
        structures["argument"] = argument
        leaves = traced(*nests.leaves(argument))
        return nests.unflatten(structures["result"], leaves)

    return call


def _all_reduce(flat: Array, devices: Devices, device: str, key: int) -> Array:
    return tf.raw_ops.CollectiveReduceV2(
        input=flat,
        group_size=devices.count,
        group_key=_GROUP_KEY,
        instance_key=key,
        ordering_token=[_ordering_token(device).handle],
        merge_op="Add",
        final_op="Id",
        communication_hint="nccl" if devices.has_gpu else "ring",
    )


@functools.cache
def _ordering_token(device: str) -> Any:
    """Returns a variable that orders a device's all-reduces. NCCL hangs unless all devices start them in one order."""
    with tf.init_scope(), tf.device(device):
        return tf.Variable(0.0)
