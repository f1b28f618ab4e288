"""The two ends of a variable container: a table that holds the newest weights."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError
from distrl.core.protos import encode_spec
from distrl.core.types import Weights
from distrl.replay import messages, tables
from distrl.replay.messages import Publication, Standing
from distrl.replay.tables import NoSuchTable, Tables, Unreachable

_REFRESH_SECONDS, _RETRY_SECONDS = 30.0, 0.05
_MOST_MISFITS = 3

log = logging.getLogger(__name__)


def _as_bytes(publication: Publication) -> list[np.ndarray]:
    return [np.frombuffer(publication.encode(), np.uint8)]


def as_stock_variables(publication: Publication) -> list[np.ndarray]:
    """In the order of an exported policy's `variables()`, and then the train step."""
    return [
        *(publication.weights[name] for name in sorted(publication.weights)),
        np.array(publication.clock.train_steps),
    ]


def stock_signature(weights: Weights) -> bytes:
    """For `as_stock_variables`, under the keys that TF-Agents' `ReverbVariableContainer` is used with."""
    variables = tuple(weights[name] for name in sorted(weights))
    return encode_spec({"policy_variables": variables, "train_step": np.zeros((), np.int64)})


class Publisher:
    def __init__(
        self, connection: Tables, table: str, columns: Callable[[Publication], list[np.ndarray]] = _as_bytes
    ) -> None:
        self._columns = columns
        self.latest: Publication | None = None
        self._writer = connection.writer(table)
        self._unsent, self._sent_at = False, 0.0

    def publish(self, publication: Publication) -> None:
        """Never blocks. While the server takes nothing, newer weights replace the ones that wait."""
        self.latest, self._unsent = publication, True
        self.flush(0)

    def flush(self, timeout: float) -> bool:
        """Whether the server has the latest weights, after waiting up to `timeout` s at a time."""
        # Sent again now and then, in case something else has written over them.
        self._unsent |= self.latest is not None and time.monotonic() > self._sent_at + _REFRESH_SECONDS
        if self._unsent and self.latest and self._writer.flush(timeout):
            self._writer.write([column[None] for column in self._columns(self.latest)])
            self._unsent, self._sent_at = False, time.monotonic()
        return not self._unsent and self._writer.flush(timeout)

    def close(self) -> None:
        self._writer.close()


class ShardedPublisher:
    """Publishes to every shard, and waits for none that the run has lost."""

    def __init__(self, shards: Sequence[Tables], table: str) -> None:
        self._shards, self._publishers = shards, [Publisher(shard, table) for shard in shards]

    @property
    def latest(self) -> Publication | None:
        return self._publishers[0].latest

    def publish(self, publication: Publication) -> None:
        for publisher in self._publishers:
            publisher.publish(publication)

    def flush(self, timeout: float) -> bool:
        needed = [True, *(shard.answers for shard in self._shards[1:])]
        done = [one.flush(timeout * need) or not need for one, need in zip(self._publishers, needed, strict=True)]
        return all(done)


class Subscriber:
    """Downloads weights only when there are new ones, and accepts only those shaped like `expected`.

    It asks `home` first, as long as that answers and has any.
    """

    def __init__(self, connection: Tables, table: str, expected: Weights, home: Tables | None = None) -> None:
        self.table = table
        self._connection, self._home = connection, None if home is connection else home
        self._shapes = {name: array.shape for name, array in expected.items()}
        self._misfits = 0  # In a row. One may be a stray item.
        self._seen: tuple[int, int] | None = None

    def wait(self, seconds: float) -> None:
        """Until the table has its first weights, at most."""
        started = time.monotonic()
        with contextlib.suppress(Unreachable, NoSuchTable):
            if seconds:
                list(self._sources()[0].sample(self.table, 1, wait=seconds, timeout=seconds + 1))
        time.sleep(max(0.0, min(seconds, _RETRY_SECONDS) - (time.monotonic() - started)))

    def poll(self, timeout: float = 60.0) -> Publication | None:
        data = self._download(timeout)
        if data is None:
            return None
        try:
            publication = Publication.decode(data)
            shapes = {name: array.shape for name, array in publication.weights.items()}
            if shapes != self._shapes:
                self._note_misfit(shapes)
        except ConfigError:
            raise
        except ValueError as error:
            log.warning(f"skipped a malformed item in {self.table}: {error}.")
            return None
        self._misfits = 0
        return publication

    def _sources(self) -> Sequence[Tables]:
        return [self._home, self._connection] if self._home and self._home.answers else [self._connection]

    def _download(self, timeout: float) -> Any | None:
        for source in self._sources():
            with contextlib.suppress(Unreachable, NoSuchTable):  # The role's heartbeat explains both.
                info = source.info()
                if not (table := info.tables.get(self.table)) or not table.size:
                    continue
                if (info.id, table.inserts) == self._seen:
                    return None
                data = source.newest(self.table, timeout)
                self._seen = self._seen if data is None else (info.id, table.inserts)
                return data
        return None

    def _note_misfit(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._misfits += 1
        if self._misfits < _MOST_MISFITS:
            raise ValueError("its weights do not fit this policy")
        found = in_words(differences(self._shapes, shapes), "from the learner", most=3)
        raise ConfigError(f"The weights in {self.table} do not fit: {found}. Give every role the same network code.")


_FETCH_SECONDS = 8.0  # The learner hears no signal meanwhile, and has 10 s to exit after one.


class Exchange:
    """One member's end. A server that is away only makes the news old."""

    def __init__(self, connection: Tables, name: str, members: Sequence[str]) -> None:
        self._connection, self._name = connection, name
        self._others = [member for member in members if member != name]
        self._writer, self._states = (
            connection.writer(tables.standings(name)),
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
