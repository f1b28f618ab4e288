"""`distrl.Client`, and the stream to a collector that it and `distrl-env` use."""

import logging
import math
import queue
import re
import struct
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

import grpc

from distrl.clients import protocol
from distrl.clients.protocol import START, STEP, TERMINATED, TRUNCATED, Reply, Request
from distrl.core import nests
from distrl.core.errors import ConfigError, RunError
from distrl.envs.infos import numbers_in
from distrl.envs.overrides import OVERRIDE, checked_actions
from distrl.envs.spaces import REWARD, EnvError, conform, stack, unstack
from distrl.gateway.client import Dialer, SameRun
from distrl.system.waits import WaitTimer

_RETRY_SECONDS = 0.2
_WATCH_SECONDS = 0.25
_SLOW_START_SECONDS = 60.0  # A shorter wait is no cause for a warning.
_SILENT_SECONDS = 10.0  # A collector that keeps a client waiting says why each second, so this is too long.
_SILENT = "it does not answer, so it is frozen or cut off"
_ABSENT = (
    "nothing answers there. Check that the run has started, that this is its Runtime.client_port, and that it has "
    "Runtime.client_listen = 'all' if it is on another host"
)

Info = Mapping[str, Any] | None

log = logging.getLogger(__name__)


class Finished(RunError):
    """Training is over, so the collector gives no more actions."""

    exit_code = 0


class Client:
    """For a simulator that owns the loop. Each client plays one episode at a time, from one thread at a time.

    It connects on first use, and again if the collector restarts. A call raises `ValueError` for a bad observation,
    after which the episode can go on, `TimeoutError` with the reason, or `Client.Finished` once training is over.
    For a run on another host, or of another user, set `DISTRL_KEY` to its key.

    Args:
        address: `"HOST:PORT"` of a collector, at `Runtime.client_port` for the first.
        greedy: Take the best actions in place of sampled ones. Such episodes are the run's eval, and are not stored.
        timeout: Seconds that one call may wait.
    """

    Finished = Finished

    def __init__(self, address: str, *, greedy: bool = False, timeout: float = 600.0) -> None:
        self._session = Session(address, {"num_envs": 1, "greedy": bool(greedy)}, timeout)
        self._is_playing = False
        weakref.finalize(self, self._session.close)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, observation: Any) -> Any:
        """Begins an episode, and returns the first action. An unfinished episode is stored as truncated."""
        return self._ask(START, observation, 0.0)

    def step(self, observation: Any, reward: float, *, executed: Any = None, info: Info = None) -> Any:
        """Takes what followed the last action, and returns the next.

        `executed` is the action that was carried out, if that was another. `info` is as an env's: its numbers are for
        `Experiment.info_metrics` and `Experiment.constraints`.
        """
        return self._ask(STEP, observation, reward, executed, info)

    def end(
        self, observation: Any, reward: float, terminated: bool = True, *, executed: Any = None, info: Info = None
    ) -> None:
        """Takes what followed the last action, as `step` does. With `terminated=False`, the episode was cut short."""
        self._ask(TERMINATED if terminated else TRUNCATED, observation, reward, executed, info)

    def close(self) -> None:
        """Leaves the run. An unfinished episode is stored as truncated."""
        self._is_playing = False
        self._session.close()

    def _ask(self, kind: int, observation: Any, reward: Any, executed: Any = None, info: Info = None) -> Any:
        """Sends one step, again if the stream breaks, and returns its action."""
        if kind != START and not self._is_playing:
            raise ValueError("No episode is under way. Call start(observation) first.")
        if not isinstance(info, Mapping | None):
            raise ValueError(f"info is {info!r:.200}, but must be a dict.")
        # Text goes as infinity, which the collector refuses if it is a cost.
        values = numbers_in(info or {}) | {str(key): math.inf for key, x in (info or {}).items() if isinstance(x, str)}
        numbers = [{"name": name, "data": struct.pack("<d", x)} for name, x in values.items()]
        executed = (info or {}).get(OVERRIDE) if executed is None else executed
        session = self._session
        session.begin_waiting()
        actions = None
        while actions is None:
            session.connect()
            try:
                arrays = nests.leaves(stack(session.observation.spec, [observation], "observation"))
                rewards = conform(REWARD, [reward], 1, "reward").tolist()
                overrides = {} if executed is None else session.overrides({0: executed}, "executed action")
            except EnvError as error:
                raise ValueError(error.about("The")) from None
            fields = session.observation.encode(arrays)
            actions = session.ask(Request(kinds=[kind], rewards=rewards, observation=fields, info=numbers, **overrides))
        self._is_playing = kind in (START, STEP)
        return unstack(actions)[0]


class Session:
    """A stream to a collector. It is opened again whenever it breaks, and no wait on it is silent or endless.

    Args:
        hello: The fields of the first request.
        timeout: The seconds from `begin_waiting` until a wait raises `TimeoutError`.
        keeps_to_run: Whether to refuse a collector of another run than the first one's.
    """

    def __init__(self, address: str, hello: dict[str, Any], timeout: float, keeps_to_run: bool = False) -> None:
        match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address) if isinstance(address, str) else None
        if not match or not 0 < int(match[2]) < 65536:
            raise ConfigError(f"The collector's address is {address!r}. Write HOST:PORT, such as 'localhost:8100'.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ConfigError(f"timeout is {timeout!r}, but must be a number of seconds above 0.")
        self._address = address
        self._timeout = timeout
        self._dialer = Dialer(address, SameRun(address) if keeps_to_run else None)
        self._hello = Request(hello=hello).SerializeToString()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel: Any = None
        self._call: Any = None
        self._cancel_at: float | None = None  # When to give up on the reply that is awaited.
        self._finished: Finished | None = None
        self._was_admitted = False
        self._wait = WaitTimer()

    def begin_waiting(self) -> None:
        """Starts the timeout again."""
        self._wait.restart()

    def connect(self) -> None:
        """Returns once there is a stream. By then, `observation` and `action` have the run's fields."""
        while not self._call:
            if self._finished:
                raise self._finished
            try:
                self._channel = self._dialer.channel(protocol.OPTIONS)
            except OSError as error:
                self._keep_waiting(_SILENT if isinstance(error, TimeoutError) else _ABSENT)
                time.sleep(_RETRY_SECONDS)
                continue
            self._requests = queue.SimpleQueue()
            self._call = self._channel.stream_stream(protocol.METHOD)(iter(self._requests.get, None))
            threading.Thread(target=self._cancel_if_late, args=(self._call,), name="distrl client", daemon=True).start()
            if reply := self._exchange(self._hello, if_broken=_ABSENT):
                self._was_admitted = True
                self.observation, self.action = protocol.fields_of(protocol.spaces_in(reply))

    def ask(self, request: Any) -> Any:
        """Returns the actions, as a nest with a batch axis, or None if the stream has broken."""
        data = request.SerializeToString()
        if len(data) > protocol.MOST_BYTES:
            limit = f"{protocol.MOST_BYTES >> 20} MiB"
            raise ConfigError(f"A request has {len(data):,} bytes, and the limit is {limit}. Send fewer envs in each.")
        reply = self._exchange(data, if_broken="its connection has broken")
        if reply and reply.error:
            raise ValueError(reply.error)
        return self.action.decode(reply.action) if reply else None

    def overrides(self, executed: dict[int, Any], path: str) -> dict[str, Any]:
        """Returns the fields of a request that give the `executed` actions, by env. `path` is their name in errors."""
        actions = checked_actions(self.action.spec, list(executed.values()), path)
        return {"overridden": list(executed), "executed": self.action.encode(nests.leaves(actions))}

    def close(self) -> None:
        """Ends the stream, if there is one."""
        call, self._call = self._call, None
        if call:
            self._requests.put(None)
            call.cancel()
            self._channel.close()

    def _exchange(self, data: bytes, if_broken: str) -> Any:
        """Sends a request and returns its reply. If the stream breaks, it closes that and returns None.

        `if_broken` is the reason to give for the wait in that case, unless a better one is known.
        """
        explanation = None  # The latest that the collector has sent.
        try:
            self._requests.put(data)
            while True:
                self._cancel_at = time.monotonic() + min(_SILENT_SECONDS, self._timeout - self._wait.seconds)
                reply = Reply.FromString(next(self._call))
                self._cancel_at = None
                if not reply.waiting:
                    return reply
                explanation = reply.waiting
                self._keep_waiting(explanation)
        except (grpc.RpcError, StopIteration):
            code, details = self._call.code(), self._call.details()
        except BaseException:
            self.close()  # Or the next request would get this one's reply.
            raise
        self.close()
        self._cancel_at = None
        reason = explanation or (_SILENT if code == grpc.StatusCode.CANCELLED else if_broken)
        self._keep_waiting(self._reason_to_retry(code, details) or reason)
        time.sleep(_RETRY_SECONDS)
        return None

    def _reason_to_retry(self, code: Any, details: str) -> str | None:
        """Raises if a stream's status is final. Otherwise returns the reason that it gives, if it gives one."""
        if code == grpc.StatusCode.OUT_OF_RANGE:
            self._finished = Finished(details)
            raise self._finished
        if code == grpc.StatusCode.UNIMPLEMENTED:
            raise ConfigError(f"What answers at {self._address} is no collector. Use the run's Runtime.client_port.")
        is_full = code == grpc.StatusCode.RESOURCE_EXHAUSTED
        if is_full and self._was_admitted:  # Its own earlier slots may not be free yet.
            return details.rstrip(".")
        if is_full or code == grpc.StatusCode.FAILED_PRECONDITION:
            raise ConfigError(f"The collector at {self._address} refused this client. {details}")
        return None

    def _keep_waiting(self, reason: str) -> None:
        """Logs the reason for a wait now and then, and raises `TimeoutError` with it once the time is up."""
        waited = self._wait.seconds
        left = self._timeout - waited
        if left <= 0:
            raise TimeoutError(f"Gave up on the collector at {self._address} after {self._timeout:g} s: {reason}.")
        if self._wait.is_due():
            level = logging.WARNING if waited > _SLOW_START_SECONDS else logging.INFO
            log.log(level, f"waiting for the collector at {self._address}: {reason}; giving up in {left:.0f} s.")

    def _cancel_if_late(self, call: Any) -> None:
        """Cancels the stream if a reply is overdue. gRPC has no timeout for one message of a stream."""
        while self._call is call:
            time.sleep(_WATCH_SECONDS)
            if (due := self._cancel_at) and time.monotonic() > due and self._call is call:
                call.cancel()
