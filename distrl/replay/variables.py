"""The two ends of a variable container: a table that holds the newest weights."""

import logging
import time
from collections.abc import Callable

import numpy as np

from distrl.core.errors import ConfigError, differences
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import Weights
from distrl.replay.client.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.client.writer import Writer
from distrl.replay.messages import Publication

_REFRESH_SECONDS = 30.0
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


def stock_signature(weights: Weights) -> Nest:
    """For `as_stock_variables`, under the keys that TF-Agents' `ReverbVariableContainer` is used with."""
    specs = tuple(tf.TensorSpec(weights[name].shape, weights[name].dtype) for name in sorted(weights))
    return {"policy_variables": specs, "train_step": tf.TensorSpec((), tf.int64)}


class Publisher:
    def __init__(
        self, connection: Connection, table: str, columns: Callable[[Publication], list[np.ndarray]] = _as_bytes
    ) -> None:
        self._columns = columns
        self.latest: Publication | None = None
        self._writer = Writer(connection, table)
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


class Subscriber:
    """Downloads weights only when there are new ones, and accepts only those shaped like `expected`."""

    def __init__(self, connection: Connection, table: str, expected: Weights) -> None:
        self.table = table
        self._connection = connection
        self._shapes = {name: array.shape for name, array in expected.items()}
        self._misfits = 0  # In a row. One may be a stray item.
        self._seen: tuple[int, int] | None = None

    def poll(self, timeout: float = 60.0) -> Publication | None:
        try:
            info = self._connection.info()
            table = info.tables.get(self.table)
            if table is None or table.size == 0 or (info.id, table.inserts) == self._seen:
                return None
            data = self._connection.newest(self.table, timeout)
        except (Unreachable, NoSuchTable):  # The role's heartbeat explains both.
            return None
        if data is None:
            return None
        self._seen = (info.id, table.inserts)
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

    def _note_misfit(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._misfits += 1
        if self._misfits < _MOST_MISFITS:
            raise ValueError("its weights do not fit this policy")
        found = "; ".join(differences(self._shapes, shapes, "from the learner")[:3])
        raise ConfigError(f"The weights in {self.table} do not fit: {found}. Give every role the same network code.")
