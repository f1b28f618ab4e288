"""Publishes weights to a table that keeps the newest ones, and fetches them from there."""

import contextlib
import hashlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError
from distrl.core.protos import encode_spec
from distrl.core.types import FROZEN, Weights
from distrl.replay import messages, tables
from distrl.replay.messages import Publication, Standing
from distrl.replay.tables import NoSuchTable, Tables, Unreachable

_REFRESH_SECONDS = 30.0
_RETRY_SECONDS = 0.05
_FETCH_SECONDS = 8.0  # The learner hears no signal meanwhile, and has 10 s to exit after one.
_MOST_MISFITS = 3

log = logging.getLogger(__name__)


def _as_bytes(publication: Publication) -> list[np.ndarray]:
    return [np.frombuffer(publication.encode(), np.uint8)]


def as_stock_variables(publication: Publication) -> list[np.ndarray]:
    """Returns the weights in the order of an exported policy's `variables()`, and then the train step."""
    return [*nests.leaves(publication.weights), np.array(publication.clock.train_steps)]


def stock_signature(weights: Weights) -> bytes:
    """Returns the signature for `as_stock_variables`, with the keys that `ReverbVariableContainer` is used with."""
    return encode_spec({"policy_variables": tuple(nests.leaves(weights)), "train_step": np.zeros((), np.int64)})


class Publisher:
    """Writes weights to one table, as the `columns` that it makes of them."""

    def __init__(
        self, server: Tables, table: str, columns: Callable[[Publication], list[np.ndarray]] = _as_bytes
    ) -> None:
        self.latest: Publication | None = None
        self._columns = columns
        self._writer = server.writer(table)
        self._is_unsent = False
        self._sent_at = 0.0
        self._refresh_seconds = math.inf if server.is_in_memory else _REFRESH_SECONDS

    def publish(self, publication: Publication) -> None:
        """Sends weights without blocking. While the server takes nothing, newer weights replace the ones that wait."""
        self.latest = publication
        self._is_unsent = True
        self.flush(0)

    def flush(self, timeout: float) -> bool:
        """Returns whether the server has the latest weights, after waiting up to `timeout` seconds at a time."""
        # They are sent again now and then, in case something else has written over them.
        self._is_unsent |= self.latest is not None and time.monotonic() > self._sent_at + self._refresh_seconds
        if self._is_unsent and self.latest and self._writer.flush(timeout):
            self._writer.write([column[None] for column in self._columns(self.latest)])
            self._is_unsent = False
            self._sent_at = time.monotonic()
        return not self._is_unsent and self._writer.flush(timeout)

    def close(self) -> None:
        self._writer.close()


class ShardedPublisher:
    """Publishes to every shard, and waits for no lost shard but the first."""

    def __init__(self, shards: Sequence[Tables], table: str) -> None:
        self._shards = shards
        self._publishers = [Publisher(shard, table) for shard in shards]

    @property
    def latest(self) -> Publication | None:
        return self._publishers[0].latest

    def publish(self, publication: Publication) -> None:
        for publisher in self._publishers:
            publisher.publish(publication)

    def flush(self, timeout: float) -> bool:
        is_done = self._publishers[0].flush(timeout)
        for shard, publisher in zip(self._shards[1:], self._publishers[1:], strict=True):
            is_done &= publisher.flush(timeout if shard.answers else 0) or not shard.answers
        return is_done


class FrozenWeightsPublisher:
    """Publishes a policy's frozen weights apart from the others, and again only if they have changed."""

    def __init__(self, shards: Sequence[Tables], policy: str) -> None:
        self._publisher = ShardedPublisher(shards, tables.frozen_weights(policy))
        self.flush = self._publisher.flush

    def send_again(self) -> None:
        """Publishes them to a server that has just started."""
        if self._publisher.latest:
            self._publisher.publish(self._publisher.latest)

    def split_off(self, publication: Publication) -> Publication:
        """Returns `publication` with the digest of its frozen weights in their place, having published those."""
        frozen = {name: array for name, array in publication.weights.items() if name.endswith(FROZEN)}
        if not frozen:
            return publication
        sent = self._publisher.latest
        if not (sent and all(np.array_equal(array, sent.weights[name]) for name, array in frozen.items())):
            digest = hashlib.sha256(b"".join(array.tobytes() for array in frozen.values())).hexdigest()
            sent = publication._replace(weights=frozen, frozen=digest)
            self._publisher.publish(sent)
        others = {name: array for name, array in publication.weights.items() if name not in frozen}
        return publication._replace(weights=others, frozen=sent.frozen)


class Subscriber:
    """Downloads weights only when there are new ones, and accepts only those shaped like `expected`.

    It asks `home` before `server`, as long as that answers and has any. It adds the frozen weights of `policy`.
    """

    def __init__(
        self, server: Tables, table: str, expected: Weights, home: Tables | None = None, policy: str | None = None
    ) -> None:
        self._frozen_source = Subscriber(server, tables.frozen_weights(policy), {}, home) if policy else None
        self._frozen: Publication | None = None
        self._incomplete: Publication | None = None  # Downloaded weights whose frozen ones are still on their way.
        self.table = table
        self._server = server
        self._home = None if home is server else home
        self._shapes = {name: array.shape for name, array in expected.items()}
        self._misfits = 0  # In a row. One may be a stray item.
        self._seen: tuple[int, int] | None = None  # The server's id and the table's inserts, at the last download.

    def wait(self, seconds: float) -> None:
        """Waits until the table has its first weights, for `seconds` at most."""
        started = time.monotonic()
        with contextlib.suppress(Unreachable, NoSuchTable):
            if seconds:
                list(self._sources()[0].sample(self.table, 1, wait=seconds, timeout=seconds + 1))
        waited = time.monotonic() - started
        time.sleep(max(0.0, min(seconds, _RETRY_SECONDS) - waited))  # So that a caller's loop never spins.

    def poll(self, timeout: float = 60.0) -> Publication | None:
        """Returns new weights, if there are any. Raises `ConfigError` if several in a row have other shapes."""
        publication = self._decoded(timeout) or self._incomplete
        self._incomplete = None
        if publication and publication.frozen and self._frozen_source:
            if not self._frozen or self._frozen.frozen != publication.frozen:
                self._frozen = self._frozen_source._decoded(timeout) or self._frozen
            if not self._frozen or self._frozen.frozen != publication.frozen:
                self._incomplete = publication
                return None
            wanted = {name: array for name, array in self._frozen.weights.items() if name in self._shapes}
            publication = publication._replace(weights=publication.weights | wanted)
        return publication if publication and self._fits(publication.weights) else None

    def _decoded(self, timeout: float) -> Publication | None:
        data = self.download(timeout)
        try:
            return None if data is None else Publication.decode(data)
        except ValueError as error:
            log.warning(f"skipped a malformed item in {self.table}: {error}.")
            return None

    def _sources(self) -> list[Tables]:
        return [self._home, self._server] if self._home and self._home.answers else [self._server]

    def download(self, timeout: float) -> Any | None:
        """Returns the content of the table, if that is new."""
        for source in self._sources():
            with contextlib.suppress(Unreachable, NoSuchTable):  # The role's heartbeat explains both.
                info = source.info()
                table = info.tables.get(self.table)
                if not table or not table.size:
                    continue
                if (info.id, table.inserts) == self._seen:
                    return None
                data = source.newest(self.table, timeout, is_expected=True)
                if data is not None:
                    self._seen = (info.id, table.inserts)
                return data
        return None

    def _fits(self, weights: Weights) -> bool:
        shapes = {name: array.shape for name, array in weights.items()}
        if shapes == self._shapes:
            self._misfits = 0
            return True
        self._misfits += 1
        if self._misfits >= _MOST_MISFITS:
            found = in_words(differences(self._shapes, shapes), "from the learner", most=3)
            raise ConfigError(
                f"The weights in {self.table} do not fit: {found}. Give every role the same network code."
            )
        log.warning(f"skipped a malformed item in {self.table}: its weights do not fit this policy.")
        return False


class Exchange:
    """Tells the other members of a population this one's standing and state, and reads theirs.

    While the server is away, it gives the standings that it read last.
    """

    def __init__(self, server: Tables, name: str, members: Sequence[str]) -> None:
        self._server = server
        self._name = name
        self._others = [member for member in members if member != name]
        self._standing_writer = server.writer(tables.standings(name))
        self._state_publisher = Publisher(server, tables.states(name))
        self._standings: dict[str, Standing] = {}
        self._seen: dict[str, tuple[int, int]] = {}  # By member, as in `Subscriber`.
        self._is_unsent = False

    def post(self, standing: Standing, state: Publication | None = None) -> None:
        """Sends this member's standing, and its state if that is given. Never blocks."""
        self._standings[self._name] = standing
        self._is_unsent = True
        if state:
            self._state_publisher.publish(state)
        self.flush()

    def flush(self) -> None:
        """Sends what waits. A standing follows its state, so that whoever acts on it finds that state."""
        if self._state_publisher.flush(0) and self._is_unsent and self._standing_writer.flush(0):
            self._standing_writer.write_bytes(messages.encode(self._standings[self._name]))
            self._is_unsent = False

    def standings(self) -> dict[str, Standing]:
        """Returns the latest standing of each member that has posted one."""
        if self._server.answers:
            with contextlib.suppress(Unreachable, NoSuchTable):
                info = self._server.info()
                for member in self._others:
                    table = info.tables.get(tables.standings(member))
                    if table and table.size and self._seen.get(member) != (info.id, table.inserts):
                        self._read_standing(member)
                        self._seen[member] = (info.id, table.inserts)
        return dict(self._standings)

    def fetch(self, member: str, like: Weights) -> Publication | None:
        """Returns a member's state, or None if the server has none that is shaped `like` this one's."""
        return Subscriber(self._server, tables.states(member), like).poll(_FETCH_SECONDS)

    def _read_standing(self, member: str) -> None:
        data = self._server.newest(tables.standings(member))
        with contextlib.suppress(ValueError):
            if isinstance(standing := messages.decode(data), Standing):
                self._standings[member] = standing
                return
        log.warning(f"skipped a malformed item in {tables.standings(member)}.")
