"""How the members of a population learn each other's standings, and fetch each other's states."""

import contextlib
import logging
from collections.abc import Sequence

from distrl.core.types import Weights
from distrl.replay import messages, tables
from distrl.replay.client.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.client.writer import Writer
from distrl.replay.messages import Publication, Standing
from distrl.replay.variables import Publisher, Subscriber

_FETCH_SECONDS = 8.0  # The learner hears no signal meanwhile, and has 10 s to exit after one.

log = logging.getLogger(__name__)


class Exchange:
    """One member's end. A server that is away only makes the news old."""

    def __init__(self, connection: Connection, name: str, members: Sequence[str]) -> None:
        self._connection, self._name = connection, name
        self._others = [member for member in members if member != name]
        self._writer, self._states = (
            Writer(connection, tables.standings(name)),
            Publisher(connection, tables.states(name)),
        )
        self._standings: dict[str, Standing] = {}
        self._seen: dict[str, tuple[int, int]] = {}
        self._unsent = False

    def post(self, standing: Standing, state: Publication | None = None) -> None:
        self._standings[self._name], self._unsent = standing, True
        if state:
            self._states.publish(state)
        self.flush()

    def flush(self) -> None:
        """A standing follows its state, so that whoever acts on it finds that state."""
        if self._states.flush(0) and self._unsent and self._writer.flush(0):
            self._writer.write_bytes(messages.encode(self._standings[self._name]))
            self._unsent = False

    def standings(self) -> dict[str, Standing]:
        if self._connection.answers:
            with contextlib.suppress(Unreachable, NoSuchTable):
                info = self._connection.info()
                for member in self._others:
                    table = info.tables.get(name := tables.standings(member))
                    if table and table.size and self._seen.get(member) != (info.id, table.inserts):
                        self._read(member, self._connection.newest(name))
                        self._seen[member] = (info.id, table.inserts)
        return dict(self._standings)

    def fetch(self, member: str, like: Weights) -> Publication | None:
        return Subscriber(self._connection, tables.states(member), like).poll(_FETCH_SECONDS)

    def _read(self, member: str, data: bytes | None) -> None:
        with contextlib.suppress(ValueError):
            if isinstance(standing := messages.decode(data), Standing):
                self._standings[member] = standing
                return
        log.warning(f"skipped a malformed item in {tables.standings(member)}.")
