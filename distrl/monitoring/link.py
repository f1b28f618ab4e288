"""One role's watch on one server: whether it answers, whether it runs the same config, and heartbeats to it."""

import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrl.config.build import RunSettings
from distrl.config.env_description import EnvDescription, env_settings
from distrl.config.history import setting_differences
from distrl.config.run_spec import RunSpec
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, RunError
from distrl.core.lazy import tf
from distrl.monitoring.status import read_document
from distrl.replay import tables
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NoSuchTable, NotStarted, Tables, Unreachable, Writer
from distrl.system.notices import Topic
from distrl.system.stop import Stop

_REDIAL_SECONDS, _CONFIRM_SECONDS = 10.0, 0.25
_SAME_FLAGS = "Give every role the same gin flags."
_SAME_ENV = (
    "Give every role the same gin flags and the same env. If the env has changed since the run in the server's or the "
    "learner's folder, choose another --root_dir."
)
_CHECK_SERVER = "Check --server, that distrl-replay is running, and that it has --listen=all if it is on another host."


class Link:
    def __init__(self, connection: Tables, run_spec: RunSpec) -> None:
        self.connection = connection
        self.server_id: int | None = None  # Of the server that was last found to run the same config.
        self.unreachable = 0.0  # Seconds since it last answered.
        self.absent = 0.0  # Seconds since it or its gateway did.
        self.period = 0.0  # As the last heartbeat gave it. The server expects the next by then.
        self._run_spec = run_spec
        # The tables are made for the collectors' env, so it is eval's that must fit.
        is_second = run_spec.has_eval_env and not run_spec.experiment.is_offline
        if isinstance(connection, Connection):
            connection.dialer.registration = b"" if is_second else run_spec.env.encode()
        self._heartbeats: Writer | None = None
        self._redialled = self._sent_at = 0.0
        self._trusted_stream = 0

    @property
    def is_sound(self) -> bool:
        """Heartbeats that are confirmed, on a stream that has never broken, show that it is the same live server."""
        writer = self._heartbeats
        if not writer or self.unreachable or writer.streams != self._trusted_stream:
            return False
        return not writer.pending or time.monotonic() < self._sent_at + _CONFIRM_SECONDS

    def watch(self, elapsed: float) -> None:
        """Raises `Unreachable`, or `ConfigError` if the server belongs to another run."""
        if self.is_sound:
            return
        self._trusted_stream = self._heartbeats.streams if self._heartbeats else 0
        try:
            info = self.connection.info()
            if info.id != self.server_id:
                self._check_config()
                self.server_id, self._sent_at = info.id, 0.0
                self._heartbeats = self._heartbeats or self.connection.writer(tables.HEARTBEATS)
        except Unreachable as error:
            self.connection.answers = False
            self.unreachable += elapsed
            if self.unreachable > self._redialled + _REDIAL_SECONDS:
                self._redialled = self.unreachable
                self.connection.reconnect()
            is_there = check_if_starting(self.connection.address, self._run_spec.env.settings, error)
            self.absent = 0.0 if is_there else self.absent + elapsed
            raise
        self.connection.answers = True
        self.unreachable = self.absent = self._redialled = 0.0

    def beat(self, heartbeat: Callable[[], bytes], period: float) -> None:
        is_due = time.monotonic() >= self._sent_at + min(period, self.period)
        if self._heartbeats and not self._heartbeats.pending and is_due:
            self._sent_at, self.period = time.monotonic(), period
            self._heartbeats.write_bytes(heartbeat())

    def part(self, heartbeat: bytes) -> None:
        if self._heartbeats:
            self._heartbeats.write_bytes(heartbeat)
            with contextlib.suppress(NoSuchTable):
                self._heartbeats.flush(1.0 if self.connection.answers else 0.1)
            self._heartbeats.close()

    def _check_config(self) -> None:
        address = self.connection.address
        theirs = read_document(self.connection, tables.CONFIG, lambda config: "protocol" in config)
        if theirs is None:
            raise Unreachable("it has not published its config")
        arguments = theirs.pop("arguments", {})
        ours, spaces = self._run_spec.fingerprint(), self._run_spec.flat_spaces()
        if any(theirs.get(key, value) != value for key, value in ours.items() if key not in spaces):
            check_same(address, ours, theirs)
        found = setting_differences(self._run_spec.arguments(), arguments)
        if found:
            raise ConfigError(f"The server at {address} runs another config: {in_words(found, 'there')}. {_SAME_FLAGS}")
        unlike = differences(ours, theirs) if self._run_spec.has_eval_env else []
        if unlike:
            words = in_words(unlike, "in the collectors' env")
            raise ConfigError(f"Experiment.eval_env has other spaces: {words}. Give both the same.")
        check_same(address, ours, theirs, _SAME_ENV)


def check_if_starting(address: str, settings: dict[str, str], error: Unreachable) -> bool:
    """Whether the server has yet to make its tables, which a role waits for as long as it takes.

    Raises `ConfigError` if it expects an env with other `settings`.
    """
    if isinstance(error, NotStarted) and error.settings is not None:
        check_same(address, settings, error.settings)
    return isinstance(error, NotStarted)


def check_same(address: str, ours: dict[str, Any], theirs: dict[str, Any], way_out: str = _SAME_FLAGS) -> None:
    found = differences(ours, theirs)
    if found:
        raise ConfigError(f"The server at {address} runs another config: {in_words(found, 'there')}. {way_out}")


def waiting(address: str, reason: Unreachable, left: float) -> str:
    if isinstance(reason, NotStarted):
        return f"waiting for the replay server at {address}: {reason}."
    deadline = f"giving up in {left:.0f} s (Runtime.connect_timeout)"
    return f"waiting for the replay server at {address}: {reason}; {deadline}. {_CHECK_SERVER}"


def giving_up(address: str, reason: Unreachable, limit: float) -> RunError:
    return RunError(f"Gave up on the replay server at {address} after {limit:g} s ({reason}). {_CHECK_SERVER}")


_POLL_SECONDS, _FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS, _LONGEST_TICK = 0.05, 5.0, 10.0, 5.0

log = logging.getLogger(__name__)


def await_description(setup: RunSettings, connection: Connection, root: Path, stop: Stop) -> EnvDescription:
    """The server's comes first: if the env has changed, the learner refuses its checkpoints and changes nothing."""
    tf.nest  # noqa: B018 - the import takes seconds, in which the server can start.
    settings, stored = env_settings(setup.config), EnvDescription.load(root, setup.config)
    if not setup.experiment.has_envs:
        stored = EnvDescription.of_dataset(setup.experiment, setup.config)
    connection.dialer.registration = stored.encode() if stored else b""
    address, limit = connection.address, setup.runtime.connect_timeout
    absent, before = 0.0, time.monotonic()
    word_due = before + _FIRST_WORD_SECONDS
    while True:
        stop.check()
        try:
            return _fetch(connection, settings)
        except Unreachable as error:
            reason = error
        elapsed, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
        absent = 0.0 if check_if_starting(address, settings, reason) else absent + elapsed
        if absent > limit:
            raise giving_up(address, reason, limit)
        if before > word_due:
            word_due = before + _NEXT_WORD_SECONDS
            log.warning(waiting(address, reason, limit - absent), extra={"topic": Topic.SERVER_LOST})
        time.sleep(_POLL_SECONDS)


def _fetch(connection: Connection, settings: dict[str, str]) -> EnvDescription:
    description = EnvDescription.decode(connection.newest(tables.SPACES))
    if not description:
        raise Unreachable("it has not published the env's spaces")
    check_same(connection.address, settings, description.settings)
    return description
