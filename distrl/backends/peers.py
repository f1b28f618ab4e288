"""What the workers of every backend do alike: they meet through their gateways, and notice when one has gone."""

import abc
import concurrent.futures
import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from distrl.backends.workers import WorkerLost, WorkerPlace
from distrl.core.errors import RunError
from distrl.core.experiment import Runtime
from distrl.gateway.client import Dialer, SameRun
from distrl.gateway.server import Gateway
from distrl.system.stop import Stop, start_thread

CHECK_SECONDS = 1.0  # That a worker has to answer one check.


class GatewayPeers(abc.ABC):
    """The base of `Peers` for the workers of one `run`. A subclass serves at the path of this worker's gateway."""

    def __init__(
        self, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, runtime: Runtime, stop: Stop
    ) -> None:
        self.place = place
        self._runtime = runtime
        self._stop = stop
        self._others = [index for index in range(place.count) if index != place.index]
        self._lost: WorkerLost | None = None
        self._has_lost = threading.Event()
        self._dialers = [Dialer(address, SameRun(address, lambda: run)) for address in place.addresses]
        self._open = contextlib.ExitStack()
        self._gateway = self._open.enter_context(contextlib.closing(Gateway(listeners, run)))

    def close(self) -> None:
        """Closes the gateway, and the ways to the others."""
        self._open.close()

    def join(self, wait: Callable[[str, Callable[[], bool]], Any]) -> None:
        """Returns once every worker has joined, and raises `RunError` after `connect_timeout`."""
        limit = self._runtime.connect_timeout
        deadline = time.monotonic() + limit

        def wait_in_time(what: str, is_ready: Callable[[], bool]) -> None:
            def in_time() -> bool:
                if time.monotonic() > deadline:
                    raise RunError(f"Gave up after {limit:g} s (Runtime.connect_timeout) on {what}.")
                return is_ready()

            wait(what, in_time)

        for index in self._others:
            wait_in_time(f"{self._name(index)}, which does not answer", functools.partial(self._answers, index))
        # The first watches all, and the others watch the first, which starts over if any is lost.
        start_thread("watch workers", self._watch, [0] if self.place.index else self._others)
        # Workers whose lists differ may answer each other, and yet their first collective never returns.
        greeting = concurrent.futures.ThreadPoolExecutor(1).submit(self.exchange)
        wait_in_time("the other workers, which answer but have not joined this one", greeting.done)
        greeting.result()

    @abc.abstractmethod
    def exchange(self, message: bytes = b"") -> list[bytes]:
        """Returns the message of each worker, in their order. Every worker must call it."""

    @abc.abstractmethod
    def _connect(self, index: int) -> None:
        """Dials a worker. Raises `OSError` unless it answers, and `Denied` if it has another key or run."""

    @abc.abstractmethod
    def _check(self, index: int) -> None:
        """Raises `TimeoutError` if a worker is silent for `CHECK_SECONDS`, and another `OSError` if it has gone."""

    @abc.abstractmethod
    def _abort(self) -> None:
        """Makes the current collective fail, and all later ones."""

    def _loss(self) -> WorkerLost:
        """Returns the error for a collective that has failed. It gives the watch a moment to tell who is lost."""
        self._has_lost.wait(2 * CHECK_SECONDS)
        return self._lost or WorkerLost("a worker has broken off.")

    def _answers(self, index: int) -> bool:
        with contextlib.suppress(OSError):
            self._connect(index)
            return True
        return False

    def _watch(self, watched: list[int]) -> None:
        """Checks on the `watched` workers until one has gone or stays silent, and then aborts every collective."""
        silent = dict.fromkeys(watched, 0.0)
        while not self._lost:
            time.sleep(CHECK_SECONDS / 2)
            for index in watched:
                try:
                    self._check(index)
                    silent[index] = 0.0
                except TimeoutError:
                    silent[index] += 1.5 * CHECK_SECONDS
                    limit = 2 * CHECK_SECONDS if self._stop.reason else self._runtime.heartbeat_timeout
                    if silent[index] > limit:
                        words = f"has been silent for {limit:g} s (Runtime.heartbeat_timeout)"
                        self._lost = WorkerLost(f"{self._name(index)} {words}.")
                except OSError:
                    self._lost = WorkerLost(f"{self._name(index)} has gone.")
        self._has_lost.set()
        self._abort()

    def _name(self, index: int) -> str:
        return f"worker {index} at {self.place.addresses[index]}"
