"""Connects a learner's workers through TensorFlow's collectives, and aborts those when a worker has gone.

`MultiWorkerMirroredStrategy` makes the same calls, but then waits for the others in silence, with its port open to all.
"""

import concurrent.futures
import contextlib
import functools
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
import numpy as np

from distrl.backends.tensorflow.devices import CPU
from distrl.backends.workers import STARTED_EARLY, WorkerLost, WorkerPlace
from distrl.core.errors import ConfigError, RunError
from distrl.core.experiment import Runtime
from distrl.core.lazy import tf
from distrl.gateway import ports
from distrl.gateway.client import Dialer, SameRun
from distrl.gateway.server import Gateway
from distrl.gateway.tunnel import tunnel
from distrl.gateway.unix_socket import moving_to
from distrl.system.stop import Stop, start_thread

# The keys of the group and of its collectives, apart from those in `devices.py`.
_GROUP = 2
_FIRST_KEY = 1 << 30
_SHORT_WORDS = 64  # A message of up to this many int64, its length included, takes one round.
_CHECK_SECONDS = 1.0
_GET_STATUS = "/tensorflow.WorkerService/GetStatus"

log = logging.getLogger(__name__)


class TensorFlowPeers:
    """One worker's connections to the others of the same `run`. Make it before TensorFlow runs anything.

    Whoever reaches TensorFlow's server can run code in it, so it listens behind a gateway. Its client speaks only plain
    TCP, so it reaches each of the others through a tunnel.
    """

    def __init__(
        self, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, runtime: Runtime, stop: Stop
    ) -> None:
        from tensorflow.python.eager.context import context

        self.place = place
        self._runtime = runtime
        self._stop = stop
        self._context = context()
        self._others = [index for index in range(place.count) if index != place.index]
        self._lost: WorkerLost | None = None
        self._dialers = [Dialer(address, SameRun(address, lambda: run)) for address in place.addresses]
        self._channels: dict[int, grpc.Channel] = {}
        self._open = contextlib.ExitStack()
        gateway = self._open.enter_context(contextlib.closing(Gateway(listeners, run)))
        os.environ |= {"no_grpc_proxy": "127.0.0.1", "TF_GRPC_REUSE_PORT": "true"}
        try:
            self._context.configure_collective_ops(_task(0), (), device_filters=(_task(place.index),))
        except RuntimeError:
            raise ConfigError(f"Cannot join the other workers. {STARTED_EARLY}") from None
        entrances = {index: self._tunnel_to(self._dialers[index]) for index in self._others}
        own = {"job_name": "worker", "task_index": place.index, "default_session_config": self._context.config}
        with moving_to(gateway.path) as port:
            addresses = [f"127.0.0.1:{entrances.get(index, port)}" for index in range(place.count)]
            cluster = tf.train.ClusterSpec({"worker": addresses}).as_cluster_def()
            self._context.enable_collective_ops(tf.train.ServerDef(cluster=cluster, protocol="grpc", **own))
            self._context.ensure_initialized()
        gateway.is_ready = True

    def close(self) -> None:
        """Closes the gateway and the tunnels."""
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

    def exchange(self, message: bytes = b"") -> list[bytes]:
        """Returns the message of each worker, in their order. Every worker must call it."""
        framed = len(message).to_bytes(8, "little") + message
        rows = self._gather(framed[: 8 * _SHORT_WORDS], _SHORT_WORDS)
        longest = 1 + math.ceil(rows[:, 0].max() / 8)  # In words, with the length.
        if longest > _SHORT_WORDS:
            # TensorFlow remembers each size for good, so there are only eight to a doubling.
            step = 1 << (longest.bit_length() - 4)
            rows = self._gather(framed, math.ceil(longest / step) * step)
        return [row[1:].view(np.uint8)[: row[0]].tobytes() for row in rows]

    @contextlib.contextmanager
    def detecting_loss(self) -> Iterator[None]:
        """Raises `WorkerLost` in place of TensorFlow's error, if a collective in the block has lost a worker."""
        try:
            yield
        except tf.errors.OpError as error:
            if not self._lost and "ollective" not in error.message:
                raise
            time.sleep(0 if self._lost else 2 * _CHECK_SECONDS)  # The watch can tell which.
            raise self._lost or WorkerLost("a worker has broken off.") from None

    def _tunnel_to(self, dialer: Dialer) -> int:
        """Returns a port of this host that leads to a worker."""
        entrance = ports.reserve()
        self._open.enter_context(tunnel([entrance], lambda: dialer.address, dialer.check_run))
        return ports.number_of(entrance)

    def _gather(self, data: bytes, words: int) -> np.ndarray:
        """Returns each worker's `data`, padded to so many int64, as `[workers, words]`."""
        # Each size needs a key of its own. Its bit length and its first four bits tell the sizes in use apart.
        bits = words.bit_length()
        key = _FIRST_KEY + (bits << 4) + (words >> (bits - 4))
        with self.detecting_loss(), tf.device(CPU):
            gathered = tf.raw_ops.CollectiveGatherV2(
                input=np.frombuffer(data.ljust(8 * words, b"\0"), np.int64),
                group_size=self.place.count,
                group_key=_GROUP,
                instance_key=key,
                ordering_token=[],
            )
            return np.asarray(gathered).reshape(self.place.count, words)

    def _watch(self, watched: list[int]) -> None:
        """Checks on the `watched` workers until one has gone or stays silent, and then aborts every collective."""
        silent = dict.fromkeys(watched, 0.0)
        while not self._lost:
            time.sleep(_CHECK_SECONDS / 2)
            for index in watched:
                error_code = self._status_error(index)
                is_slow = error_code == grpc.StatusCode.DEADLINE_EXCEEDED
                silent[index] = silent[index] + 1.5 * _CHECK_SECONDS if is_slow else 0.0
                limit = 2 * _CHECK_SECONDS if self._stop.reason else self._runtime.heartbeat_timeout
                if error_code and (not is_slow or silent[index] > limit):
                    what = f"been silent for {limit:g} s (Runtime.heartbeat_timeout)" if is_slow else "gone"
                    self._lost = WorkerLost(f"{self._name(index)} has {what}.")
        self._context.abort_collective_ops(tf.errors.UNAVAILABLE, str(self._lost))

    def _answers(self, index: int) -> bool:
        """Dials a worker. Raises `Denied` if that has another key or run, which TensorFlow would take for silence."""
        with contextlib.suppress(OSError):
            self._channels[index] = self._dialers[index].channel()
            return not self._status_error(index)
        return False

    def _status_error(self, index: int) -> grpc.StatusCode | None:
        """Asks a worker's server for its status. TensorFlow's own call for this holds the GIL, which stalls tunnels."""
        try:
            self._channels[index].unary_unary(_GET_STATUS)(b"", timeout=_CHECK_SECONDS)
        except grpc.RpcError as error:
            return error.code()
        return None

    def _name(self, index: int) -> str:
        return f"worker {index} at {self.place.addresses[index]}"


def _task(index: int) -> str:
    return f"/job:worker/replica:0/task:{index}"
