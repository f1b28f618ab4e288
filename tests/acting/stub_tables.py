"""Tables that keep what is written, for tests that step one role and play the learner's part themselves."""

import collections

from distrl.core.algorithm import Clock, acting_weights
from distrl.replay import messages, tables
from distrl.replay.messages import Publication
from distrl.replay.tables import ServerInfo, TableInfo, Tables, Writer
from tests.ports import registered


class StubTables(Tables):
    """Writers to the tables in `full` get no confirmation."""

    address, answers = "stub", True

    def __init__(self, run_spec):
        self.items = collections.defaultdict(list)
        self.full = set()
        self._specs = run_spec.policies
        signature = registered(run_spec).signature
        self._signatures = {tables.episodes(name): signature(name).encode() for name in run_spec.trained}

    def publish(self, policy="main", final=False, most_envs=0, **clock):
        """Gives collectors and eval a policy's blank weights."""
        weights = self._specs[policy].blank_weights
        publication = Publication(Clock(**clock), weights, final, most_envs=most_envs)
        self.items[tables.candidates(policy)].append(publication.encode())
        self.items[tables.variables(policy)].append(publication._replace(weights=acting_weights(weights)).encode())

    def reports(self, policy="main"):
        return [messages.decode(item) for item in self.items[tables.reports(policy)]]

    def episodes(self, policy="main"):
        return self._specs[policy].layout.unpack(self.items[tables.episodes(policy)])[0]

    def info(self, timeout=2.0):
        signatures = self._signatures
        counts = {name: len(self.items[name]) for name in {*self.items, *signatures}}
        infos = {name: TableInfo(n, 10**6, 1, 1.0, n, 0, signatures.get(name, b"")) for name, n in counts.items()}
        return ServerInfo(0, infos)

    def newest(self, table, timeout=2.0, is_expected=False):
        return self.items[table][-1]

    def writer(self, table, other_tables=()):
        return _StubWriter(self, table)


class _StubWriter(Writer):
    def __init__(self, server, table):
        self._server, self.table = server, table

    @property
    def pending(self):
        return int(self.table in self._server.full)

    def write(self, columns, priority=1.0):
        self._server.items[self.table] += [b"".join(x.tobytes() for x in item) for item in zip(*columns, strict=True)]

    def flush(self, timeout, leave=0):
        return self.pending <= leave
