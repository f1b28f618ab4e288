"""`distrl.Client`."""

import logging
import queue
import re
import threading
import time
import weakref
from typing import Any

import grpc

from distrl.clients import protocol
from distrl.clients.protocol import START, STEP, TERMINATED, TRUNCATED, Reply, Request
from distrl.core import nests
from distrl.core.errors import ConfigError, RunError
from distrl.core.specs import Spaces
from distrl.envs.spaces import REWARD, EnvError, conform, stack, unstack
from distrl.gateway.client import Dialer, SameRun

_FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS, _RETRY_SECONDS, _WATCH_SECONDS = 5.0, 10.0, 0.2, 0.25
_SLOW_START_SECONDS = 60.0  # A shorter wait is no cause for a warning.
_SILENT_SECONDS = 10.0  # A collector that keeps a client waiting says why each second.
_SILENT = "it does not answer, so it is frozen or cut off"
_ABSENT = (
    "nothing answers there. Check that the run has started, that this is its Runtime.client_port, and that it has "
    "Runtime.client_listen = 'all' if it is on another host"
)

log = logging.getLogger(__name__)


class Finished(RunError):
    """Training is over, so the collector gives no more actions."""

    exit_code = 0


class Session:
    def __init__(self, address: str, hello: dict[str, Any], timeout: float, keeps_to_run: bool = False) -> None:
        match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address) if isinstance(address, str) else None
        if not match or not 0 < int(match[2]) < 65536:
            raise ConfigError(f"The collector's address is {address!r}. Write HOST:PORT, such as 'localhost:8100'.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ConfigError(f"timeout is {timeout!r}, but must be a number of seconds above 0.")
        self.spaces: Spaces | None = None
        self._address, self._timeout = address, timeout
        self._dialer = Dialer(address, SameRun(address) if keeps_to_run else None)
        self._hello = Request(hello=hello).SerializeToString()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel: Any = None
        self._call: Any = None
        self._cancel_at: float | None = None
        self._finished: Finished | None = None
        self.begin_waiting()

    def begin_waiting(self) -> None:
        """The timeout counts from here."""
        self._since = time.monotonic()
        self._word_due = self._since + _FIRST_WORD_SECONDS

    def connect(self) -> None:
        """Returns once there is a stream, and `spaces` is known."""
        while not self._call:
            if self._finished:
                raise self._finished
            try:
                self._channel, self._requests = self._dialer.channel(protocol.OPTIONS), queue.SimpleQueue()
            except OSError as error:
                self._keep_waiting(_SILENT if isinstance(error, TimeoutError) else _ABSENT)
                time.sleep(_RETRY_SECONDS)
                continue
            play = self._channel.stream_stream(f"/{protocol.SERVICE}/{protocol.METHOD}")
            self._call = play(iter(self._requests.get, None))
            threading.Thread(target=self._watch, args=(self._call,), name="distrl client", daemon=True).start()
            reply = self._exchange(self._hello, is_hello=True)
            if reply:
                self.spaces = protocol.spaces_in(reply)
                self.observation, self.action = protocol.fields_of(self.spaces)

    def ask(self, request: Any) -> Any:
        """The actions, as a nest with a batch axis. None if the stream has broken."""
        data = request.SerializeToString()
        if len(data) > protocol.MOST_BYTES:
            limit = f"{protocol.MOST_BYTES >> 20} MiB"
            raise ConfigError(f"A request has {len(data):,} bytes, and the limit is {limit}. Send fewer envs in each.")
        reply = self._exchange(data)
        if reply and reply.error:
            raise ValueError(reply.error)
        return self.action.decode(reply.action) if reply else None

    def close(self) -> None:
        call, self._call = self._call, None
        if call:
            self._requests.put(None)
            call.cancel()
            self._channel.close()

    def _exchange(self, data: bytes, is_hello: bool = False) -> Any:
        reason = _ABSENT if is_hello else "its connection has broken"
        try:
            self._requests.put(data)
            while True:
                self._cancel_at = min(time.monotonic() + _SILENT_SECONDS, self._since + self._timeout)
                reply = Reply.FromString(next(self._call))
                self._cancel_at = None
                if not reply.waiting:
                    return reply
                reason = reply.waiting
                self._keep_waiting(reason)
        except (grpc.RpcError, StopIteration):
            code, details = self._call.code(), self._call.details()
        except BaseException:
            self.close()  # Or the next request would get this one's reply.
            raise
        self.close()
        self._cancel_at = None
        if code == grpc.StatusCode.CANCELLED and not reason.startswith("it is"):
            reason = _SILENT
        self._keep_waiting(self._reason_to_retry(code, details) or reason)
        time.sleep(_RETRY_SECONDS)
        return None

    def _reason_to_retry(self, code: Any, details: str) -> str | None:
        if code == grpc.StatusCode.OUT_OF_RANGE:
            self._finished = Finished(details)
            raise self._finished
        if code == grpc.StatusCode.UNIMPLEMENTED:
            raise ConfigError(f"What answers at {self._address} is no collector. Use the run's Runtime.client_port.")
        is_full = code == grpc.StatusCode.RESOURCE_EXHAUSTED
        if is_full and self.spaces:  # Its own earlier place may not be free yet.
            return details.rstrip(".")
        if is_full or code == grpc.StatusCode.FAILED_PRECONDITION:
            raise ConfigError(f"The collector at {self._address} refused this client. {details}")
        return None

    def _keep_waiting(self, reason: str) -> None:
        now, deadline = time.monotonic(), self._since + self._timeout
        if now >= deadline:
            raise TimeoutError(f"Gave up on the collector at {self._address} after {self._timeout:g} s: {reason}.")
        if now > self._word_due:
            self._word_due = now + _NEXT_WORD_SECONDS
            say = log.warning if now - self._since > _SLOW_START_SECONDS else log.info
            say(f"waiting for the collector at {self._address}: {reason}; giving up in {deadline - now:.0f} s.")

    def _watch(self, call: Any) -> None:
        """gRPC has no timeout for one message of a stream."""
        while self._call is call:
            time.sleep(_WATCH_SECONDS)
            if (due := self._cancel_at) and time.monotonic() > due and self._call is call:
                call.cancel()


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

    def step(self, observation: Any, reward: float) -> Any:
        """Takes what followed the last action, and returns the next."""
        return self._ask(STEP, observation, reward)

    def end(self, observation: Any, reward: float, terminated: bool = True) -> None:
        """Takes what followed the last action. With `terminated=False`, the episode was only cut short."""
        self._ask(TERMINATED if terminated else TRUNCATED, observation, reward)

    def close(self) -> None:
        """Leaves the run. An unfinished episode is stored as truncated."""
        self._is_playing = False
        self._session.close()

    def _ask(self, kind: int, observation: Any, reward: Any) -> Any:
        if kind != START and not self._is_playing:
            raise ValueError("No episode is under way. Call start(observation) first.")
        session, actions = self._session, None
        session.begin_waiting()
        while actions is None:
            session.connect()
            try:
                arrays = nests.leaves(stack(session.observation.spec, [observation], "observation"))
                rewards = conform(REWARD, [reward], 1, "reward").tolist()
            except EnvError as error:
                raise ValueError(error.about("The")) from None
            actions = session.ask(
                Request(kinds=[kind], rewards=rewards, observation=session.observation.encode(arrays))
            )
        self._is_playing = kind in (START, STEP)
        return unstack(actions)[0]
