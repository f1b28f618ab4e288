"""What every backend does alike as it chooses a learner's devices and precision, and shares a minibatch among them."""

import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrl.backends.protocol import TrainingOps
from distrl.backends.workers import WorkerPlace
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.nests import Nest
from distrl.core.types import Array
from distrl.system.machine import cpu_has_bfloat16

_FIRST_WITH_BFLOAT16 = (8, 0)  # The compute capability.
# Variables, and their values, that keep oneDNN from a CPU's bfloat16 instructions. Under a cap it may abort instead.
_CAP = r"(SSE|AVX)(?!.*(BF16|FP16|AMX)).*"
_WITHOUT_BFLOAT16 = {"TF_ENABLE_ONEDNN_OPTS": "0|FALSE", "ONEDNN_MAX_CPU_ISA": _CAP, "DNNL_MAX_CPU_ISA": _CAP}

log = logging.getLogger(__name__)


class Gpus(NamedTuple):
    """The GPUs that a `framework` has `found`, and the `package` that it needs for any."""

    found: Sequence[Any]
    framework: str
    package: str

    def of_worker(self, asked: int | None, place: WorkerPlace) -> list[Any]:
        """Returns a worker's share. The workers on one host take theirs in turn."""
        each = int(len(self.found) >= place.on_host) if asked is None else asked
        if each * place.on_host > len(self.found):
            among = f" for each of {place.on_host} workers on this host" if place.on_host > 1 else ""
            raise ConfigError(
                f"Runtime.learner_gpus is {each}{among}, but {self.framework} finds {len(self.found) or 'none'}. "
                f"{self._advice} Or lower the setting; 0 is the CPU."
            )
        first = place.index_on_host * each
        return list(self.found[first : first + each])

    def require_for_acting(self) -> None:
        """Raises `ConfigError` unless a collector has one."""
        if not self.found:
            raise ConfigError(
                f"Runtime.inference_device is 'gpu', but this collector's {self.framework} finds none. {self._advice} "
                "Or set it to 'cpu'."
            )

    def explain_cpu(self, runtime: Runtime) -> None:
        """Logs that the learner trains on the CPU, as a warning if the host seems to have a GPU for it."""
        is_meant = runtime.learner_gpus == 0 or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if is_meant or not (self.found or shutil.which("nvidia-smi")):
            log.info("training on the CPU.")
            return
        why = f"an NVIDIA driver, and {self.framework} finds no GPU. {self._advice}"
        if self.found:
            why = "fewer GPUs than workers."
        log.warning(f"training on the CPU: this host has {why} Runtime.learner_gpus = 0 says that this is meant.")

    @property
    def _advice(self) -> str:
        return f"It needs {self.package}, an NVIDIA driver, and a GPU that CUDA_VISIBLE_DEVICES leaves it."


def is_mixed(precision: str, capability: tuple[int, int] | None, workers: int = 1) -> bool:
    """Returns whether to use bfloat16 on a GPU of that compute capability, or else on the CPU."""
    # 'auto' leaves it off on a GPU, where it is untested, and for several workers, whose CPUs may differ.
    if precision == "float32" or (precision == "auto" and (capability or workers > 1)):
        return False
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
    if lack and precision == "mixed":
        log.warning(f"training in float32: Runtime.precision is 'mixed', but {lack}, which rules out fast bfloat16.")
    return not lack


def announce_mixed_precision() -> None:
    log.info("training in mixed precision: bfloat16 for any convolution or wide hidden layer of distrl's own.")


def pack_share(
    ops: TrainingOps, function: Callable[[Nest], tuple[Nest, Nest]], batch: Nest, index: int, count: int
) -> tuple[Array, Nest]:
    """Calls the `function` of `Backend.split` on the rows of device `index` of `count`.

    Returns its results as one vector, and as they are. The sum of all devices' vectors goes to `unpack_total`.
    """
    rows = nests.leaves(batch)[0].shape[0]
    start = index * rows // count
    end = (index + 1) * rows // count
    # With fewer rows than devices, one that has none computes on another's row, and contributes zeros.
    size = max(end - start, 1)

    def padded(values: Array) -> Array:
        """Surrounds `values` with zeros for the other rows, so that a sum joins all devices' values."""
        per_row = values.shape[0] // size
        first_axis = [start * per_row, (rows - start - size) * per_row]
        return ops.pad(values, [first_axis, *[[0, 0]] * (len(values.shape) - 1)])

    sums, values = function(nests.take(batch, slice(start, start + size)))
    results = (sums, nests.map_leaves(padded, values))
    flat = ops.cast(ops.concat([ops.reshape(leaf, [-1]) for leaf in nests.leaves(results)]), np.float32)
    return flat if end > start else ops.zeros_like(flat), results


def unpack_total(ops: TrainingOps, total: Array, results: Nest) -> tuple[Nest, Nest]:
    """Returns the vector `total` in the shapes of one device's `results`."""
    shapes = [leaf.shape for leaf in nests.leaves(results)]
    pieces = ops.split_sizes(total, [math.prod(shape) for shape in shapes])
    sums, values = nests.unflatten(results, list(map(ops.reshape, pieces, shapes)))
    return sums, values
