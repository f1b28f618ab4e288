"""A collector's gRPC server. It only passes messages: the policy runs in the thread that reads the batch."""

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from distrl.config.env_description import EnvDescription
from distrl.core.errors import ConfigError, differences
from distrl.core.specs import flat_spaces
from distrl.core.threads import start_thread
from distrl.envs.batch import AGENT
from distrl.envs.external import ClientEnvs
from distrl.outside import protocol
from distrl.outside.guest import Guest
from distrl.outside.protocol import Reply, Request

_WORD_SECONDS, _PARTING_SECONDS = 1.0, 1.0
_SPARE_STREAMS = 16  # For telling those that come too late why.
_OPTIONS = [
    *protocol.OPTIONS,
    ("grpc.so_reuseport", 0),
    # Pings find a client whose host has gone without closing its connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Port:
    """Clients wait until it is opened. `settings` are those that a `distrl-env` must have, if the run has its own."""

    def __init__(self, number: int, is_loopback: bool, most_envs: int, settings: dict[str, str] | None) -> None:
        self.address, self.most_envs = f"{'127.0.0.1' if is_loopback else '[::]'}:{number}", most_envs
        self.explain: Callable[[], str] = lambda: "starting"  # What the collector is doing.
        self.offered: EnvDescription | None = None  # By the first `distrl-env`.
        self._settings, self._opened = settings, threading.Event()
        self._batches: dict[bool, ClientEnvs] = {}  # By whether they are greedy.
        self._guests: set[Guest] = set()
        self._ending: tuple[Any, str] | None = None
        streams = 2 * most_envs + _SPARE_STREAMS
        methods = {protocol.METHOD: grpc.stream_stream_rpc_method_handler(self._play)}
        handlers = [grpc.method_handlers_generic_handler(protocol.SERVICE, methods)]
        self._server = grpc.server(concurrent.futures.ThreadPoolExecutor(streams), handlers, None, _OPTIONS, streams)
        try:
            self._server.add_insecure_port(self.address)
        except RuntimeError:
            fix = "Stop what uses that port, or change Runtime.client_port."
            raise ConfigError(f"Cannot take clients at {self.address}. {fix}") from None
        self._server.start()

    def open(self, training: ClientEnvs, greedy: ClientEnvs) -> None:
        self._batches = {False: training, True: greedy}
        self._opened.set()

    def close(self, run_ending: str | None = None) -> None:
        """With no `run_ending`, clients wait for the next collector."""
        away = (grpc.StatusCode.UNAVAILABLE, "the collector has stopped")
        self._ending = self._ending or ((grpc.StatusCode.OUT_OF_RANGE, run_ending) if run_ending else away)
        self._opened.set()
        for guest in self._guests.copy():
            guest.replies.put(None)
        self._server.stop(_PARTING_SECONDS).wait(2 * _PARTING_SECONDS)

    def _play(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        hello = _hello(requests, context)
        description = self._description(hello, context)
        while not self._opened.wait(_WORD_SECONDS):
            yield self._waiting()
        if self._ending:
            context.abort(*self._ending)
        batch, count = self._batches[hello.greedy], hello.num_envs or 1
        _check_spaces(batch, description, hello.greedy, context)
        envs = batch.admit(count)
        if envs is None:
            full = f"The collector has {batch.taken} envs, and takes {batch.size}. This client brings {count}."
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{full} Raise Runtime.max_clients, or add collectors.")
        guest = Guest(batch, envs or [])
        self._guests.add(guest)
        start_thread("client", guest.listen, requests)
        try:
            yield protocol.welcome(batch.spaces[AGENT]).SerializeToString()
            yield from self._replies(guest)
        finally:
            self._guests.discard(guest)
        if self._ending:
            context.abort(*self._ending)

    def _replies(self, guest: Guest) -> Iterator[bytes]:
        while not self._ending:
            try:
                reply = guest.replies.get(timeout=_WORD_SECONDS)
            except queue.Empty:
                if guest.unanswered.locked():
                    yield self._waiting()
                continue
            if reply is None:
                return
            yield reply

    def _waiting(self) -> bytes:
        return bytes(Reply(waiting=f"it is {self.explain()}").SerializeToString())

    def _description(self, hello: Any, context: Any) -> EnvDescription | None:
        description = EnvDescription.decode(hello.description)
        if description and self._settings is not None:
            found = differences(description.settings, self._settings, "in the collector")
            if found or list(description.spaces) != [AGENT]:
                fix = "Give distrl-env the same gin flags as the other roles."
                context.abort(
                    grpc.StatusCode.FAILED_PRECONDITION, f"The run has another env: {'; '.join(found)}. {fix}"
                )
            self.offered = self.offered or description
        return description


def _hello(requests: Iterator[bytes], context: Any) -> Any:
    with contextlib.suppress(DecodeError):
        first = Request.FromString(next(requests, b""))
        if first.HasField("hello"):
            return first.hello
    return context.abort(grpc.StatusCode.FAILED_PRECONDITION, "A stream's first request must have a hello.")


def _check_spaces(batch: ClientEnvs, description: EnvDescription | None, greedy: bool, context: Any) -> None:
    ours = batch.spaces[AGENT]
    if description:
        found = differences(flat_spaces(next(iter(description.spaces.values()))), flat_spaces(ours), "in the run")
        if found:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"The env has other spaces: {'; '.join(found[:3])}.")
    elif ours.stacked and not greedy:
        problem = "This run stores each frame of a stack once, so only its own distrl-env can give it steps."
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
