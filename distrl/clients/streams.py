"""A gRPC server of two-way streams that has no threads: whoever calls `poll` does its work.

It uses the binding beneath `grpc.server`. That passes each message through three threads, which took twice as long as
all the rest of a round trip.
"""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from grpc._cython import cygrpc

_NO_FLAGS = 0
_TIMEOUT = cygrpc.CompletionType.queue_timeout


class Stream:
    """The server's end of one stream. Any thread may send.

    A message is read only when it is asked for, so a peer cannot flood this process.
    """

    def __init__(self, call: Any) -> None:
        self.on_message: Callable[[bytes], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self.is_open = True
        self._call = call
        self._lock = threading.Lock()
        self._batches: collections.deque[list[Any]] = collections.deque()  # Of operations. The first is under way.
        self._has_status = False

    def begin(self) -> None:
        """Starts to watch for the end of the stream, and asks for its first message."""
        self._call.start_server_batch([cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS)], self._on_closed)
        self._queue([cygrpc.SendInitialMetadataOperation((), _NO_FLAGS), cygrpc.ReceiveMessageOperation(_NO_FLAGS)])

    def send(self, data: bytes, then_read: bool) -> None:
        """Sends a message without blocking. With `then_read`, it also asks for the peer's next."""
        batch = [cygrpc.SendMessageOperation(data, _NO_FLAGS)]
        self._queue([*batch, cygrpc.ReceiveMessageOperation(_NO_FLAGS)] if then_read else batch)

    def end(self, code: grpc.StatusCode, details: str = "") -> None:
        """Ends the stream with a status, after what has been sent so far. It does not wait for a read."""
        with self._lock:
            if self.is_open and not self._has_status:
                self._has_status = True
                status = cygrpc.SendStatusFromServerOperation((), code.value[0], details.encode(), _NO_FLAGS)
                self._call.start_server_batch([status], lambda _: None)

    def _queue(self, batch: list[Any]) -> None:
        with self._lock:
            if self.is_open and not self._has_status:
                self._batches.append(batch)
                if len(self._batches) == 1:
                    self._call.start_server_batch(batch, self._on_batch_done)

    def _on_batch_done(self, event: Any) -> None:
        with self._lock:
            last = self._batches.popleft()[-1]
            if self._batches and not self._has_status:
                self._call.start_server_batch(self._batches[0], self._on_batch_done)
        if isinstance(last, cygrpc.ReceiveMessageOperation):
            message = last.message()
            if message is None:
                self.end(grpc.StatusCode.OK)
            elif self.is_open:
                self.on_message(message)

    def _on_closed(self, event: Any) -> None:
        self.is_open = False
        self.on_close()


class Server:
    """Serves one streaming method, and calls `on_stream` with each new stream. Raises `OSError` if it cannot listen.

    Callbacks run inside `poll`, and so one at a time.
    """

    def __init__(
        self, address: str, method: str, options: Sequence[tuple[str, int]], on_stream: Callable[[Stream], None]
    ) -> None:
        self.lock = threading.RLock()  # Held by the thread that polls.
        self._method = method.encode()
        self._on_stream = on_stream
        self._events = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options), False)
        self._server.register_completion_queue(self._events)
        if not self._server.add_http2_port(address.encode()):
            raise OSError(f"cannot listen at {address}")
        self._server.start()
        self._is_closing = False
        self._accept()

    def poll(self, seconds: float) -> bool:
        """Handles one event, and returns whether one came in time."""
        with self.lock:
            event = self._events.poll(time.time() + seconds if seconds else 0.0)
            if event.completion_type == _TIMEOUT:
                return False
            event.tag(event)
            return True

    def close(self, seconds: float) -> None:
        """Shuts down. Streams that have been ended get `seconds` to tell their peers."""
        with self.lock:
            self._is_closing = True
            deadline = time.monotonic() + seconds
            is_down = threading.Event()
            self._server.shutdown(self._events, lambda _: is_down.set())
            while not is_down.is_set():
                if time.monotonic() > deadline:
                    self._server.cancel_all_calls()
                self.poll(0.05)

    def _accept(self) -> None:
        self._server.request_call(self._events, self._events, self._on_call)

    def _on_call(self, event: Any) -> None:
        if not event.success or self._is_closing:
            return
        self._accept()
        stream = Stream(event.call)
        stream.begin()
        if event.call_details.method == self._method:
            self._on_stream(stream)
        else:
            stream.end(grpc.StatusCode.UNIMPLEMENTED, f"This server has only {self._method.decode()}.")
