"""The port at which a collector takes clients, and its side of each client's connection."""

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
from distrl.clients.protocol import (
    START,
    STEP,
    TERMINATED,
    TRUNCATED,
    Fields,
    Reply,
    Request,
    as_array,
    fields_of,
    welcome,
)
from distrl.clients.streams import Server, Stream
from distrl.config.env_description import EnvDescription
from distrl.core import nests
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Runtime
from distrl.core.specs import flat_spaces
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.batch import AGENT
from distrl.envs.external import ClientEnvs, ClientRows
from distrl.envs.overrides import checked_actions
from distrl.envs.spaces import EnvError, conform, unstack
from distrl.gateway import keys
from distrl.gateway.server import Gateway
from distrl.system.stop import start_thread
from distrl.system.waits import WaitTimer

_EXPLAIN_SECONDS = 1.0  # Between messages that tell a client why it waits.
_CLOSING_SECONDS = 1.0
_ABSENCE_SECONDS = 0.02  # If the acting thread has not polled for this long, the port's own thread does.
_BACKGROUND_POLL_SECONDS = 0.005
_SPARE_STREAMS = 64
_OPTIONS = [
    *protocol.OPTIONS,
    # Pings find a client whose host has gone without closing its connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_STEP_TYPES = {START: FIRST, STEP: MID, TERMINATED: LAST, TRUNCATED: LAST}


def takes_other_hosts(runtime: Runtime) -> bool:
    """Returns whether clients may come from other hosts. It refuses that without a key."""
    if runtime.client_listen == "all":
        keys.require("Runtime.client_listen = 'all'")
    return runtime.client_listen == "all"


class _Refusal(Exception):
    """Why a client is not admitted, and the status that ends its stream."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.FAILED_PRECONDITION) -> None:
        self.message = message
        self.code = code


class Port:
    """Admits clients to a collector's batches. Clients wait until it is opened.

    The thread that acts for the clients also polls their streams whenever it is free to, which saves a switch of
    threads in each round trip.

    Attributes:
        explain: Returns what the collector is doing, for clients that have to wait.
        offered: The env as the first `distrl-env` has described it.
    """

    def __init__(
        self, listeners: Sequence[socket.socket], run: str, most_envs: int, settings: dict[str, str] | None
    ) -> None:
        """`settings` are those that a `distrl-env` must have, if the run has its own."""
        host, number = listeners[0].getsockname()[:2]
        self.address = f"[{host}]:{number}" if ":" in host else f"{host}:{number}"
        self.most_envs = most_envs
        self.explain: Callable[[], str] = lambda: "starting"
        self.offered: EnvDescription | None = None
        self._settings = settings
        self._batches: dict[bool, ClientEnvs] = {}  # By whether they are greedy.
        self._connections: dict[Stream, ClientConnection | None] = {}  # None until the client is admitted.
        self._early_hellos: dict[Stream, bytes] = {}  # From before the opening.
        self._polled_at = 0.0
        self._is_closed = False
        self._gateway = Gateway(listeners, run)
        self._server = Server(f"unix:{self._gateway.path}", protocol.METHOD, _OPTIONS, self._on_stream)
        self._gateway.is_ready = True
        self._thread = start_thread("clients' port", self._poll_in_background)

    def open(self, training: ClientEnvs, greedy: ClientEnvs) -> None:
        """Starts to admit clients, each to the batch that it asks for."""
        with self._server.lock:
            self._batches = {False: training, True: greedy}
            training.poll = self._poll
            hellos, self._early_hellos = self._early_hellos, {}
            for stream, hello in hellos.items():
                self._on_hello(stream, hello)

    def close(self, run_ending: str | None = None) -> None:
        """Ends every stream. Clients are told `run_ending`, or without one, wait for the next collector."""
        self._is_closed = True
        self._thread.join()
        code = grpc.StatusCode.OUT_OF_RANGE if run_ending else grpc.StatusCode.UNAVAILABLE
        with self._server.lock:
            for stream in self._connections:
                stream.end(code, run_ending or "The collector has stopped.")
            self._server.close(_CLOSING_SECONDS)
        self._gateway.close()

    def _poll(self, seconds: float) -> bool:
        self._polled_at = time.monotonic() + seconds
        found = self._server.poll(seconds)
        self._polled_at = time.monotonic()
        return found

    def _poll_in_background(self) -> None:
        """Polls while the acting thread waits for something else, and tells clients why they wait."""
        timer = WaitTimer(_EXPLAIN_SECONDS, _EXPLAIN_SECONDS)
        while not self._is_closed:
            if time.monotonic() < self._polled_at + _ABSENCE_SECONDS:
                time.sleep(_ABSENCE_SECONDS)
            elif not self._server.poll(_BACKGROUND_POLL_SECONDS):
                time.sleep(_BACKGROUND_POLL_SECONDS / 10)  # Locks are not fair, and another thread may want this one.
            if timer.is_due():
                reason = Reply(waiting=f"it is {self.explain()}").SerializeToString()
                with self._server.lock:
                    for stream, connection in self._connections.items():
                        if connection:
                            connection.explain_if_late(reason)
                        elif stream in self._early_hellos:
                            stream.send(reason, then_read=False)

    def _on_stream(self, stream: Stream) -> None:
        def on_close() -> None:
            self._early_hellos.pop(stream, None)
            if connection := self._connections.pop(stream):
                connection.close()

        self._connections[stream] = None
        stream.on_message = lambda hello: self._on_hello(stream, hello)
        stream.on_close = on_close
        if len(self._connections) > 2 * self.most_envs + _SPARE_STREAMS:
            stream.end(grpc.StatusCode.RESOURCE_EXHAUSTED, "It has too many streams. Raise Runtime.max_clients.")

    def _on_hello(self, stream: Stream, data: bytes) -> None:
        try:
            hello = _parse_hello(data)
            description = EnvDescription.decode(hello.description)
            if description and self._settings is not None:
                _check_settings(description, self._settings)
                self.offered = self.offered or description
            if not self._batches:
                self._early_hellos[stream] = data
                return
            batch = self._batches[hello.greedy]
            _check_spaces(batch, description, hello.greedy)
            self._connections[stream] = ClientConnection(stream, batch, _admit(batch, hello.num_envs or 1))
        except _Refusal as refusal:
            stream.end(refusal.code, refusal.message)


def _parse_hello(data: bytes) -> Any:
    with contextlib.suppress(DecodeError):
        first = Request.FromString(data)
        if first.HasField("hello"):
            return first.hello
    raise _Refusal("A stream's first request must have a hello.")


def _check_settings(description: EnvDescription, settings: dict[str, str]) -> None:
    found = differences(description.settings, settings)
    if found or list(description.spaces) != [AGENT]:
        fix = "Give distrl-env the same gin flags as the other roles."
        raise _Refusal(f"The run has another env: {in_words(found, 'in the collector'):.1000}. {fix}")


def _check_spaces(batch: ClientEnvs, description: EnvDescription | None, greedy: bool) -> None:
    ours = batch.spaces[AGENT]
    if description:
        theirs = next(iter(description.spaces.values()))
        if found := differences(flat_spaces(theirs), flat_spaces(ours)):
            raise _Refusal(f"The env has other spaces: {in_words(found, 'in the run', most=3):.1000}.")
    elif ours.stacked and not greedy:
        raise _Refusal("This run stores each frame of a stack once, so only its own distrl-env can give it steps.")


def _admit(batch: ClientEnvs, count: int) -> list[int]:
    envs = batch.admit(count)
    if envs is None:
        full = f"The collector has {batch.taken} envs, and takes {batch.size}. This client brings {count}."
        raise _Refusal(f"{full} Raise Runtime.max_clients, or add collectors.", grpc.StatusCode.RESOURCE_EXHAUSTED)
    return envs


def _checked_fields(fields: Any, expected: Fields, count: int) -> list[np.ndarray]:
    """Returns the leaves of the observations or the actions of `count` envs."""
    given = {field.name: field.data for field in fields}
    if unknown := given.keys() - expected.specs.keys():
        name = unknown.pop()
        raise EnvError(f"The {expected.name} has no field {name!r:.200}.{did_you_mean(name[:200], expected.specs)}")
    arrays = []
    for name, spec in expected.specs.items():
        size = count * spec.size * spec.dtype.itemsize
        if len(given.get(name, b"")) != size:
            found = f"has {len(given[name])} bytes" if name in given else "is missing"
            raise EnvError(f"{name} {found}, but needs {size} bytes: {spec.dtype} of shape {(count, *spec.shape)}.")
        arrays.append(conform(spec, as_array(spec, given[name]), count, name))
    return arrays


class ClientConnection:
    """Turns one client's requests into rows of a batch. They are checked here, so a bad one harms nobody else.

    A client numbers its envs from 0. `slots` are their indices in the batch.
    """

    def __init__(self, stream: Stream, batch: ClientEnvs, slots: list[int]) -> None:
        self._stream = stream
        self._batch = batch
        self._slots = slots
        self._observation, self._action = fields_of(batch.spaces[AGENT])
        self._latest: list[int | None] = [None] * len(slots)  # The step type of each env's latest row.
        self._times_late: int | None = None  # How often its request has been found unanswered. None if it has none.
        self._lock = threading.Lock()
        stream.on_message = self._on_request
        self._reply(welcome(batch.spaces[AGENT]))

    def explain_if_late(self, reason: bytes) -> None:
        """Sends `reason` if the client's request was already unanswered at the previous call."""
        with self._lock:
            if self._times_late is not None:
                self._times_late += 1
                if self._times_late > 1:
                    self._stream.send(reason, then_read=False)

    def close(self) -> None:
        """Ends the client's episodes, and frees its slots."""
        self._batch.lose(self._slots, are_free=True)

    def _on_request(self, data: bytes) -> None:
        self._times_late = 0
        try:
            self._submit(Request.FromString(data))
        except (EnvError, ConfigError, DecodeError) as error:
            self._reply(Reply(error=f"{error!s:.2000}"))

    def _submit(self, request: Any) -> None:
        """Checks a whole request, and only then gives its rows to the batch."""
        envs, kinds, rewards = self._checked_steps(request)
        observation = _checked_fields(request.observation, self._observation, len(envs))
        executed = self._checked_overrides(request, envs)
        info = self._checked_info(request, len(envs))
        own_rewards = list(request.own_rewards)
        slots = [self._slots[env] for env in envs]
        abandoned = []  # The client has started an episode without ending the last.
        # These two began their episodes with an earlier collector, so here the row is their first.
        resumed: list[int] = []
        ended_at_once: list[int] = []
        for row, env in enumerate(envs):
            step_type = _STEP_TYPES[kinds[row]]
            latest = self._latest[env]
            self._latest[env] = step_type
            if step_type == FIRST and latest in (FIRST, MID):
                abandoned.append(slots[row])
            elif step_type != FIRST and latest is None:
                (resumed if step_type == MID else ended_at_once).append(slots[row])
            if step_type == FIRST or latest is None:
                kinds[row] = START
                rewards[row] = 0.0
                executed.pop(row, None)
                if own_rewards:
                    own_rewards[row] = 0.0
        if abandoned:
            self._batch.lose(abandoned)
        step_types = [_STEP_TYPES[kind] for kind in kinds]
        discounts = [float(kind != TERMINATED) for kind in kinds]
        steps = (slots, step_types, rewards, discounts, observation)
        self._batch.submit(ClientRows(*steps, info, own_rewards, resumed, executed, self._answer))
        if ended_at_once:
            self._batch.lose(ended_at_once)

    def _checked_steps(self, request: Any) -> tuple[list[int], list[int], list[float]]:
        """Returns the request's envs, kinds and rewards."""
        envs = list(request.envs) or list(range(len(self._slots)))
        kinds = list(request.kinds)
        rewards = list(request.rewards)
        count = len(envs)
        if max(envs) >= len(self._slots) or len(set(envs)) < count:
            raise EnvError(f"envs must name each env once at most, from 0 to {len(self._slots) - 1}: {envs!s:.200}.")
        if len(kinds) != count or len(rewards) != count or len(request.own_rewards) not in (0, count):
            raise EnvError(
                f"kinds has {len(kinds)} values and rewards has {len(rewards)}. Give one for each env: {count}."
            )
        if not all(map(math.isfinite, (*rewards, *request.own_rewards))):
            raise EnvError("The reward is NaN or infinite, or too large for float32.")
        for env, kind in zip(envs, kinds, strict=True):
            if kind not in _STEP_TYPES:
                raise EnvError(f"kinds has {kind}, which is no Kind.")
            if kind != START and self._latest[env] == LAST:
                raise EnvError(f"The episode of env {env} has ended. Start another.")
        return envs, kinds, rewards

    def _checked_overrides(self, request: Any, envs: list[int]) -> dict[int, Any]:
        """Returns the executed actions, by the index of their env in `envs`."""
        if not (request.overridden or request.executed):
            return {}
        if not request.overridden or not set(request.overridden) <= set(envs):
            raise EnvError(f"overridden must name the envs that executed is for, among {envs!s:.200}.")
        leaves = _checked_fields(request.executed, self._action, len(request.overridden))
        actions = unstack(nests.unflatten(self._action.spec, leaves))
        checked_actions(self._action.spec, actions, "executed action")
        return dict(zip(map(envs.index, request.overridden), actions, strict=True))

    def _checked_info(self, request: Any, count: int) -> dict[str, np.ndarray]:
        """Returns the values that metrics and constraints need, with NaN for those that are not given."""
        info = {name: np.full(count, np.nan) for name in self._batch.info_names}
        for field in request.info if info else ():
            if len(field.data) != 8 * count:
                raise EnvError(
                    f"info {field.name!r:.200} has {len(field.data)} bytes, but needs a float64 for each env."
                )
            if field.name in info:
                info[field.name] = np.frombuffer(field.data)
            if field.name in self._batch.spaces[AGENT].costs and np.isinf(info[field.name]).any():
                raise EnvError(f"info[{field.name!r}] has a limit, so it must be a finite number.")
        return info

    def _answer(self, actions: list[np.ndarray]) -> None:
        self._reply(Reply(action=self._action.encode(actions)))

    def _reply(self, reply: Any) -> None:
        with self._lock:
            self._times_late = None
            self._stream.send(reply.SerializeToString(), then_read=True)
