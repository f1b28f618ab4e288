"""The tables through which roles exchange everything: the protocol to use them by, and their names.

`docs/architecture.md` says who writes and reads each table. `tests/replay/test_tables.py` holds every kind of tables
to the same behaviour.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from distrl.core.algorithm import ReplaySpec
from distrl.core.errors import RunError

KEY_BITS = 62  # The bits of a key above these number the tables that share the item.


class Unreachable(RunError):
    """The server did not answer. Trying again may succeed."""


class NoConnection(Unreachable):
    """Nothing listens at the address, or nothing leads there."""


class NotStarted(NoConnection):
    """The server is there, and has no tables yet."""


class Refused(RunError):
    """The server answered that the request is wrong. Trying again would not help."""


class NoSuchTable(RunError):
    """The server answered, and has no table of that name."""

    def __init__(self, address: str, table: str) -> None:
        super().__init__(f"The Reverb server at {address} has no table {table!r}.")


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """A table's counters, in items."""

    size: int
    max_size: int
    min_size: int
    samples_per_insert: float
    inserts: int
    samples: int
    signature: bytes = b""  # What `items.read_signature` reads.


class ServerInfo(NamedTuple):
    """The counters of all of a server's tables, by name."""

    id: int  # New each time that the server starts.
    tables: dict[str, TableInfo]


class Sample(NamedTuple):
    """One item as it comes out of a table."""

    key: int
    data: Any  # A buffer with its columns, one after the other.
    chance: float  # Of being sampled, relative to uniform sampling.


class Writer(Protocol):
    """Inserts items into one table, in order. Writing never blocks, so callers bound their memory with `flush`."""

    table: str
    streams: int  # Grows each time that the writer connects to the server.

    @property
    def pending(self) -> int:
        """How many items have been written, and are not yet in the table."""

    def write(self, columns: Sequence[np.ndarray], priority: float = 1.0) -> None:
        """Writes one item for each leading index of `columns`, which must not change afterwards."""

    def write_bytes(self, data: bytes) -> None:
        """Writes one item that holds `data`."""
        self.write([np.frombuffer(data, np.uint8)[None]])

    def flush(self, timeout: float, leave: int = 0) -> bool:
        """Waits until at most `leave` items are pending. Returns False if that takes more than `timeout` seconds."""

    def close(self) -> None:
        """Stops writing. Pending items may be lost."""


class Tables(Protocol):
    """The tables of one server, which any thread may use. Calls raise `Unreachable`, `Refused` or `NoSuchTable`."""

    address: str  # For messages.
    is_in_memory: bool  # Whether they are in this process. Then they answer at once, and nothing else writes to them.
    answers: bool  # Whoever watches the server keeps this up to date, so that others need not wait for a lost shard.

    def info(self, timeout: float = 2.0) -> ServerInfo:
        """Returns the counters of every table."""

    def table(self, name: str) -> TableInfo:
        """Returns the counters of one table."""
        tables = self.info().tables
        if name not in tables:
            raise NoSuchTable(self.address, name)
        return tables[name]

    def writer(self, table: str, other_tables: Sequence[str] = ()) -> Writer:
        """Returns a new writer for `table`. Its items also go into `other_tables`, which must never block."""

    def sample(
        self, table: str, count: int, wait: float | None, timeout: float | None = None
    ) -> Iterator[list[Sample]]:
        """Yields up to `count` items as they arrive, and ends once the table has had none to give for `wait` seconds.

        When `wait` runs out, items that have been taken and not yet sent may be lost. So a table that gives out each
        item once must be read with None, which waits for ever, or with a `count` of 1.
        """

    def newest(self, table: str, timeout: float = 2.0, is_expected: bool = False) -> Any | None:
        """Returns the content of a table that keeps one item, or None while it is empty.

        To a short wait, a busy server answers as if it were empty. So if the item `is_expected`, the wait is long.
        """
        wait = timeout / 2 if is_expected else 0.01
        samples = [sample for part in self.sample(table, 1, wait, timeout) for sample in part]
        return samples[0].data if samples else None

    def entries(self, table: str, count: int, timeout: float) -> Iterator[Any]:
        """Yields `count` samples, which the table must have, as Reverb's `Entry` messages. A snapshot stores those."""

    def update_priorities(self, table: str, priorities: dict[int, float]) -> None:
        """Sets the priorities of items by their keys. It ignores the keys of items that have gone."""

    def delete(self, table: str, keys: Sequence[int]) -> None:
        """Removes items by their keys. It ignores the keys of items that have gone."""

    def snapshot(self) -> Path:
        """Writes every table to a new folder on the server's disk, and returns that folder."""

    def reconnect(self) -> None:
        """Ends every call in progress, so that the next one connects again."""

    def close(self) -> None:
        """Ends every call in progress, and makes later ones raise `Unreachable`."""


def key_in_table(key: int, table_index: int) -> int:
    """Returns the key that an item has in another of the tables that share it. The table written to has index 0."""
    return key % (1 << KEY_BITS) + (min(table_index, 3) << KEY_BITS)


# The names of a run's tables.
CONFIG = "config"
SPACES = "spaces"
HEARTBEATS = "heartbeats"
STATUS = "status"
ENDED = "ended"
ANSWERS = "answers"
FRESH = "/fresh"  # Ends the name of that pool's table.


def episodes(policy: str) -> str:
    return f"episodes/{policy}"


def pools(policy: str, spec: ReplaySpec) -> list[str]:
    """Returns the table of each of the spec's pools."""
    return [episodes(policy), *(f"{episodes(policy)}/{pool.kind}" for pool in spec.pools[1:])]


def held_out(policy: str) -> str:
    return f"held_out/{policy}"


def variables(policy: str) -> str:
    return f"variables/{policy}"


def frozen_weights(policy: str) -> str:
    return f"frozen_weights/{policy}"


def variable_container(policy: str) -> str:
    return f"variable_container/{policy}"


def candidates(policy: str) -> str:
    return f"candidates/{policy}"


def standings(policy: str) -> str:
    return f"standings/{policy}"


def states(policy: str) -> str:
    return f"states/{policy}"


def reports(policy: str) -> str:
    return f"reports/{policy}"


def orders(kind: str, number: int) -> str:
    """Returns the table of a repeatable run that has this order for the roles of a kind. Two are under way at most."""
    return f"orders/{kind}/{number % 2}"


def unsaved(policy: str) -> str:
    return f"unsaved/{policy}"


def oldest(policy: str) -> str:
    return f"oldest/{policy}"
