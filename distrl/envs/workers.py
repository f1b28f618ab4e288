"""A batch of envs spread over worker processes."""

import atexit
import contextlib
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import RunError
from distrl.core.nests import Nest
from distrl.core.process import die_with_parent
from distrl.envs.batch import Envs, Tick
from distrl.envs.spaces import EnvError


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
            process = context.Process(
                target=_work, args=(make_share, range(share[0], share[-1] + 1), theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        # At exit, multiprocessing sends its children SIGTERM, which these ignore, and then waits for them for ever.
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
            if isinstance(reply, RunError):
                raise reply
        return replies


def _work(make_share: Callable[[range], Envs], share: range, pipe: Connection) -> None:
    die_with_parent(signal.SIGKILL)
    # A signal to the whole process group is the parent's to handle.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Some envs draw from NumPy's global stream, and a fork gives every worker the same copy of it.
    np.random.seed()  # noqa: NPY002
    try:
        with contextlib.closing(make_share(share)) as envs:
            pipe.send(envs.spaces)
            for method, argument in iter(pipe.recv, None):
                pipe.send(getattr(envs, method)(argument))
    except RunError as error:
        pipe.send(error)
    except Exception:
        pipe.send(EnvError(f"An env failed in its worker process:\n{traceback.format_exc()}"))
