"""Connects a learner's workers in a ring through their gateways, and gives `torch.distributed` a group on that ring.

Gloo, NCCL and `TCPStore` each listen on ports of their own and admit whoever reaches those, so none of them is used.
"""

import concurrent.futures
import contextlib
import socket
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed

from distrl.backends.peers import CHECK_SECONDS, GatewayPeers
from distrl.backends.workers import WorkerPlace
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.types import Array
from distrl.gateway import wire
from distrl.system.stop import Stop, start_thread

# A stream starts with whether it is a link of the ring, its caller's index, and the number of workers.
_INTRODUCTION = struct.Struct("!?II")
_LENGTH = struct.Struct("!Q")  # Of each message on the ring.
_ECHO_BYTES = 1024


class TorchPeers(GatewayPeers):
    """One worker's connections to the others of the same `run`. It sends to the next, and receives from the previous.

    Checks have streams of their own, which echo, so a worker answers them while it computes.
    """

    def __init__(
        self, place: WorkerPlace, listeners: Sequence[socket.socket], run: str, runtime: Runtime, stop: Stop
    ) -> None:
        super().__init__(place, listeners, run, runtime, stop)
        self._echoes: dict[int, socket.socket] = {}
        self._links: list[socket.socket] = []  # All that this worker has opened or accepted for the ring.
        self._previous: concurrent.futures.Future[socket.socket] = concurrent.futures.Future()
        self._sender = concurrent.futures.ThreadPoolExecutor(1)
        self._open.callback(self._abort)
        start_thread("accept workers", self._accept_all, self._held(_listen(self._gateway.path)))
        self._gateway.is_ready = True

    def exchange(self, message: bytes = b"") -> list[bytes]:
        index, count = self.place.index, self.place.count
        messages = [message] * count
        for turn in range(count - 1):
            messages[index - turn - 1] = self._pass_on(np.frombuffer(messages[index - turn], np.uint8)).tobytes()
        return messages

    def add_up(self, vector: np.ndarray) -> None:
        """Replaces `vector [N]` with the sum of all workers'. Each sends under `2 * N` numbers, whatever their count.

        Each part is summed once on its way round the ring, and then copied, so all workers get the very same bits.
        """
        index, count = self.place.index, self.place.count
        parts = np.array_split(vector, count)
        for turn in range(2 * (count - 1)):
            received = self._pass_on(parts[(index - turn) % count].view(np.uint8))
            part = parts[(index - turn - 1) % count]
            if received.nbytes != part.nbytes:
                raise ConfigError(
                    "The workers' shares of a minibatch gave results of different sizes. Have the loss return the "
                    "same terms, and call the same modules, whatever its rows hold. Or use one worker."
                )
            if turn < count - 1:
                part += received.view(part.dtype)
            else:
                part[:] = received.view(part.dtype)

    def detecting_loss(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # These collectives raise `WorkerLost` themselves.

    def _pass_on(self, data: np.ndarray) -> np.ndarray:
        """Sends the bytes `data` to the next worker, and meanwhile receives those of the previous one."""
        try:
            sending = self._sender.submit(self._send, data)
            previous = self._previous.result()
            (length,) = _LENGTH.unpack(_receive(previous, _LENGTH.size).data)
            received = _receive(previous, length)
            sending.result()
        except OSError:
            raise self._loss() from None
        return received

    def _send(self, data: np.ndarray) -> None:
        try:
            self._next.sendall(_LENGTH.pack(len(data)))
            self._next.sendall(data.data)
        except OSError:
            self._abort()  # Or this worker would go on waiting to receive.
            raise

    def _connect(self, index: int) -> None:
        self._echoes[index] = self._dial(index, is_link=False)
        self._check(index)
        if index == (self.place.index + 1) % self.place.count:
            self._next = self._dial(index, is_link=True)
            self._links.append(self._next)

    def _dial(self, index: int, is_link: bool) -> socket.socket:
        stream = self._held(self._dialers[index].stream())
        stream.settimeout(None if is_link else CHECK_SECONDS)
        stream.sendall(_INTRODUCTION.pack(is_link, self.place.index, self.place.count))
        return stream

    def _check(self, index: int) -> None:
        self._echoes[index].sendall(b"\0")
        if not self._echoes[index].recv(_ECHO_BYTES):
            raise ConnectionError("the worker has closed the stream")

    def _abort(self) -> None:
        self._gateway.is_ready = False  # A worker that has started over waits for this one's next start.
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._previous.set_exception(ConnectionError("the previous worker has never joined"))
        for link in self._links:
            _shut_down(link)

    def _accept_all(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                start_thread("serve a worker", self._serve, self._held(listener.accept()[0]))

    def _serve(self, stream: socket.socket) -> None:
        """Takes the previous worker's link, or echoes checks. A link from a worker with another list is left unread."""
        with contextlib.suppress(OSError, concurrent.futures.InvalidStateError):
            if wire.read_opening(stream) != wire.stream_opening():
                _shut_down(stream)
                return
            is_link, index, count = _INTRODUCTION.unpack(_receive(stream, _INTRODUCTION.size).data)
            if not is_link:
                while data := stream.recv(_ECHO_BYTES):
                    stream.sendall(data)
            elif count == self.place.count and (index + 1) % count == self.place.index:
                self._links.append(stream)
                self._previous.set_result(stream)

    def _held(self, stream: socket.socket) -> socket.socket:
        """Returns `stream`, which `close` will end."""
        self._open.enter_context(stream)
        self._open.callback(_shut_down, stream)
        return stream


class RingGroup(torch.distributed.ProcessGroup):
    """A process group whose one collective is a sum over `peers`. A GPU's tensor passes through the host's memory.

    It is not made the default group, or a user's module might start collectives that only one worker reaches.
    """

    def __init__(self, peers: TorchPeers) -> None:
        super().__init__(peers.place.index, peers.place.count)
        self._peers = peers

    def allreduce(self, tensors: list[Array], options: Any = None) -> Any:
        for tensor in tensors:
            on_host = tensor.cpu()
            self._peers.add_up(on_host.view(-1).numpy())
            tensor.copy_(on_host)
        return _Finished()


class _Finished(torch.distributed.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


def _listen(path: str) -> socket.socket:
    return socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def _receive(stream: socket.socket, size: int) -> np.ndarray:
    """Returns the next `size` bytes. Raises `OSError` if the stream ends before."""
    data = np.empty(size, np.uint8)
    rest = data.data
    while rest:
        if not (count := stream.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the worker has closed the stream")
        rest = rest[count:]
    return data


def _shut_down(stream: socket.socket) -> None:
    """Ends whatever a thread is waiting for on `stream`."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(stream, socket.SHUT_RDWR)  # A TLS socket's own is not for other threads.
