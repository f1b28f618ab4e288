"""A batch of envs spread over worker processes."""

import atexit
import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from distrl.core import nests
from distrl.core.errors import InAnotherProcess, RunError, trace_of
from distrl.core.nests import Nest
from distrl.core.process import die_with_parent
from distrl.envs.batch import Envs, Tick
from distrl.envs.spaces import EnvError


class _Failure(NamedTuple):
    error: RunError
    trace: str


class SubprocessEnvs:
    """Each worker steps a share of the envs, so that a tick costs one message per worker and not one per env.

    Workers are forked, which lets them use gin bindings and envs defined anywhere. Make them before the process opens
    a connection or runs TensorFlow.
    """

    def __init__(self, make_share: Callable[[range], Envs], size: int, workers: int) -> None:
        self.size = size
        shares = np.array_split(np.arange(size), min(workers, size))
        self._slices = [slice(share[0], share[-1] + 1) for share in shares]
        self._pipes, self._processes = [], []
        context = multiprocessing.get_context("fork")
        for share in shares:
            ours, theirs = context.Pipe()
            # Not a daemon, which could start no process of its own.
            process = context.Process(target=_work, args=(make_share, range(share[0], share[-1] + 1), theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        # At exit, multiprocessing would wait for the workers for ever.
        atexit.register(self.close)
        try:
            self.spaces = self._replies()[0]
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: Sequence[int]) -> Tick:
        return self._call("reset", [seeds[share] for share in self._slices])

    def step(self, actions: dict[str, Nest]) -> Tick:
        return self._call("step", [nests.take(actions, share) for share in self._slices])

    def close(self) -> None:
        atexit.unregister(self.close)
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for process in self._processes:
            process.join(1.0)
            process.kill()
            process.join()

    def _call(self, method: str, arguments: list[Any]) -> Tick:
        for pipe, argument in zip(self._pipes, arguments, strict=True):
            with contextlib.suppress(BrokenPipeError):  # Reading the reply reports it.
                pipe.send((method, argument))
        return nests.concatenate(self._replies())

    def _replies(self) -> list[Any]:
        try:
            replies = [pipe.recv() for pipe in self._pipes]
        except (EOFError, ConnectionError):
            raise EnvError("An env's worker process died. Try vectorization='plain' to see why.") from None
        for reply in replies:
            if isinstance(reply, _Failure):
                raise reply.error from (InAnotherProcess(reply.trace) if reply.trace else None)
        return replies


def _work(make_share: Callable[[range], Envs], share: range, pipe: Connection) -> None:
    die_with_parent(signal.SIGKILL)
    # A signal to the whole process group is the parent's to handle. Ignoring it would pass on to the envs' programs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=pipe.close)  # Or an env's child would hide this worker's death.
    with contextlib.ExitStack() as stack:
        try:
            envs = stack.enter_context(contextlib.closing(make_share(share)))
            pipe.send(envs.spaces)
            for method, argument in iter(pipe.recv, None):
                pipe.send(getattr(envs, method)(argument))
        except RunError as error:
            pipe.send(_Failure(error, trace_of(error.__cause__)))
        except (Exception, SystemExit) as error:
            message = f"An env failed in its worker process: {type(error).__name__}: {error}"
            pipe.send(_Failure(EnvError(message), trace_of(error)))
