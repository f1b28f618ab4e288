"""Measures the CPU, memory and GPU that a role uses, together with the processes that it has started."""

import collections
import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Mapping

import psutil

_MIB = 2**20
_GPU_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,utilization.gpu,memory.used", "--format=csv,noheader,nounits")
_GPU_TIMEOUT = 5.0

Usage = dict[str, float]


class Meter:
    """Measures this process's use once in each `period`, on a thread. `latest` is None until then, or without one."""

    def __init__(self, period: float | None, uses_gpu: bool = False) -> None:
        self.latest: Usage | None = None
        self._period = period
        self._uses_gpu = uses_gpu
        self._process = psutil.Process()

    @contextlib.contextmanager
    def running(self) -> Iterator["Meter"]:
        """Measures until the block ends."""
        closed = threading.Event()
        if self._period:
            threading.Thread(target=self._run, args=(closed,), name="resources", daemon=True).start()
        try:
            yield self
        finally:
            closed.set()

    def _run(self, closed: threading.Event) -> None:
        then = time.monotonic()
        spent, _ = usage_of(self._process)
        while not closed.wait(self._period):
            now = time.monotonic()
            seconds, memory = usage_of(self._process)
            usage = {"cpu_cores": max(0.0, seconds - spent) / (now - then), "memory_mib": memory / _MIB}
            self.latest = usage | (gpu_usage() if self._uses_gpu else {})
            then = now
            spent = seconds


def usage_of(parent: psutil.Process) -> tuple[float, int]:
    """Returns the CPU seconds so far and the bytes of memory now, of a process and all below it."""
    seconds = 0.0
    memory = 0
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
            # A forked worker shares most of its pages with the role, which has counted them.
            memory += process.memory_info().rss if process is parent else process.memory_full_info().uss
    return seconds, memory


def gpu_usage() -> Usage:
    """Returns the use of each whole GPU that is visible. In a container, the driver cannot tell whose work it is."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return {}
    try:
        lines = subprocess.run(_GPU_QUERY, capture_output=True, text=True, timeout=_GPU_TIMEOUT, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    gpus = [fields for line in lines.splitlines() if len(fields := line.split(", ")) == 4]
    if visible:
        names = [name.strip() for name in visible.split(",")]
        uuids = tuple(name for name in names if name.startswith("GPU-"))  # CUDA takes any unique prefix.
        gpus = [gpu for gpu in gpus if gpu[0] in names or gpu[1].startswith(uuids)]
    # What a device cannot measure reads "[N/A]".
    busy, memory = ([float(gpu[column]) for gpu in gpus if gpu[column].isdecimal()] for column in (2, 3))
    usage = {"gpu_busy_share": sum(busy) / len(busy) / 100} if busy else {}
    return usage | ({"gpu_memory_mib": sum(memory)} if memory else {})


def by_role(usages: Iterable[tuple[str, Mapping[str, float] | None]]) -> dict[str, float]:
    """Sums the usages for each kind of role, so that the number of metrics does not grow with the run."""
    found: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for role, usage in usages:
        for name, value in (usage or {}).items():
            found[role, name].append(float(value))
    metrics = {}
    for (role, name), values in found.items():
        key = f"resources/{role}/{name}"
        is_shared = name.startswith("gpu_")  # Learners that share a GPU each report all of it.
        metrics[key] = max(values) if is_shared else sum(values)
        if len(values) > 1 and not is_shared:
            metrics[f"{key}_max"] = max(values)
    return metrics
