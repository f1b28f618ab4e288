"""A process that forks others on request, since no process can fork safely once it has used gRPC or TensorFlow.

Env workers are forks of an early copy of their role. Learners and replay servers come from a process that has only
imported TensorFlow.
"""

import contextlib
import enum
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from distrl.system.process import die_with_parent

SHOW_STACK = signal.SIGUSR1  # A hung fork gets this before it is killed.
_CLOSING_SECONDS = 1.5
_STACK_SECONDS = 0.1

Target = Callable[[Any, list[int]], None]  # What a fork runs. It gets a request and the request's file descriptors.


class _Order(enum.IntEnum):
    FORK = enum.auto()
    BECOME = enum.auto()
    POLL = enum.auto()
    END = enum.auto()
    KILL = enum.auto()
    REAP = enum.auto()


class ForkServer:
    """Gives orders to a process that runs `serve`. Any thread may call it, and the caller numbers the forks.

    Only `poll` and `exit_code` wait for an answer. Once that process has died, calls raise OSError or EOFError.
    """

    def __init__(self, pipe: Connection, pid: int | None) -> None:
        self._pipe = pipe
        self._pid = pid
        self._lock = threading.Lock()

    def fork(self, number: int, request: Any, files: Sequence[int]) -> None:
        """Starts a fork that runs the server's target on `request` and on copies of `files`."""
        self._send(_Order.FORK, number, request, files)

    def become(self, request: Any, files: Sequence[int]) -> None:
        """Has the server run its target itself, which saves a process if only one is needed. It serves no more."""
        self._send(_Order.BECOME, 0, request, files)
        self._pipe.close()

    def poll(self, number: int) -> tuple[int, int | None]:
        """Returns a fork's pid and its exit code, which is None while it runs. An exit code is given only once."""
        return self._send(_Order.POLL, number)

    def end(self, number: int, is_hung: bool = False) -> None:
        """Kills a fork and all that it has started. Unless it is hung, it first gets a moment to exit by itself."""
        self._send(_Order.KILL if is_hung else _Order.END, number)

    def exit_code(self, number: int) -> int:
        """Ends a fork as `end` does, and returns its exit code."""
        return self._send(_Order.REAP, number)

    def _send(self, order: _Order, number: int, request: Any = None, files: Sequence[int] = ()) -> Any:
        with self._lock:
            self._pipe.send((order, number, request, len(files)))
            for file in files:
                reduction.send_handle(self._pipe, file, self._pid)
            return self._pipe.recv() if order in (_Order.POLL, _Order.REAP) else None


def serve(pipe: Connection, target: Target) -> list[BaseProcess]:
    """Carries out a `ForkServer`'s orders until that closes or dies. Returns the forks that are left."""
    os.register_at_fork(after_in_child=pipe.close)  # Otherwise a fork would hide this process's death.
    forks: dict[int, BaseProcess] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        for order, number, request, num_files in iter(pipe.recv, None):
            files = [reduction.recv_handle(pipe) for _ in range(num_files)]
            if order is _Order.BECOME:
                pipe.close()
                target(request, files)
                break
            if order is _Order.FORK:
                forks[number] = _forked(target, request, files)
                for file in files:
                    os.close(file)
            elif order is _Order.POLL:
                code = forks[number].exitcode
                pipe.send((forks[number].pid, code))
                if code is not None:
                    del forks[number]
            else:
                fork = forks.pop(number)
                if order is _Order.KILL and fork.pid:
                    os.kill(fork.pid, SHOW_STACK)
                _end(fork, _STACK_SECONDS if order is _Order.KILL else _CLOSING_SECONDS)
                if order is _Order.REAP:
                    pipe.send(fork.exitcode)
    return list(forks.values())


class WorkerForkServer(ForkServer):
    """Forks workers from a copy of this process as it is now, so they have its gin bindings and its env classes.

    A worker runs `work(number, pipe)`, and dies with this process.
    """

    def __init__(self, work: Callable[[int, Connection], None]) -> None:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = _forked(_serve_workers, theirs, work)
        super().__init__(ours, self._process.pid)

    def start(self, number: int) -> Connection:
        """Starts a worker, and returns the pipe to it."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self.fork(number, number, [theirs.fileno()])
        return ours

    def close(self) -> None:
        """Ends the server and its workers, which get a moment to exit by themselves."""
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        self._process.join(2 * _CLOSING_SECONDS)
        self._process.kill()
        self._process.join()


def _serve_workers(pipe: Connection, work: Callable[[int, Connection], None]) -> None:
    def run_worker(number: int, files: list[int]) -> None:
        _depend_on_parent()
        own_pipe = Connection(files[0])
        os.register_at_fork(after_in_child=own_pipe.close)  # Otherwise an env's child would hide this worker's death.
        work(number, own_pipe)

    _depend_on_parent()
    workers = serve(pipe, run_worker)
    deadline = time.monotonic() + _CLOSING_SECONDS
    for worker in workers:
        _end(worker, max(0.0, deadline - time.monotonic()))


def _depend_on_parent() -> None:
    """Makes this process die with its parent, and leaves signals to the whole process group for the role to handle."""
    die_with_parent(signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # The programs that an env starts would inherit SIG_IGN.


def _forked(function: Callable[..., None], *arguments: Any) -> BaseProcess:
    """Starts a fork that calls `function`. It is no daemon, since a daemon may start no processes of its own."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def _end(process: BaseProcess, seconds: float) -> None:
    """Waits up to `seconds` for a fork to exit, and then kills it and its descendants."""
    descendants: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.join(seconds)
    process.kill()
    process.join()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
