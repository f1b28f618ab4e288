"""A process that forks workers for its parent, which cannot do so safely once it has used gRPC or TensorFlow."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import psutil

from distrl.system.process import die_with_parent

SHOW_STACK = signal.SIGUSR1
_CLOSING_SECONDS, _STACK_SECONDS = 1.5, 0.1
_FORK = multiprocessing.get_context("fork")

Work = Callable[[int, Connection], None]


class Nursery:
    """Forking lets workers use gin bindings and envs defined anywhere. Only `exit_code` and `close` wait."""

    def __init__(self, work: Work) -> None:
        self._pipe, theirs = _FORK.Pipe()
        # No process here is a daemon, which could start none of its own.
        self._process = _FORK.Process(target=_serve, args=(work, theirs))
        self._process.start()
        theirs.close()

    def start(self, worker: int) -> Connection:
        ours, theirs = _FORK.Pipe()
        with theirs:
            self._pipe.send(("start", worker))
            reduction.send_handle(self._pipe, theirs.fileno(), self._process.pid)
        return ours

    def end(self, worker: int, is_hung: bool = False) -> None:
        self._pipe.send(("kill" if is_hung else "end", worker))

    def exit_code(self, worker: int) -> int:
        """Of one that has died. It takes the place of `end`."""
        self._pipe.send(("reap", worker))
        return int(self._pipe.recv())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        self._process.join(2 * _CLOSING_SECONDS)
        self._process.kill()
        self._process.join()


def _serve(work: Work, pipe: Connection) -> None:
    _become_a_helper(pipe)
    workers: dict[int, BaseProcess] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        for order, worker in iter(pipe.recv, None):
            if order == "start":
                with Connection(reduction.recv_handle(pipe)) as theirs:
                    workers[worker] = _FORK.Process(target=_run, args=(work, worker, theirs))
                    workers[worker].start()
                continue
            process = workers.pop(worker)
            if order == "kill" and process.pid:
                os.kill(process.pid, SHOW_STACK)
            _end(process, _STACK_SECONDS if order == "kill" else _CLOSING_SECONDS)
            if order == "reap":
                pipe.send(process.exitcode)
    deadline = time.monotonic() + _CLOSING_SECONDS
    for process in workers.values():
        _end(process, max(0.0, deadline - time.monotonic()))


def _run(work: Work, worker: int, pipe: Connection) -> None:
    _become_a_helper(pipe)
    work(worker, pipe)


def _become_a_helper(pipe: Connection) -> None:
    die_with_parent(signal.SIGKILL)
    # A signal to the whole process group is the role's to handle. Ignoring it would pass on to the envs' programs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=pipe.close)  # Or a child would hide this process's death.


def _end(process: BaseProcess, seconds: float) -> None:
    """With whatever its envs have started."""
    children: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
    process.join(seconds)
    process.kill()
    process.join()
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
