"""Which devices a learner takes, and what it says about them."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from typing import Any

from distrl.backends.workers import STARTED_EARLY, WorkerPlace
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.lazy import tf
from distrl.learning.devices import CPU, Devices, use_devices
from distrl.system.machine import cpu_has_bfloat16

_FIRST_WITHOUT_KERNELS = (9, 0)  # The compute capability. TensorFlow 2.15 has only PTX for it.
_FIRST_WITH_BFLOAT16 = (8, 0)
# Variables, and their values, that keep oneDNN from a CPU's bfloat16 instructions. Under a cap it may abort instead.
_CAP = r"(SSE|AVX)(?!.*(BF16|FP16|AMX)).*"
_WITHOUT_BFLOAT16 = {"TF_ENABLE_ONEDNN_OPTS": "0|FALSE", "ONEDNN_MAX_CPU_ISA": _CAP, "DNNL_MAX_CPU_ISA": _CAP}
_HOW_TO_GET_ONE = "It needs distrl's gpu extra, an NVIDIA driver, and a GPU that CUDA_VISIBLE_DEVICES leaves it."

log = logging.getLogger(__name__)


def take_devices(runtime: Runtime, place: WorkerPlace) -> str:
    """Call it before TensorFlow runs anything. Returns their name, for people."""
    found = tf.config.list_physical_devices("GPU")
    gpus = own_gpus(found, runtime.learner_gpus, place)
    try:
        tf.config.set_visible_devices(gpus, "GPU")
    except RuntimeError:
        if not gpus or gpus[0] != found[0]:
            raise ConfigError(f"Cannot choose this learner's GPUs. {STARTED_EARLY}") from None
    names = [f"/device:GPU:{index}" for index in range(len(gpus))]
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
    mixed = runtime.precision == "mixed" and _has_bfloat16(details.get("compute_capability", (0, 0)) if gpus else None)
    use_devices(Devices(names or [CPU], place.index, place.count, runtime.xla, mixed))
    if not gpus:
        _explain_cpu(runtime, len(found))
        return "CPU"
    name = f"{len(gpus)} x " * (len(gpus) > 1) + details.get("device_name", "GPU")
    log.info(f"training on {name}.")
    if details.get("compute_capability", (0, 0)) >= _FIRST_WITHOUT_KERNELS:
        log.warning(
            f"TensorFlow 2.15 has no machine code for {name}, so the first updates wait, perhaps for minutes, while "
            f"the driver compiles it. Later starts find it in {os.environ.get('CUDA_CACHE_PATH', '~/.nv')} "
            "(CUDA_CACHE_PATH)."
        )
    return str(name)


def own_gpus(found: Sequence[Any], asked: int | None, place: WorkerPlace) -> list[Any]:
    """The workers on one host take theirs in turn."""
    each = int(len(found) >= place.on_host) if asked is None else asked
    if each * place.on_host > len(found):
        among = f" for each of {place.on_host} workers on this host" * (place.on_host > 1)
        raise ConfigError(
            f"Runtime.learner_gpus is {each}{among}, but TensorFlow finds {len(found) or 'none'}. {_HOW_TO_GET_ONE} "
            "Or lower the setting; 0 is the CPU."
        )
    return list(found[place.index_on_host * each :][:each])


def _has_bfloat16(capability: tuple[int, int] | None) -> bool:
    """Of a GPU with that compute capability, or else of the CPU. It warns if not."""
    if capability:
        lack = "this GPU is older than Ampere" * (capability < _FIRST_WITH_BFLOAT16)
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


def _explain_cpu(runtime: Runtime, found: int) -> None:
    is_meant = runtime.learner_gpus == 0 or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_meant or not (found or shutil.which("nvidia-smi")):
        log.info("training on the CPU.")
        return
    why = "fewer GPUs than workers." if found else f"an NVIDIA driver, and TensorFlow finds no GPU. {_HOW_TO_GET_ONE}"
    log.warning(f"training on the CPU: this host has {why} Runtime.learner_gpus = 0 says that this is meant.")
