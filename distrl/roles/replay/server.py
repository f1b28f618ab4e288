"""The replay server, from its start to its exit.

It reads no config, and imports no algorithm, network or env: a role registers all that it needs to know.
"""

import contextlib
import functools
import json
import logging
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.core.compare import in_words
from distrl.core.experiment import Runtime
from distrl.gateway import ports
from distrl.gateway.server import Gateway
from distrl.monitoring import explain, prometheus
from distrl.monitoring.resources import Meter
from distrl.monitoring.status import HeartbeatRate, Status, StatusTracker
from distrl.replay import messages, tables
from distrl.replay.messages import Heartbeat
from distrl.replay.readers import Mailbox
from distrl.replay.registration import PROTOCOL, Flags, Registration
from distrl.replay.reverb import server as reverb_server
from distrl.replay.reverb.client import name_of_run, record_port
from distrl.replay.tables import Tables, Unreachable
from distrl.roles.replay import experience
from distrl.system import files
from distrl.system.notices import Topic
from distrl.system.stop import Ended, Stop
from distrl.system.waits import AwakeClock, WaitTimer

_STATUS_SECONDS = 0.5
_SPACES_SECONDS = 10.0
_OTHER_FLAGS_SECONDS = 10.0  # That a registration with other flags waits for a better one.
_GONE_SECONDS = 15.0  # Nobody waits longer for a silent role.
_SHARD_MARKER = Path("replay", ".further-shard")
_START_A_ROLE = (
    "no collector or eval has brought them. Start distrl-collect with the same gin flags, or distrl-train if the run "
    "has no env"
)

log = logging.getLogger(__name__)


def serve(port: int, everywhere: bool, root: Path, flags: Flags, stop: Stop) -> None:
    """Waits for a role to register, and serves the run's tables until the run is over."""
    registrar = Registrar(flags)
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.exclusive(root / "replay", "distrl-replay"))
        record_port(root, port)  # Before taking the port, which another run may have.
        gateway = Gateway(ports.take(port, everywhere, "--port"), name_of_run(root), registrar.about, registrar.receive)
        stack.callback(gateway.close)
        registration = registrar.wait(stop, Ending.shard_timeout(root))
        publisher = stack.enter_context(serving(registration, gateway, root, stop))
        while not publisher.done:
            publisher.step()
            stop.check()  # After the step, since a heartbeat may say how training ended.


@contextlib.contextmanager
def serving(registration: Registration, gateway: Gateway, root: Path, stop: Stop) -> Iterator["StatusPublisher"]:
    """Serves a run's tables behind `gateway`, with its saved experience or its prefill. Step what this yields."""
    specs = {name: policy.replay for name, policy in registration.trained.items()}
    tracker = StatusTracker(specs, registration.max_env_steps)
    open_tables = functools.partial(reverb_server.serve, gateway)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(experience.holding(registration, open_tables, root, stop, lambda: tracker.outcome))
        log.info(f"serving on port {gateway.port}.")
        meter = stack.enter_context(Meter(registration.runtime.resource_seconds).running())
        publisher = stack.enter_context(contextlib.closing(StatusPublisher(registration, server, tracker, meter, root)))
        stack.enter_context(
            prometheus.serving(registration.runtime, "replay", "replay", lambda: prometheus.of_server(tracker.latest))
        )
        yield publisher


class Registrar:
    """Chooses the registration that a server makes its tables from.

    The server cannot read its gin `flags`, but it can compare their text with a role's, so that a mistaken role does
    not decide for the rest. A role with the same flags is taken at once. One whose flags give another value to a
    setting that all must agree on is never taken, and exits. Of any others, the closest is taken after a short wait.
    """

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._best: Registration | None = None
        self._choosing = threading.Lock()
        self._chosen = threading.Event()

    def about(self) -> dict[str, Any]:
        """Returns what the gateway tells callers until the tables are up."""
        about: dict[str, Any] = {"settings": {"protocol": PROTOCOL, **self._flags}}
        if not self._best:
            about["waiting"] = f"it needs the env's spaces, and {_START_A_ROLE}"
        return about

    def receive(self, data: bytes) -> None:
        """Considers what a caller has registered. The gateway calls it on the caller's own thread."""
        registration = None if self._chosen.is_set() else Registration.decode(data)
        if not registration or registration.conflicts(self._flags):
            return
        distance = len(registration.other_flags(self._flags))
        with self._choosing:
            if not self._best or distance < len(self._best.other_flags(self._flags)):
                self._best = registration
            if not distance:
                self._chosen.set()

    def wait(self, stop: Stop, timeout: float | None = None) -> Registration:
        """Returns the registration that is chosen. Raises `Ended` if none has come within `timeout` seconds."""
        absence = WaitTimer(first=3.0, clock=AwakeClock())
        while not self._best:
            stop.check()
            if timeout is not None and absence.seconds > timeout:
                raise Ended(_nobody_has_come(timeout))
            if absence.is_due():
                words = f"waiting for the env's spaces, which the tables are made from; {_START_A_ROLE}."
                log.warning(words, extra={"topic": Topic.WAIT})
            self._chosen.wait(0.1)
        patience = WaitTimer()
        while not self._chosen.wait(0.1) and patience.seconds < _OTHER_FLAGS_SECONDS:
            stop.check()
        self._chosen.set()
        chosen = self._best
        if found := chosen.other_flags(self._flags):
            words = in_words(found, "for this server")
            log.warning(f"no role has this server's gin flags, so it takes the config of one where {words}.")
        return chosen.with_server_flags(self._flags)


class StatusPublisher:
    """Turns the roles' heartbeats into the run's status, and publishes that with the other documents of a server.

    Attributes:
        tracker: What the heartbeats have said.
        done: Whether the server should leave.
    """

    def __init__(
        self, registration: Registration, server: Tables, tracker: StatusTracker, meter: Meter, root: Path
    ) -> None:
        self.tracker = tracker
        self.done = False
        self._server = server
        self._meter = meter
        self._ending = Ending(registration.runtime, root)
        self._spaces = registration.env.encode()
        layouts = {name: policy.layout.digest for name, policy in registration.trained.items()}
        self._config = registration.settings | {"arguments": registration.arguments, "layouts": layouts}
        self._heartbeats = Mailbox(server, tables.HEARTBEATS, messages.decode)
        documents = (tables.CONFIG, tables.SPACES, tables.STATUS, tables.ENDED)
        self._writers = {table: server.writer(table) for table in documents}
        self._clock = AwakeClock(longest_tick=3.0)
        self._spaces_timer = WaitTimer(0.0, _SPACES_SECONDS, self._clock)
        self._status_due = 0.0
        self._news_due = 0.0  # When a status may go out early, because a role has come or gone.
        self._warning_due = 5.0
        self._has_ended = False

    def step(self) -> None:
        """Waits a moment for heartbeats, and publishes the status if it is due."""
        received = [beat for beat in self._heartbeats.take(_STATUS_SECONDS / 2) if isinstance(beat, Heartbeat)]
        now = self._clock()
        news = [self.tracker.hear(beat, now) for beat in received]
        if any(news):
            self._status_due = min(self._status_due, self._news_due)
        if now < self._status_due:
            return
        try:
            status = self.tracker.status(self._server.info(), now, self._meter.latest)
        except Unreachable:
            return
        self._publish(status)
        self._news_due = now + HeartbeatRate(len(status["roles"])).home_period
        self._status_due = max(self._news_due, now + _STATUS_SECONDS)
        self.done = self._ending.has_come(status, now)
        if not self.done:
            self._warn_of_problems(status, now)

    def close(self) -> None:
        self._heartbeats.close()
        for writer in self._writers.values():
            writer.close()

    def _publish(self, status: Status) -> None:
        """Writes each document again, in case something else has written over it."""
        if self._spaces_timer.is_due():  # Less often than the rest, since bounds can make it large.
            self._writers[tables.SPACES].write_bytes(self._spaces)
        documents = {tables.CONFIG: self._config, tables.STATUS: status}
        self._has_ended |= self.tracker.outcome is not None
        if self._has_ended:  # A learner that starts again takes back the end.
            documents[tables.ENDED] = {"outcome": self.tracker.outcome or "running"}
        for table, document in documents.items():
            self._writers[table].write_bytes(json.dumps(document).encode())

    def _warn_of_problems(self, status: Status, now: float) -> None:
        problems = explain.problems(status)
        if not problems:
            self._warning_due = max(self._warning_due, now + 1.5)  # A quick restart needs no warning.
        elif now >= self._warning_due:
            log.warning(f"{'; '.join(problems[:5])}.", extra={"topic": Topic.WAIT})
            self._warning_due = now + 10.0


class Ending:
    """Decides when a server leaves: after training, or when it must have missed the end of it.

    The first server of a run that goes on waits for its roles as long as it takes. A further shard does not. Only roles
    can tell a server that it is one, and after a restart there may be none, so it keeps a marker file in its folder.
    """

    def __init__(self, runtime: Runtime, root: Path) -> None:
        self._runtime = runtime
        self._marker = root / _SHARD_MARKER
        self._is_shard = self._marker.exists()
        self._running_at = 0.0  # When training was last seen to go on.
        self._visited_at = 0.0  # When a role was last here.

    @staticmethod
    def shard_timeout(root: Path) -> float | None:
        """Returns how long a further shard in `root` waits for a role, or None if its server is not known to be one."""
        try:
            return float((root / _SHARD_MARKER).read_text())
        except ValueError:
            return Runtime.connect_timeout
        except OSError:
            return None

    def has_come(self, status: Status, now: float) -> bool:
        """Returns whether to leave, and if so, logs why."""
        present = (role for role in status["roles"] if role["state"] != "left")
        here = [role for role in present if role["heartbeat_age"] < _GONE_SECONDS + role["period"]]
        if here:
            self._visited_at = now
            self._mark_as_shard(any(role["shard"] for role in here))
        if status["outcome"]:
            is_over = not here and now >= self._running_at + self._runtime.linger_seconds
            if is_over:
                log.info(f"training has {status['outcome']}, and every role has left.")
            return is_over
        self._running_at = now
        is_partly_over = any(table["outcome"] for table in status["tables"].values())
        if (is_partly_over or self._is_shard) and now > self._visited_at + self._runtime.connect_timeout:
            log.warning(_nobody_has_come(self._runtime.connect_timeout))
            return True
        return False

    def _mark_as_shard(self, is_shard: bool) -> None:
        if is_shard != self._is_shard:
            self._is_shard = is_shard
            with contextlib.suppress(OSError):
                self._marker.unlink(missing_ok=True)
                if is_shard:
                    files.write_text(self._marker, str(self._runtime.connect_timeout))


def _nobody_has_come(seconds: float) -> str:
    return f"no role has come for {seconds:g} s (Runtime.connect_timeout), so the run must be over."
