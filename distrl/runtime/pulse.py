"""A role's heartbeat thread. It watches the server, tells it what the role is doing, and explains every wait."""

import collections
import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

from distrl.core.errors import ConfigError, RunError
from distrl.replay import messages, tables
from distrl.replay.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.messages import Heartbeat
from distrl.replay.writer import Writer
from distrl.runtime import explain
from distrl.runtime.board import Status, read_document, read_status
from distrl.runtime.config import Plan, differences
from distrl.runtime.stop import Ended, Stop

_BEAT_SECONDS = 0.5
_POLL_SECONDS = 0.05
_FIRST_WORD_SECONDS = 5.0
_NEXT_WORD_SECONDS = 10.0
_REDIAL_SECONDS = 10.0
_LONGEST_TICK = 5.0

log = logging.getLogger(__name__)


class Pulse:
    """The main thread says what it is `doing`. `counters` is called from the other thread, for each heartbeat."""

    def __init__(
        self, connection: Connection, role: Literal["collect", "train", "eval"], name: str, plan: Plan, stop: Stop
    ) -> None:
        self.counters: Callable[[], dict[str, Any]] = dict
        self.outcome: Literal["finished", "diverged"] | None = None  # The learner sets it.
        self.stops_on: set[str] = set()  # The outcomes of training that leave this role nothing to do.
        self.server_id: int | None = None  # Of the server that was last found to run the same config.
        self._connection, self._role, self._name, self._plan, self._stop = connection, role, name, plan, stop
        self._instance = secrets.token_hex(8)
        self._writer: Writer | None = None
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._doing = ("starting", "", time.monotonic())
        self._progress: Any = None
        self._stalled = self._unreachable = self._redialled = self._explained = 0.0
        self._wake, self._closed = threading.Event(), False

    def doing(self, activity: str, table: str = "") -> None:
        before, before_table, since = self._doing
        if (activity, table) != (before, before_table):
            self._doing = (activity, table, now := time.monotonic())
            self._seconds[before] += now - since

    def seconds(self) -> dict[str, float]:
        """Spent on each activity so far."""
        activity, _, since = self._doing
        seconds = dict(self._seconds)
        return seconds | {activity: seconds.get(activity, 0.0) + max(0.0, time.monotonic() - since)}

    def wait(self, activity: str, table: str, ready: Callable[[], Any]) -> Any:
        """Polls `ready` until it returns something, and returns that. Raises the reason if the role must stop."""
        self.doing(activity, table)
        while not (result := ready()):
            self._stop.check()
            time.sleep(_POLL_SECONDS)
        return result

    def status(self) -> Status | None:
        try:
            return read_status(self._connection)
        except (Unreachable, NoSuchTable):
            return None

    def join(self) -> int:
        """Waits until the server knows this role, and returns how often it has seen one of this name start before."""

        def own_entry() -> list[dict[str, Any]]:
            status = self.status() if self.server_id is not None else None
            return [role for role in status["roles"] if role["instance"] == self._instance] if status else []

        starts = self.wait(explain.FOR_SERVER, "", own_entry)[0]["starts"]
        self.doing("starting")
        return int(starts)

    def beat_now(self) -> None:
        self._wake.set()

    @contextlib.contextmanager
    def beating(self) -> Iterator["Pulse"]:
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()
        try:
            yield self
        finally:
            self._closed = True
            if self._writer:
                self._writer.write_bytes(self._heartbeat(left=True))
                with contextlib.suppress(NoSuchTable):
                    self._writer.flush(1.0)
                self._writer.close()

    def _run(self) -> None:
        before = time.monotonic()
        while not self._closed:
            # If this process was frozen, that time is no sign of a dead server or a hung env.
            elapsed, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
            try:
                self._beat(elapsed)
            except RunError as error:
                self._stop.request(error)
            self._wake.wait(_BEAT_SECONDS if self._writer else 2 * _POLL_SECONDS)
            self._wake.clear()

    def _beat(self, elapsed: float) -> None:
        # A learner counts steps while its table warms up, and is waiting all the same.
        waiting = self._doing[0].startswith("waiting")
        progress = (self._doing, None if waiting else self.counters().get("env_steps"))
        self._stalled = self._stalled + elapsed if progress == self._progress else 0.0
        self._progress = progress
        self._check_env()
        try:
            self._watch_server()
        except Unreachable as error:
            self._lose_server(elapsed, error)
            return
        if self._unreachable >= _FIRST_WORD_SECONDS:
            log.warning(f"reached the replay server at {self._connection.address} again.")
        self._unreachable = self._redialled = 0.0
        if self._writer and not self._writer.pending and not self._closed:
            self._writer.write_bytes(self._heartbeat(left=False))
        activity, table, _ = self._doing
        if activity.startswith("waiting") and self._is_time_to_speak(self._stalled) and (status := self.status()):
            log.warning(explain.explain_wait(status, activity, table))

    def _check_env(self) -> None:
        limit = self._plan.runtime.env_timeout
        if self._doing[0] in (explain.COLLECTING, explain.EVALUATING) and self._stalled > _FIRST_WORD_SECONDS / 5:
            if self._stalled > limit:
                raise RunError(
                    f"The env has been in one step for {limit:g} s. If it is only slow, raise Runtime.env_timeout."
                )
            if self._is_time_to_speak(self._stalled):
                log.warning(f"waiting for the env, in one step for {self._stalled:.0f} s; giving up at {limit:g} s.")

    def _watch_server(self) -> None:
        info = self._connection.info()
        if info.id != self.server_id:
            self._check_config(tables.CONFIG in info.tables)
            self.server_id = info.id
            self._writer = self._writer or Writer(self._connection, tables.HEARTBEATS)
        if self.stops_on and info.tables[tables.ENDED].size:
            ended = read_document(self._connection, tables.ENDED, lambda ended: isinstance(ended["outcome"], str))
            if ended and ended["outcome"] in self.stops_on:
                self._stop.request(Ended(f"training has {ended['outcome']}."))

    def _check_config(self, has_table: bool) -> None:
        address = self._connection.address
        if not has_table:
            raise ConfigError(f"The Reverb server at {address} is not distrl's. Point --server at a distrl-replay.")
        theirs = read_document(self._connection, tables.CONFIG, lambda config: "protocol" in config)
        if theirs is None:
            raise Unreachable("it has not published its config")
        if found := differences(self._plan.fingerprint(), theirs, "there"):
            raise ConfigError(
                f"The server at {address} runs another config: {'; '.join(found[:8])}. "
                "Give every role the same gin flags."
            )

    def _lose_server(self, elapsed: float, error: Unreachable) -> None:
        self._unreachable += elapsed
        address, limit = self._connection.address, self._plan.runtime.connect_timeout
        advice = "Check --server, that distrl-replay is running, and that it has --listen=all if it is on another host."
        if self._unreachable > limit:
            raise RunError(f"Gave up on the replay server at {address} after {limit:g} s ({error}). {advice}")
        if self._unreachable > self._redialled + _REDIAL_SECONDS:
            self._redialled = self._unreachable
            self._connection.reconnect()
        if self._is_time_to_speak(self._unreachable):
            left = f"giving up in {limit - self._unreachable:.0f} s (Runtime.connect_timeout)"
            log.warning(f"waiting for the replay server at {address}: {error}; {left}. {advice}")

    def _is_time_to_speak(self, waited: float) -> bool:
        if waited < _FIRST_WORD_SECONDS or time.monotonic() < self._explained + min(waited, _NEXT_WORD_SECONDS):
            return False
        self._explained = time.monotonic()
        return not self._stop.reason

    def _heartbeat(self, left: bool) -> bytes:
        counters: dict[str, Any] = {"env_steps": 0, "train_steps": 0, "policies": {}} | self.counters()
        heartbeat = Heartbeat(
            name=self._name,
            role=self._role,
            instance=self._instance,
            pid=os.getpid(),
            activity=self._doing[0],
            stalled=self._stalled,
            seconds=self.seconds(),
            outcome=self.outcome,
            left=left,
            **counters,
        )
        return messages.encode(heartbeat)
