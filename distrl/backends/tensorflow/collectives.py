"""Connects a learner's workers through TensorFlow's collectives, and aborts those when a worker has gone.

`MultiWorkerMirroredStrategy` makes the same calls, but then waits for the others in silence, with its port open to all.
"""

import contextlib
import math
import os
import socket
from collections.abc import Iterator, Sequence

import grpc
import numpy as np

from distrl.backends.peers import CHECK_SECONDS, GatewayPeers
from distrl.backends.tensorflow.devices import CPU
from distrl.backends.workers import STARTED_EARLY, WorkerPlace
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.lazy import tf
from distrl.gateway import ports
from distrl.gateway.client import Dialer
from distrl.gateway.tunnel import tunnel
from distrl.gateway.unix_socket import moving_to
from distrl.system.stop import Stop

# The keys of the group and of its collectives, apart from those in `devices.py`.
_GROUP = 2
_FIRST_KEY = 1 << 30
_SHORT_WORDS = 64  # A message of up to this many int64, its length included, takes one round.
_GET_STATUS = "/tensorflow.WorkerService/GetStatus"


class TensorFlowPeers(GatewayPeers):
    """One worker's connections to the others of the same `run`. Make it before TensorFlow runs anything.

    Whoever reaches TensorFlow's server can run code in it, so it listens behind a gateway. Its client speaks only plain
    TCP, so it reaches each of the others through a tunnel.
    """

    def __init__(
        self, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, runtime: Runtime, stop: Stop
    ) -> None:
        from tensorflow.python.eager.context import context

        super().__init__(place, listeners, run, runtime, stop)
        self._context = context()
        self._channels: dict[int, grpc.Channel] = {}
        os.environ |= {"no_grpc_proxy": "127.0.0.1", "TF_GRPC_REUSE_PORT": "true"}
        try:
            self._context.configure_collective_ops(_task(0), (), device_filters=(_task(place.index),))
        except RuntimeError:
            raise ConfigError(f"Cannot join the other workers. {STARTED_EARLY}") from None
        entrances = {index: self._tunnel_to(self._dialers[index]) for index in self._others}
        own = {"job_name": "worker", "task_index": place.index, "default_session_config": self._context.config}
        with moving_to(self._gateway.path) as port:
            addresses = [f"127.0.0.1:{entrances.get(index, port)}" for index in range(place.count)]
            cluster = tf.train.ClusterSpec({"worker": addresses}).as_cluster_def()
            self._context.enable_collective_ops(tf.train.ServerDef(cluster=cluster, protocol="grpc", **own))
            self._context.ensure_initialized()
        self._gateway.is_ready = True

    def exchange(self, message: bytes = b"") -> list[bytes]:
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
            raise self._loss() from None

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

    def _connect(self, index: int) -> None:
        # By itself, TensorFlow would take another key or run for silence.
        self._channels[index] = self._dialers[index].channel()
        self._check(index)

    def _check(self, index: int) -> None:
        """Asks a worker's server for its status. TensorFlow's own call for this holds the GIL, which stalls tunnels."""
        try:
            self._channels[index].unary_unary(_GET_STATUS)(b"", timeout=CHECK_SECONDS)
        except grpc.RpcError as error:
            raise (TimeoutError if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else ConnectionError) from None

    def _abort(self) -> None:
        self._context.abort_collective_ops(tf.errors.UNAVAILABLE, str(self._lost))


def _task(index: int) -> str:
    return f"/job:worker/replica:0/task:{index}"
