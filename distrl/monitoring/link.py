"""One role's watch on one server: whether it answers, whether it runs the same config, and heartbeats to it."""

import contextlib
from collections.abc import Callable
from typing import Any

from distrl.core.errors import ConfigError, differences
from distrl.monitoring.status import read_document
from distrl.replay import tables
from distrl.replay.client.connection import Connection, NoSuchTable, ServerInfo, Unreachable
from distrl.replay.client.writer import Writer

_REDIAL_SECONDS = 10.0


class Link:
    def __init__(self, connection: Connection, fingerprint: dict[str, Any]) -> None:
        self.connection = connection
        self.server_id: int | None = None  # Of the server that was last found to run the same config.
        self.unreachable = 0.0  # Seconds since it last answered.
        self._fingerprint = fingerprint
        self._heartbeats: Writer | None = None
        self._redialled = 0.0

    def watch(self, elapsed: float) -> ServerInfo:
        """Raises `Unreachable`, or `ConfigError` if the server belongs to another run."""
        try:
            info = self.connection.info()
            if info.id != self.server_id:
                self._check_config(info)
                self.server_id = info.id
                self._heartbeats = self._heartbeats or Writer(self.connection, tables.HEARTBEATS)
        except Unreachable:
            self.connection.answers = False
            self.unreachable += elapsed
            if self.unreachable > self._redialled + _REDIAL_SECONDS:
                self._redialled = self.unreachable
                self.connection.reconnect()
            raise
        self.connection.answers = True
        self.unreachable = self._redialled = 0.0
        return info

    def beat(self, heartbeat: Callable[[], bytes]) -> None:
        if self._heartbeats and not self._heartbeats.pending:
            self._heartbeats.write_bytes(heartbeat())

    def part(self, heartbeat: bytes) -> None:
        if self._heartbeats:
            self._heartbeats.write_bytes(heartbeat)
            with contextlib.suppress(NoSuchTable):
                self._heartbeats.flush(1.0 if self.connection.answers else 0.1)
            self._heartbeats.close()

    def _check_config(self, info: ServerInfo) -> None:
        address = self.connection.address
        if tables.CONFIG not in info.tables:
            raise ConfigError(f"The Reverb server at {address} is not distrl's. Point --server at a distrl-replay.")
        theirs = read_document(self.connection, tables.CONFIG, lambda config: "protocol" in config)
        if theirs is None:
            raise Unreachable("it has not published its config")
        if found := differences(self._fingerprint, theirs, "there"):
            raise ConfigError(
                f"The server at {address} runs another config: {'; '.join(found[:8])}. "
                "Give every role the same gin flags."
            )
