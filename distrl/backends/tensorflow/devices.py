"""Chooses a learner's devices and precision, and divides each minibatch among the devices."""

import functools
import itertools
import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Sequence
from typing import Any

from distrl.backends.protocol import Devices
from distrl.backends.workers import STARTED_EARLY, WorkerPlace
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import Array
from distrl.system.machine import cpu_has_bfloat16

CPU = "/device:CPU:0"

_FIRST_WITHOUT_KERNELS = (9, 0)  # The compute capability. TensorFlow 2.15 has only PTX for it.
_FIRST_WITH_BFLOAT16 = (8, 0)
# Variables, and their values, that keep oneDNN from a CPU's bfloat16 instructions. Under a cap it may abort instead.
_CAP = r"(SSE|AVX)(?!.*(BF16|FP16|AMX)).*"
_WITHOUT_BFLOAT16 = {"TF_ENABLE_ONEDNN_OPTS": "0|FALSE", "ONEDNN_MAX_CPU_ISA": _CAP, "DNNL_MAX_CPU_ISA": _CAP}
_HOW_TO_GET_A_GPU = "It needs distrl's gpu extra, an NVIDIA driver, and a GPU that CUDA_VISIBLE_DEVICES leaves it."
_GROUP_KEY = 1

# All workers trace the same functions in the same order, so they give each all-reduce the same key.
_instance_keys = itertools.count(1)

log = logging.getLogger(__name__)


def default_devices() -> Devices:
    """Returns the first GPU, or else the CPU."""
    has_gpu = bool(tf.config.list_physical_devices("GPU"))
    return Devices(["/device:GPU:0" if has_gpu else CPU], has_gpu=has_gpu)


def choose_devices(runtime: Runtime, place: WorkerPlace) -> tuple[Devices, str]:
    """Hides the GPUs that are not this worker's. Returns its devices, and their name for people."""
    found = tf.config.list_physical_devices("GPU")
    gpus = own_gpus(found, runtime.learner_gpus, place)
    try:
        tf.config.set_visible_devices(gpus, "GPU")
    except RuntimeError:
        if not gpus or gpus[0] != found[0]:
            raise ConfigError(f"Cannot choose this learner's GPUs. {STARTED_EARLY}") from None
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
    capability = details.get("compute_capability", (0, 0))
    mixed = runtime.precision == "mixed" and _has_bfloat16(capability if gpus else None)
    names = [f"/device:GPU:{index}" for index in range(len(gpus))] or [CPU]
    devices = Devices(names, place.index, place.count, runtime.xla, mixed, has_gpu=bool(gpus))
    if not gpus:
        _explain_cpu(runtime, len(found))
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


def own_gpus(found: Sequence[Any], asked: int | None, place: WorkerPlace) -> list[Any]:
    """Returns this worker's share of the GPUs. The workers on one host take theirs in turn."""
    each = int(len(found) >= place.on_host) if asked is None else asked
    if each * place.on_host > len(found):
        among = f" for each of {place.on_host} workers on this host" if place.on_host > 1 else ""
        raise ConfigError(
            f"Runtime.learner_gpus is {each}{among}, but TensorFlow finds {len(found) or 'none'}. {_HOW_TO_GET_A_GPU} "
            "Or lower the setting; 0 is the CPU."
        )
    first = place.index_on_host * each
    return list(found[first : first + each])


def _has_bfloat16(capability: tuple[int, int] | None) -> bool:
    """Returns whether a GPU of that compute capability, or else the CPU, has fast bfloat16. Warns if not."""
    if capability:
        lack = "this GPU is older than Ampere" if capability < _FIRST_WITH_BFLOAT16 else ""
    elif not cpu_has_bfloat16():
        lack = "this CPU has neither AVX512-BF16 nor AMX"
    else:
        lack = " and ".join(
            f"{name} is {os.environ[name]}"
            for name, values in _WITHOUT_BFLOAT16.items()
            if re.fullmatch(values, os.environ.get(name, "").upper())
        )
    if lack:
        log.warning(f"training in float32: Runtime.precision is 'mixed', but {lack}, which rules out fast bfloat16.")
    return not lack


def _explain_cpu(runtime: Runtime, found_gpus: int) -> None:
    """Logs that the learner trains on the CPU, as a warning if the host seems to have a GPU for it."""
    is_meant = runtime.learner_gpus == 0 or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_meant or not (found_gpus or shutil.which("nvidia-smi")):
        log.info("training on the CPU.")
        return
    why = f"an NVIDIA driver, and TensorFlow finds no GPU. {_HOW_TO_GET_A_GPU}"
    if found_gpus:
        why = "fewer GPUs than workers."
    log.warning(f"training on the CPU: this host has {why} Runtime.learner_gpus = 0 says that this is meant.")


def split_batch(
    devices: Devices, function: Callable[[Nest], tuple[Nest, Nest]], batch: Nest, xla: bool, threads: int
) -> tuple[Nest, Nest]:
    """Does `Backend.split`. All workers hold the same batch, and one all-reduce joins all devices' results."""
    if devices.count == 1:
        return function(batch) if threads == 1 else _split_among_threads(function, batch, threads)
    rows = nests.leaves(batch)[0].shape[0]
    key = next(_instance_keys)
    totals = []
    for index, name in enumerate(devices.names, devices.worker * len(devices.names)):
        start = index * rows // devices.count
        end = (index + 1) * rows // devices.count
        # With fewer rows than devices, one that has none computes on another's row, and contributes zeros.
        own_rows = slice(start, max(end, start + 1))
        share = nests.take(batch, own_rows)
        with tf.device(name):
            sums, values = _under_xla(function)(share) if xla else function(share)
            results = (sums, nests.map_leaves(functools.partial(_padded, own_rows, rows), values))
            flat = tf.concat([tf.reshape(leaf, [-1]) for leaf in nests.leaves(results)], 0)
            totals.append(_all_reduce(flat if end > start else tf.zeros_like(flat), devices, name, key))
    shapes = [leaf.shape for leaf in nests.leaves(results)]
    with tf.control_dependencies(totals):
        pieces = tf.split(totals[0], [math.prod(shape) for shape in shapes])
    sums, values = nests.unflatten(results, list(map(tf.reshape, pieces, shapes)))
    return sums, values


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


def _padded(own_rows: slice, rows: int, values: Array) -> Array:
    """Surrounds the `values` of `own_rows` with zeros for the other rows, so that a sum joins all devices' values."""
    per_row = values.shape[0] // (own_rows.stop - own_rows.start)
    first_axis = [own_rows.start * per_row, (rows - own_rows.stop) * per_row]
    return tf.pad(values, [first_axis, *[[0, 0]] * (values.shape.rank - 1)])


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
