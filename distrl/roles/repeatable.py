"""Makes a run of several processes repeat bit for bit, for `Runtime.repeatable`.

Each role works on tables in its own memory, as in a run of one process. What it writes there reaches the others only
at fixed points: the learner sends numbered orders through the server, and takes each answer in the order of names.

- A collector's order has the new weights, and its answer a share of a batch. The learner sends order N + 2 when it has
  trained on all answers to N, so collecting and training overlap. An answer has at least one round.
- Eval's order has new candidates. The learner takes the answer just before it sends the next, so none is skipped.
- The callbacks' order has the new rows of metrics, and the learner waits for the answer at once.
"""

import abc
import json
import secrets
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf.message import DecodeError

from distrl.config.run_spec import RunSpec
from distrl.core.errors import ConfigError, RunError
from distrl.core.protos import build_messages
from distrl.monitoring import explain
from distrl.monitoring.link import registration_of
from distrl.monitoring.reporter import Activity, Reporter
from distrl.monitoring.sinks import Row, listening
from distrl.replay import messages, tables
from distrl.replay.memory import MemoryTables
from distrl.replay.messages import Request
from distrl.replay.readers import Mailbox
from distrl.replay.registration import RateLimits
from distrl.replay.tables import Tables
from distrl.replay.variables import Subscriber
from distrl.roles.runner import Role
from distrl.system.waits import WaitTimer

if TYPE_CHECKING:
    from distrl.roles.train.learner import Learner

NOT_REPEATED = (
    "With Runtime.repeatable no role restarts alone, since the rest would depend on the moment. Start the run again to "
    "resume it, or in a new folder for the bits of an unbroken run."
)
_SHORTEST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.1
_POLL_SHARE = 0.15  # Of the time since a role's last order came. Looking each millisecond took a quarter of the speed.
_RESTART_CHECK_SECONDS = 1.0
_DOWNLOAD_SECONDS = 60.0

_Message = build_messages(
    {
        "Part": ["string table 1", "bytes[] items 2"],
        "Message": ["string learner 1", "int64 number 2", "string sender 3", "Part[] parts 4", "string details 5"],
    }
)["Message"]


class Participants(NamedTuple):
    """Whom a learner has to wait for, beyond what the config says."""

    collectors: int = 1
    has_callbacks: bool = False


def own_tables(run_spec: RunSpec, root: Path) -> MemoryTables:
    """Returns a role's own tables. Its queues neither block nor drop, since the orders set the pace."""
    specs = registration_of(run_spec, root, {}).table_specs()
    queues = {tables.episodes(name) for name in run_spec.trained}
    specs = [one._replace(capacity=sys.maxsize, limits=RateLimits()) if one.name in queues else one for one in specs]
    return MemoryTables(specs, root, seed=run_spec.experiment.seed)


def _parse(data: Any) -> Any:
    try:
        return _Message.FromString(bytes(data))
    except DecodeError:
        raise ValueError("it is not a message from a distrl role") from None


def _deliver(message: Any, own: MemoryTables) -> None:
    for part in message.parts:
        own.writer(part.table).write_encoded(part.items)


class _Changes:
    """Finds the items that have been written to some tables since the last look."""

    def __init__(self, own: MemoryTables, names: Iterable[str]) -> None:
        self._own = own
        self._inserts = dict.fromkeys(names, 0)

    def count(self, table: str) -> int:
        return self._own.table(table).inserts - self._inserts[table]

    def take(self) -> list[dict[str, Any]]:
        """Returns the new items, as the parts of a message."""
        counts = {table: count for table in self._inserts if (count := self.count(table))}
        self._inserts = {table: inserts + counts.get(table, 0) for table, inserts in self._inserts.items()}
        return [{"table": table, "items": self._own.export(table, count)} for table, count in counts.items()]


class Orders:
    """Receives the learner's orders for the roles of a `kind`, one after another, and sends one role's answers."""

    def __init__(self, server: Tables, kind: str, name: str) -> None:
        self.kind = kind
        self.name = name
        self.answers = server.writer(tables.ANSWERS)
        self._sources = [Subscriber(server, tables.orders(kind, number), {}) for number in range(2)]
        self._orders: list[Any] = [None, None]  # What each source held at the last look.
        self._number = 0  # Of the order that it waits for, or works on.
        self._learner = ""
        self._ordered_at = time.monotonic()
        self._restart_check = WaitTimer(_RESTART_CHECK_SECONDS, _RESTART_CHECK_SECONDS)

    def poll(self) -> Any | None:
        """Returns the next order if it has come."""
        order = self._newest(self._number % 2)
        if order and order.number == self._number and self._learner in ("", order.learner):
            self._learner = order.learner
            self._ordered_at = time.monotonic()
            return order
        # The other table may still hold an earlier learner's order, but a new learner writes to this one first.
        first = self._newest(0) if self._learner and self._restart_check.is_due() else None
        if first and first.learner != self._learner:
            raise RunError(f"The learner has restarted. {NOT_REPEATED}")
        return None

    def wait(self) -> None:
        """Sleeps until it is time for another `poll`."""
        pause = _POLL_SHARE * (time.monotonic() - self._ordered_at)
        time.sleep(min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))

    def answer(self, parts: Sequence[dict[str, Any]], **details: Any) -> None:
        fields = {"learner": self._learner, "number": self._number, "sender": self.name, "details": json.dumps(details)}
        self.answers.write_bytes(_Message(parts=parts, **fields).SerializeToString())
        self._number += 1

    def _newest(self, index: int) -> Any | None:
        if (data := self._sources[index].download(_DOWNLOAD_SECONDS)) is not None:
            self._orders[index] = _parse(data)
        return self._orders[index]


class _InOrder(abc.ABC):
    """A `Role` that steps another when it is that one's turn."""

    def __init__(self, role: Role, own: MemoryTables, reporter: Reporter) -> None:
        self.done = False
        self.counters = role.counters
        self._role = role
        self._own = own
        self._reporter = reporter
        self._rows: list[tuple[str, Row]] = []  # Of metrics, which have not been passed on yet.
        self._steps = self._listening_steps()

    def step(self) -> bool:
        return next(self._steps, False)

    def close(self, error: BaseException | None) -> None:
        self._steps.close()
        self._role.close(error)

    @abc.abstractmethod
    def _work(self) -> Iterator[bool]:
        """Does all of the role's work. After each step, it yields whether that did any."""

    def _listening_steps(self) -> Generator[bool, None, None]:
        with listening(lambda role, row: self._rows.append((role, row))):
            yield from self._work()
        self.done = True

    def _take_rows(self) -> list[tuple[str, Row]]:
        rows, self._rows = self._rows, []
        return rows


class OrderedRole(_InOrder):
    """Has a collector or eval carry out the learner's orders."""

    def __init__(self, role: Role, own: MemoryTables, orders: Orders, run_spec: RunSpec, reporter: Reporter) -> None:
        super().__init__(role, own, reporter)
        self._orders = orders
        written = {of(name) for name in run_spec.policies for of in (tables.episodes, tables.reports, tables.held_out)}
        self._changes = _Changes(own, sorted(written & own.info().tables.keys()))

    def wait(self) -> None:
        self._orders.wait()

    def _work(self) -> Iterator[bool]:
        orders = self._orders
        while not self._role.done:
            while not (order := orders.poll()):
                if orders.kind == "collect":
                    self._reporter.doing(Activity.FOR_TURN, "the learner")
                yield False
            details = json.loads(order.details)
            if orders.name not in details["names"]:
                raise ConfigError(
                    f"Runtime.repeatable is set, and the learner does not expect {orders.name}. Number the collectors "
                    "from 0 with --task, and give distrl-train their count as --num_collectors."
                )
            _deliver(order, self._own)
            yield from self._carry_out(details["quotas"])
            orders.answer(self._changes.take(), rows=self._take_rows(), starts=self._reporter.starts)
        while not orders.answers.flush(0):
            yield False

    def _carry_out(self, quotas: dict[str, int]) -> Iterator[bool]:
        """Steps the role until it has no work, or until a further round would not fit in a table's quota of items."""
        counts = dict.fromkeys(quotas, 0)
        while self._role.step():
            before, counts = counts, {table: self._changes.count(table) for table in quotas}
            after_next_round = {table: 2 * counts[table] - before[table] for table in quotas}
            if quotas and (counts == before or any(after_next_round[table] > quotas[table] for table in quotas)):
                return
            yield True


class OrderingLearner(_InOrder):
    """Steps a learner, sends the orders, and puts the answers into the learner's tables."""

    def __init__(
        self,
        learner: "Learner",
        own: MemoryTables,
        server: Tables,
        run_spec: RunSpec,
        participants: Participants,
        reporter: Reporter,
    ) -> None:
        super().__init__(learner, own, reporter)
        experiment = run_spec.experiment
        self._learner = learner
        self._names = {
            "collect": [f"collect-{task}" for task in range(0 if experiment.is_offline else participants.collectors)],
            "eval": ["eval"] * experiment.has_eval,
            "callbacks": ["callbacks"] * participants.has_callbacks,
        }
        self._sent = dict.fromkeys(self._names, 0)  # Counts of orders, by kind.
        self._taken = dict.fromkeys(self._names, 0)
        self._writers = {
            table: server.writer(table) for kind in self._names for table in (tables.orders(kind, n) for n in range(2))
        }
        frozen = [*map(tables.frozen_weights, run_spec.policies)]
        self._weights = _Changes(own, [*frozen, *map(tables.variables, run_spec.policies)])
        self._candidates = _Changes(own, [*frozen, *map(tables.candidates, run_spec.policies)])
        self._mailbox = Mailbox(server, tables.ANSWERS, _parse)
        self._answers: dict[tuple[str, int], Any] = {}  # By sender and number.
        self._starts: dict[str, int] = {}  # Of each role that has answered.
        self._token = secrets.token_hex(8)
        self._server_id: int | None = None

    def wait(self) -> None:
        self._receive(_LONGEST_POLL_SECONDS)

    def close(self, error: BaseException | None) -> None:
        self._mailbox.close()
        super().close(error)

    def _work(self) -> Iterator[bool]:
        yield from self._await_collectors()
        self._server_id = self._reporter.server_id
        while not self._learner.done:
            has_worked = self._learner.step()
            waits_for = None if has_worked else self._reporter.activity
            if self._names["eval"]:
                yield from self._exchange_with_eval(is_awaited=waits_for == Activity.FOR_EVAL)
            if (rows := self._take_rows()) and self._names["callbacks"]:
                self._send("callbacks", [], rows=rows)
                yield from self._take_answers("callbacks")
            if waits_for == Activity.FOR_DATA and self._names["collect"]:
                while self._sent["collect"] < self._taken["collect"] + 2:
                    self._send("collect", self._weights.take(), quotas=self._quotas())
                yield from self._take_answers("collect")
            yield True

    def _await_collectors(self) -> Iterator[bool]:
        """Waits until the status has every collector's sizes, which decide those of rounds and batches."""
        while True:
            status = self._reporter.status() or {"roles": []}
            known = {role["name"]: role for role in explain.alive(status, "collect") if role["policies"]}
            if not (missing := [name for name in self._names["collect"] if name not in known]):
                self._learner.fit_to(status | {"roles": [known[name] for name in self._names["collect"]]})
                return
            self._reporter.doing(Activity.FOR_TURN, ", ".join(missing[:3]))
            yield False

    def _quotas(self) -> dict[str, int]:
        """Returns how many items each collector should make for one order, by table."""
        share = len(self._names["collect"])
        trainers = self._learner.trainers.items()
        return {tables.episodes(name): trainer.batches.fit.batch // share for name, trainer in trainers}

    def _exchange_with_eval(self, is_awaited: bool) -> Iterator[bool]:
        parts = self._candidates.take()
        if (parts or is_awaited) and self._taken["eval"] < self._sent["eval"]:
            yield from self._take_answers("eval")
        if parts:
            self._send("eval", parts, quotas={})

    def _send(self, kind: str, parts: Sequence[dict[str, Any]], **details: Any) -> None:
        number = self._sent[kind]
        self._sent[kind] += 1
        text = json.dumps(details | {"names": self._names[kind]})
        order = _Message(learner=self._token, number=number, parts=parts, details=text)
        self._writers[tables.orders(kind, number)].write_bytes(order.SerializeToString())

    def _take_answers(self, kind: str) -> Iterator[bool]:
        """Waits for every answer to the oldest open order of a kind, and writes their items to the learner's tables."""
        keys = [(name, self._taken[kind]) for name in self._names[kind]]
        self._receive()
        while missing := [name for name, number in keys if (name, number) not in self._answers]:
            self._reporter.doing(Activity.FOR_TURN, ", ".join(missing[:3]))
            self._check_no_restart()
            yield False
        self._taken[kind] += 1
        for answer in map(self._answers.pop, keys):
            _deliver(answer, self._own)
            details = json.loads(answer.details)
            self._rows += details.get("rows", [])
            for name in self._learner.trainers if "request" in details else ():
                self._own.writer(tables.reports(name)).write_bytes(messages.encode(Request(**details["request"])))

    def _receive(self, timeout: float = 0.0) -> None:
        for answer in self._mailbox.take(timeout):
            if answer.learner == self._token:
                self._note_starts(answer.sender, json.loads(answer.details).get("starts", 0))
                self._answers[answer.sender, answer.number] = answer

    def _note_starts(self, name: str, starts: int) -> None:
        if starts > self._starts.setdefault(name, starts):
            raise RunError(f"{name} has restarted. {NOT_REPEATED}")

    def _check_no_restart(self) -> None:
        if self._reporter.server_id != self._server_id:
            raise RunError(f"The replay server has restarted. {NOT_REPEATED}")
        for role in (self._reporter.take_status() or {"roles": []})["roles"]:
            if role["name"] in self._starts:
                self._note_starts(role["name"], role["starts"])
