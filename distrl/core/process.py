"""Facts about this process that Python has no call for."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def die_with_parent(signal_number: int) -> None:
    """Has the kernel send this process a signal when its parent dies, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal_number))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


@contextlib.contextmanager
def native_output_hidden() -> Iterator[None]:
    """Hides what C++ code prints. Python's own writes to stdout and stderr are hidden with it."""
    sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with Path(os.devnull).open("w") as nowhere:
            for descriptor in saved:
                os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
