"""Finds the cores and the memory that this process may use, and refuses what would not fit in that memory."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from distrl.core.errors import ConfigError

_NOISE_BYTES = 32 << 20  # A process may grow by this much for other reasons than its envs.
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The limit, the use, and the line of memory.stat that counts file cache: in version 2 of cgroups, and in version 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


class Memory(NamedTuple):
    """The memory that a process may use, in bytes. As text, it is a clause for a message."""

    free: int
    total: int
    source: str  # What sets the limit.

    def to_plan_with(self, is_deterministic: bool) -> int:
        """Returns the bytes that a size may be chosen by. What is free varies, which a deterministic run must not."""
        return self.total // 2 if is_deterministic else self.free

    def __str__(self) -> str:
        return f"{in_units(self.free)} is at hand ({self.source})"


def in_units(size: float) -> str:
    """Returns a number of bytes as text, such as "1.5 GB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size = min(size, 1e300) / 1000
    return f"{size:.3g} TB"


def memory() -> Memory:
    """Returns the memory under whichever limit leaves the least: the machine's, a container's or a ulimit."""
    machine = psutil.virtual_memory()
    return min([Memory(machine.available, machine.total, "on this machine"), *_cgroup_memory(), *_process_memory()])


def require_memory(needed: float, what: str, fix: str) -> None:
    """Raises `ConfigError` if `needed` bytes are not free. `what` is a plural noun, and `fix` a sentence."""
    at_hand = memory()
    if needed > at_hand.free:
        raise ConfigError(f"{what} need about {in_units(needed)}, and {at_hand}. {fix}")


def require_memory_for_envs(count: int, needed: float) -> None:
    """Raises `ConfigError` if `count` envs need more bytes than are free."""
    require_memory(needed, f"{count:,} envs", "Lower Experiment.num_envs, or in eval Experiment.num_eval_envs.")


class EnvGrowth:
    """Refuses a batch of `size` envs as soon as those made so far show that the rest will not fit in memory."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._after_first = 0  # The first env also pays for imports, so it is left out.

    def check(self, made: int) -> None:
        """Takes a measurement when `made` envs exist, if that is a power of two."""
        if made & (made - 1):
            return
        used = psutil.Process().memory_info().rss
        if made == 1:
            self._after_first = used
        elif used > self._after_first + _NOISE_BYTES:
            each = (used - self._after_first) / (made - 1)
            require_memory_for_envs(self._size, each * (self._size - made))


def usable_cores() -> int:
    """Returns how many cores this process may use, within its affinity and its container's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _cpu_quotas())])


def cpu_has(*features: str) -> bool:
    """Returns whether Linux lists any of the features for this CPU, such as `avx512f`."""
    return sys.platform == "linux" and not set(features).isdisjoint(Path("/proc/cpuinfo").read_text().split())


def cpu_has_bfloat16() -> bool:
    """Returns whether this CPU has instructions for bfloat16."""
    return cpu_has("avx512_bf16", "amx_bf16")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of those above it, since the limit of each applies."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (path, *path.parents))


def _cpu_quotas() -> Iterator[float]:
    """Yields the quota of each cgroup that has one, in cores."""
    for folder in _cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No quota reads "max".
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    yield quota / period


def _cgroup_memory() -> Iterator[Memory]:
    """Yields the memory of each cgroup that has a limit. Its file cache counts as free."""
    for folder in _cgroup_folders("memory"):
        for limit_file, use_file, cache_lines in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(counts.get(line, 0)) for line in cache_lines)
                yield Memory(max(0, limit - use + cache), limit, f"under a cgroup limit of {in_units(limit)}")


def _process_memory() -> Iterator[Memory]:
    """Yields the memory under each ulimit that is set."""
    if sys.platform != "linux":
        return
    for kind, counter, flag in ((psutil.RLIMIT_DATA, "data", "-d"), (psutil.RLIMIT_AS, "vms", "-v")):
        limit = psutil.Process().rlimit(kind)[0]
        if limit != psutil.RLIM_INFINITY:
            use = getattr(psutil.Process().memory_info(), counter, 0)
            yield Memory(max(0, limit - use), limit, f"under a ulimit {flag} of {in_units(limit)}")
