"""Keeps replay short of the memory's limit. How well items compress shows only as the table fills."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from distrl.config.limits import most_items
from distrl.config.run_spec import ITEM_OVERHEAD, PolicySpec, RunSpec
from distrl.core.errors import ConfigError
from distrl.core.machine import in_units, memory
from distrl.core.settings import name_of
from distrl.core.threads import start_thread
from distrl.replay import tables
from distrl.replay.client.connection import Connection, Unreachable
from distrl.replay.client.protocol import key_in_table
from distrl.replay.signatures import RunSignature

_POLL_SECONDS, _CALL_SECONDS = 0.05, 20.0
_SHRINK = 0.9

log = logging.getLogger(__name__)


class MemoryGuard:
    """Reverb cannot change a table's capacity, so this deletes the oldest items. Make it before the tables fill."""

    def __init__(self, run_spec: RunSpec) -> None:
        lasting = {name: spec for name, spec in run_spec.trained.items() if not spec.replay.is_queue}
        needed = sum(most_items(run_spec, spec) * (spec.layout.item_bytes + ITEM_OVERHEAD) for spec in lasting.values())
        at_hand = memory()
        # What is left for the other roles, and for requests in progress.
        self._reserve = self._mark = min(0.2 * at_hand.total, 0.4 * at_hand.free)
        # Roles on the same machine have yet to take their part.
        self.policies = lasting if needed > at_hand.free / 3 else {}
        self._held: dict[str, int] = {}
        if needed > at_hand.free - self._reserve:
            log.warning(
                f"replay needs {in_units(needed)} for its {_setting(next(iter(lasting.values())), 'capacity')} unless "
                f"the items compress, and {at_hand}. It will stop growing short of that limit."
            )

    @contextlib.contextmanager
    def running(self, connection: Connection, signatures: dict[str, RunSignature]) -> Iterator[None]:
        closed = threading.Event()
        if self.policies:
            start_thread("memory guard", self._run, connection, signatures, closed)
        try:
            yield
        finally:
            closed.set()

    def _run(self, connection: Connection, signatures: dict[str, RunSignature], closed: threading.Event) -> None:
        while not closed.wait(_POLL_SECONDS):
            with contextlib.suppress(Unreachable):
                if memory().free < self._mark:
                    self._hold(connection)
                for name in self._held:
                    self._trim(connection, name, signatures[name])

    def _hold(self, connection: Connection) -> None:
        """Memory that deleted items free is used again, not given back. So only a further fall is news."""
        info, at_hand, is_first = connection.info(_CALL_SECONDS).tables, memory(), not self._held
        self._mark = at_hand.free - self._reserve / 5
        for name, spec in self.policies.items():
            table, length = info[tables.episodes(name)], spec.replay.stride or spec.replay.length
            if table.size < table.min_size:
                raise ConfigError(
                    f"Memory is short with {table.size * length:,} steps in replay, and {at_hand}. Training cannot "
                    f"start before {_setting(spec, 'warmup_steps')}. Lower that, or give the server more memory."
                )
            self._held[name] = max(table.min_size + 1, table.size if is_first else int(_SHRINK * self._held[name]))
            log.warning(
                f"memory is short: {at_hand}. Replay of {name} is held at {self._held[name] * length:,} steps, in "
                f"place of its {_setting(spec, 'capacity')}."
            )

    def _trim(self, connection: Connection, policy: str, signature: RunSignature) -> None:
        info = connection.info(_CALL_SECONDS).tables
        count = min(info[tables.episodes(policy)].size - self._held[policy], info[tables.oldest(policy)].size)
        if count > 0:
            keys = [entry.info.item.key for entry in connection.entries(tables.oldest(policy), count, _CALL_SECONDS)]
            for index, table in enumerate((tables.episodes(policy), *signature.other_tables)):
                connection.delete(table, [key_in_table(key, index) for key in keys])


def _setting(spec: PolicySpec, field: str) -> str:
    value = getattr(spec.algorithm, field, None)
    return f"{name_of(spec.algorithm)}.{field} of {value:,}" if isinstance(value, int) else field
