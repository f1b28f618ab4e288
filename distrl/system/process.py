"""Ties this process to its parent, ends it, and redirects its output streams, also for native code."""

import contextlib
import ctypes
import os
import re
import select
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.

exit_at_once = os._exit  # The real one, which a role keeps from its envs.


def die_with_parent(signal_number: int) -> None:
    """Has the kernel send this process a signal when its parent dies, even by SIGKILL. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal_number))


@contextlib.contextmanager
def exit_if_stdout_closes() -> Iterator[None]:
    """Exits quietly, as other programs do, if the reader of stdout has left. An env's own broken pipe is an error."""
    try:
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # An env may have closed it.
                sys.stdout.flush()
    except BrokenPipeError:
        stdout = select.poll()
        stdout.register(1, select.POLLERR)
        if not stdout.poll(0):
            raise
        exit_at_once(128 + signal.SIGPIPE)


@contextlib.contextmanager
def native_output_hidden() -> Iterator[None]:
    """Hides what C++ code prints, for a moment. Python's own writes to stdout and stderr are hidden with it."""
    with Path(os.devnull).open("w") as nowhere, _output_to(nowhere):
        yield


@contextlib.contextmanager
def native_output_filtered(path: Path, notices: bytes) -> Iterator[None]:
    """Holds output in `path`, and then prints it: all of it after an error, or else what does not match `notices`.

    If the process dies meanwhile, the next call prints it.
    """
    try:
        with path.open("a") as file:
            earlier = file.tell()
            with _output_to(file):
                yield
        held = path.read_bytes()
        path.write_bytes(held[:earlier] + re.sub(rb"(?m)^(%s).*\n" % notices, b"", held[earlier:]))
    finally:
        with contextlib.suppress(OSError):
            os.write(2, path.read_bytes())
            path.unlink()


@contextlib.contextmanager
def _output_to(file: IO[str]) -> Iterator[None]:
    """Redirects the descriptors of stdout and stderr to `file` during the block."""
    with contextlib.suppress(ValueError):  # An env may have closed it.
        sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what an env prints, from Python, native code or a child process, out of output that a program reads."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)  # C would write out its buffer at exit, after that output.
        os.dup2(saved, 1)
        os.close(saved)


def say(line: str) -> None:
    """Prints a line for the user to stderr. The terminal may have gone, and that must not stop a clean-up."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Otherwise each goes back to the system, and every page of the next one faults.

    Images then pass from a collector to a learner 1.5 times as fast. It is not for a server, whose size is watched.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for size in (32 << 20, 256 << 20):  # Before version 2.35, it takes only the first.
            mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)  # The size of a thread's heap, which then stays when it is empty.
