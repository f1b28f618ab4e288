"""Where a collector takes clients. The thread that acts for them also does the talking, whenever it is free to."""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from distrl.clients import protocol
from distrl.clients.protocol import START, STEP, TERMINATED, TRUNCATED, Reply, Request, as_array, fields_of, welcome
from distrl.clients.streams import Server, Stream
from distrl.config.env_description import EnvDescription
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Runtime
from distrl.core.specs import flat_spaces
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.batch import AGENT
from distrl.envs.external import ClientEnvs, Rows
from distrl.envs.spaces import EnvError, conform
from distrl.gateway import keys
from distrl.gateway.server import Gateway
from distrl.system.stop import start_thread

_STEP_TYPES = {START: FIRST, STEP: MID, TERMINATED: LAST, TRUNCATED: LAST}


class ClientConnection:
    def __init__(self, stream: Stream, batch: ClientEnvs, envs: list[int]) -> None:
        self._stream, self._batch, self._envs = stream, batch, envs
        self._observation, self._action = fields_of(batch.spaces[AGENT])
        self._latest: list[int | None] = [None] * len(envs)  # The step type of each env's latest row.
        self._looks: int | None = None  # How often its request has been found unanswered.
        self._lock = threading.Lock()
        stream.on_message = self._hear
        self._reply(welcome(batch.spaces[AGENT]))

    def say_if_late(self, word: bytes) -> None:
        with self._lock:
            if self._looks is not None:
                self._looks += 1
                if self._looks > 1:
                    self._stream.send(word, then_read=False)

    def leave(self) -> None:
        self._batch.lose(self._envs, are_free=True)

    def _hear(self, data: bytes) -> None:
        self._looks = 0
        try:
            self._take(Request.FromString(data))
        except (EnvError, ConfigError, DecodeError) as error:
            self._reply(Reply(error=f"{error!s:.2000}"))

    def _take(self, request: Any) -> None:
        places, kinds, rewards = self._steps(request)
        observation, info = self._arrays(request, len(places)), self._info(request, len(places))
        abandoned, step_types = [], []
        resumed: list[int] = []
        only_ends: list[int] = []
        own_rewards = list(request.own_rewards)
        for row, (place, kind) in enumerate(zip(places, kinds, strict=True)):
            step_type, latest = _STEP_TYPES[kind], self._latest[place]
            self._latest[place] = step_type
            if step_type == FIRST and latest in (FIRST, MID):
                abandoned.append(self._envs[place])
            elif step_type != FIRST and latest is None:  # Its episode began with an earlier collector.
                (resumed if step_type == MID else only_ends).append(self._envs[place])
                step_type = FIRST
            if step_type == FIRST:
                rewards[row], kinds[row] = 0.0, START
                if own_rewards:
                    own_rewards[row] = 0.0
            step_types.append(step_type)
        if abandoned:
            self._batch.lose(abandoned)
        envs, discounts = [self._envs[place] for place in places], [float(kind != TERMINATED) for kind in kinds]
        rows = Rows(envs, step_types, rewards, discounts, observation, info, own_rewards, resumed, self._answer)
        self._batch.submit(rows)
        if only_ends:
            self._batch.lose(only_ends)

    def _steps(self, request: Any) -> tuple[list[int], list[int], list[float]]:
        places = list(request.envs) or list(range(len(self._envs)))
        kinds, rewards, count = list(request.kinds), list(request.rewards), len(places)
        if max(places) >= len(self._envs) or len(set(places)) < count:
            raise EnvError(f"envs must name each env once at most, from 0 to {len(self._envs) - 1}: {places!s:.200}.")
        if len(kinds) != count or len(rewards) != count or len(request.own_rewards) not in (0, count):
            raise EnvError(
                f"kinds has {len(kinds)} values and rewards has {len(rewards)}. Give one for each env: {count}."
            )
        if not all(map(math.isfinite, (*rewards, *request.own_rewards))):
            raise EnvError("The reward is NaN or infinite, or too large for float32.")
        for place, kind in zip(places, kinds, strict=True):
            if kind not in _STEP_TYPES:
                raise EnvError(f"kinds has {kind}, which is no Kind.")
            if kind != START and self._latest[place] == LAST:
                raise EnvError(f"The episode of env {place} has ended. Start another.")
        return places, kinds, rewards

    def _arrays(self, request: Any, count: int) -> list[np.ndarray]:
        given, specs, arrays = {field.name: field.data for field in request.observation}, self._observation.specs, []
        for name in given.keys() - specs.keys():
            raise EnvError(f"The observation has no field {name!r:.200}.{did_you_mean(name[:200], specs)}")
        for name, spec in specs.items():
            size = count * spec.size * spec.dtype.itemsize
            if len(given.get(name, b"")) != size:
                found = f"has {len(given[name])} bytes" if name in given else "is missing"
                raise EnvError(f"{name} {found}, but needs {size} bytes: {spec.dtype} of shape {(count, *spec.shape)}.")
            arrays.append(conform(spec, as_array(spec, given[name]), count, name))
        return arrays

    def _info(self, request: Any, count: int) -> dict[str, np.ndarray]:
        info = {name: np.full(count, np.nan) for name in self._batch.info_names}
        for field in request.info if info else ():
            if len(field.data) != 8 * count:
                raise EnvError(
                    f"info {field.name!r:.200} has {len(field.data)} bytes, but needs a float64 for each env."
                )
            if field.name in info:
                info[field.name] = np.frombuffer(field.data)
        return info

    def _answer(self, actions: list[np.ndarray]) -> None:
        self._reply(Reply(action=self._action.encode(actions)))

    def _reply(self, reply: Any) -> None:
        with self._lock:
            self._looks = None
            self._stream.send(reply.SerializeToString(), then_read=True)


_WORD_SECONDS, _PARTING_SECONDS = 1.0, 1.0
_ABSENCE_SECONDS, _STAND_IN_SECONDS = 0.02, 0.005
_SPARE_STREAMS = 64
_OPTIONS = [
    *protocol.OPTIONS,
    # Pings find a client whose host has gone without closing its connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def takes_other_hosts(runtime: Runtime) -> bool:
    """Whether clients may come from other hosts. It refuses that without a key."""
    if runtime.client_listen == "all":
        keys.require("Runtime.client_listen = 'all'")
    return runtime.client_listen == "all"


class _Refusal(Exception):
    def __init__(self, words: str, code: grpc.StatusCode = grpc.StatusCode.FAILED_PRECONDITION) -> None:
        self.words, self.code = words, code


class Port:
    """Clients wait until it is opened. `settings` are those that a `distrl-env` must have, if the run has its own."""

    def __init__(
        self, listeners: Sequence[socket.socket], run: str, most_envs: int, settings: dict[str, str] | None
    ) -> None:
        host, number = listeners[0].getsockname()[:2]
        self.address, self.most_envs = f"[{host}]:{number}" if ":" in host else f"{host}:{number}", most_envs
        self.explain: Callable[[], str] = lambda: "starting"  # What the collector is doing.
        self.offered: EnvDescription | None = None  # By the first `distrl-env`.
        self._settings = settings
        self._batches: dict[bool, ClientEnvs] = {}  # By whether they are greedy.
        self._guests: dict[Stream, ClientConnection | None] = {}  # None until it is welcomed.
        self._early: dict[Stream, bytes] = {}  # Hellos from before the opening.
        self._polled_at, self._is_closed = 0.0, False
        self._gateway, method = Gateway(listeners, run), f"/{protocol.SERVICE}/{protocol.METHOD}"
        self._server = Server(f"unix:{self._gateway.path}", method, _OPTIONS, self._meet)
        self._gateway.is_ready = True
        self._thread = start_thread("clients' port", self._stand_in)

    def open(self, training: ClientEnvs, greedy: ClientEnvs) -> None:
        with self._server.turn:
            self._batches, training.fetch = {False: training, True: greedy}, self._poll
            early, self._early = self._early, {}
            for stream, hello in early.items():
                self._greet(stream, hello)

    def close(self, run_ending: str | None = None) -> None:
        """With no `run_ending`, clients wait for the next collector."""
        self._is_closed = True
        self._thread.join()
        code = grpc.StatusCode.OUT_OF_RANGE if run_ending else grpc.StatusCode.UNAVAILABLE
        with self._server.turn:
            for stream in self._guests:
                stream.end(code, run_ending or "The collector has stopped.")
            self._server.close(_PARTING_SECONDS)
        self._gateway.close()

    def _poll(self, seconds: float) -> bool:
        self._polled_at = time.monotonic() + seconds
        found = self._server.poll(seconds)
        self._polled_at = time.monotonic()
        return found

    def _stand_in(self) -> None:
        """It polls while the acting thread waits for something else, and tells clients why they wait."""
        word_due = time.monotonic() + _WORD_SECONDS
        while not self._is_closed:
            if time.monotonic() < self._polled_at + _ABSENCE_SECONDS:
                time.sleep(_ABSENCE_SECONDS)
            elif not self._server.poll(_STAND_IN_SECONDS):
                time.sleep(_STAND_IN_SECONDS / 10)  # Locks are not fair, and another thread may want a turn.
            if time.monotonic() > word_due:
                word_due = time.monotonic() + _WORD_SECONDS
                word = Reply(waiting=f"it is {self.explain()}").SerializeToString()
                with self._server.turn:
                    for stream, guest in self._guests.items():
                        if guest:
                            guest.say_if_late(word)
                        elif stream in self._early:
                            stream.send(word, then_read=False)

    def _meet(self, stream: Stream) -> None:
        def part() -> None:
            self._early.pop(stream, None)
            if guest := self._guests.pop(stream):
                guest.leave()

        self._guests[stream] = None
        stream.on_message, stream.on_close = lambda hello: self._greet(stream, hello), part
        if len(self._guests) > 2 * self.most_envs + _SPARE_STREAMS:
            stream.end(grpc.StatusCode.RESOURCE_EXHAUSTED, "It has too many streams. Raise Runtime.max_clients.")

    def _greet(self, stream: Stream, data: bytes) -> None:
        try:
            hello = _hello(data)
            description = self._description(hello)
            if not self._batches:
                self._early[stream] = data
                return
            batch = self._batches[hello.greedy]
            _check_spaces(batch, description, hello.greedy)
            self._guests[stream] = ClientConnection(stream, batch, _admitted(batch, hello.num_envs or 1))
        except _Refusal as refusal:
            stream.end(refusal.code, refusal.words)

    def _description(self, hello: Any) -> EnvDescription | None:
        description = EnvDescription.decode(hello.description)
        if description and self._settings is not None:
            found = differences(description.settings, self._settings)
            if found or list(description.spaces) != [AGENT]:
                fix = "Give distrl-env the same gin flags as the other roles."
                raise _Refusal(f"The run has another env: {in_words(found, 'in the collector'):.1000}. {fix}")
            self.offered = self.offered or description
        return description


def _hello(data: bytes) -> Any:
    with contextlib.suppress(DecodeError):
        first = Request.FromString(data)
        if first.HasField("hello"):
            return first.hello
    raise _Refusal("A stream's first request must have a hello.")


def _check_spaces(batch: ClientEnvs, description: EnvDescription | None, greedy: bool) -> None:
    ours = batch.spaces[AGENT]
    if description:
        found = differences(flat_spaces(next(iter(description.spaces.values()))), flat_spaces(ours))
        if found:
            raise _Refusal(f"The env has other spaces: {in_words(found, 'in the run', most=3):.1000}.")
    elif ours.stacked and not greedy:
        raise _Refusal("This run stores each frame of a stack once, so only its own distrl-env can give it steps.")


def _admitted(batch: ClientEnvs, count: int) -> list[int]:
    envs = batch.admit(count)
    if envs is None:
        full = f"The collector has {batch.taken} envs, and takes {batch.size}. This client brings {count}."
        raise _Refusal(f"{full} Raise Runtime.max_clients, or add collectors.", grpc.StatusCode.RESOURCE_EXHAUSTED)
    return envs
