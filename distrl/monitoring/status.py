"""A run's status: the server builds it from the roles' heartbeats and its tables, and everyone else reads it."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from distrl.core.algorithm import ReplaySpec
from distrl.monitoring.reporter import Activity, Status
from distrl.replay import messages, tables
from distrl.replay.messages import Heartbeat
from distrl.replay.tables import NoSuchTable, ServerInfo, Tables, Unreachable

FORMAT = 1
SILENT_SECONDS = 5.0  # After this long without a heartbeat, a role counts as silent.
_RATE_SECONDS = 10.0
_FORGET_SECONDS = 120.0
_REPLACED_SECONDS = 1.5  # A role is gone if one of the same name has been heard this much later.

# One role's record: the fields of its last `Heartbeat`, and those that `StatusTracker` adds, such as `state`.
RoleStatus = dict[str, Any]

log = logging.getLogger(__name__)


def read_status(connection: Tables) -> Status | None:
    """Returns the server's status, or None until it has published one. Raises `Unreachable` or `NoSuchTable`."""
    connection.info()  # Dials again if need be, and so finds a new server at once.
    return read_document(connection, tables.STATUS, _is_status)


def try_read_status(connection: Tables) -> Status | None:
    """Returns the server's status, or None if it has none or does not answer."""
    try:
        return read_status(connection)
    except (Unreachable, NoSuchTable):
        return None


def read_document(connection: Tables, table: str, is_valid: Callable[[Any], bool]) -> dict[str, Any] | None:
    """Returns the newest JSON object in a table, or None if there is none that `is_valid` accepts.

    The server rewrites its documents every few seconds, so a malformed one does not last.
    """
    if (data := connection.newest(table, is_expected=True)) is None:
        return None
    document = messages.decode_document(data)
    with contextlib.suppress(TypeError, KeyError, AttributeError):
        if is_valid(document):
            return document
    log.warning(f"skipped a malformed item in {table}.")
    return None


def _is_status(status: Any) -> bool:
    roles = all(role["state"] and role["heartbeat_age"] >= 0 for role in status["roles"])
    return roles and all(table["policy"] for table in status["tables"].values()) and status["format"] == FORMAT


@dataclasses.dataclass(frozen=True)
class HeartbeatRate:
    """Slows heartbeats and statuses down in a run of many roles, so that no server's load grows with their square."""

    roles: int = 0

    @property
    def home_period(self) -> float:
        """Seconds between a collector's heartbeats to its own shard, and between statuses. 0 is as often as usual."""
        return min(5.0, self.roles / 150) if self.roles > 75 else 0.0

    @property
    def away_period(self) -> float:
        """Seconds between a collector's heartbeats to the other shards. 0 is as often as usual."""
        return min(20.0, self.roles / 32) if self.roles > 32 else 0.0

    @property
    def patience(self) -> float:
        """How many times longer a collector waits before it reads the status again, to join or to explain a wait."""
        return max(1.0, self.roles / 32)


class _Rates:
    """Measures how fast counters have grown in the last seconds."""

    def __init__(self) -> None:
        self._history: collections.deque[tuple[float, Mapping[str, float]]] = collections.deque()

    def add(self, now: float, counters: Mapping[str, float]) -> None:
        self._history.append((now, counters))
        while len(self._history) > 2 and now - self._history[1][0] > _RATE_SECONDS:
            self._history.popleft()

    def of(self, name: str) -> float:
        """Returns a counter's growth for each second."""
        then, old = self._history[0]
        now, new = self._history[-1]
        return max(0.0, new.get(name, 0) - old.get(name, 0)) / (now - then) if now > then else 0.0


@dataclasses.dataclass
class _TrackedRole:
    """A role's last heartbeat, when it came, and how often a role of that name had started before."""

    heartbeat: Heartbeat
    heard: float
    starts: int
    rates: _Rates


class StatusTracker:
    """Joins the roles' heartbeats and the tables' counters into the run's status. The caller supplies the time."""

    def __init__(self, specs: Mapping[str, ReplaySpec], max_env_steps: int | None) -> None:
        self.latest: Status | None = None  # What `status` last returned, which other threads may read.
        self._specs = specs
        self._max_env_steps = max_env_steps
        self._roles: dict[str, _TrackedRole] = {}
        self._instances: dict[str, list[str]] = collections.defaultdict(list)  # By role name, in order of start.
        self._table_rates = {policy: _Rates() for policy in specs}
        self._outcomes: dict[str, str | None] = dict.fromkeys(specs)

    def hear(self, heartbeat: Heartbeat, now: float) -> bool:
        """Takes a heartbeat. Returns whether it is urgent: a role has come or gone, or training has ended."""
        instances = self._instances[heartbeat.name]
        if heartbeat.instance not in instances:
            instances.append(heartbeat.instance)
        role = self._roles.get(heartbeat.instance)
        news = role is None or heartbeat.left or heartbeat.outcome != role.heartbeat.outcome
        # The steps that a learner resumes from are not steps that it has just taken.
        rates = role.rates if role and role.heartbeat.activity != Activity.STARTING else _Rates()
        rates.add(now, {"env_steps": heartbeat.env_steps, "train_steps": heartbeat.train_steps, **heartbeat.seconds})
        self._roles[heartbeat.instance] = _TrackedRole(heartbeat, now, instances.index(heartbeat.instance), rates)
        if heartbeat.role == "train":
            self._outcomes |= dict.fromkeys(heartbeat.policies.keys() & self._outcomes.keys(), heartbeat.outcome)
        return news

    @property
    def outcome(self) -> str | None:
        """How training ended, once it has for every policy."""
        outcomes = set(self._outcomes.values())
        if "diverged" in outcomes:
            return "diverged"
        return None if None in outcomes else "finished"

    def status(self, info: ServerInfo, now: float, resources: Mapping[str, float] | None = None) -> Status:
        """Returns the status as of `now`. `resources` are those that the server itself uses."""
        self._forget_old_roles(now)
        roles = sorted((self._describe(role, now) for role in self._roles.values()), key=lambda role: role["name"])
        self.latest = {
            "format": FORMAT,
            "outcome": self.outcome,
            "max_env_steps": self._max_env_steps,
            "tables": {tables.episodes(policy): self._describe_table(policy, info, now) for policy in self._specs},
            "roles": roles,
            "resources": resources,
        }
        return self.latest

    def _forget_old_roles(self, now: float) -> None:
        """Drops the roles that have left, have long been silent, or have been started again."""
        by_time = sorted(self._roles.values(), key=lambda role: role.heard)
        newest = {role.heartbeat.name: role.heard for role in by_time}
        for role in by_time:
            is_replaced = role.heard < newest[role.heartbeat.name] - _REPLACED_SECONDS
            if is_replaced or now - role.heard > (_RATE_SECONDS if role.heartbeat.left else _FORGET_SECONDS):
                del self._roles[role.heartbeat.instance]

    def _describe(self, role: _TrackedRole, now: float) -> RoleStatus:
        heartbeat = role.heartbeat
        age = now - role.heard
        state = "silent" if age > SILENT_SECONDS + heartbeat.period else "alive"
        if heartbeat.left:
            state = "left"
        rates = role.rates.of if state == "alive" else lambda name: 0.0
        described = {key: value for key, value in vars(heartbeat).items() if key not in ("seconds", "left", "outcome")}
        return described | {
            "state": state,
            "starts": role.starts,
            "heartbeat_age": age,
            "env_steps_per_second": rates("env_steps"),
            "updates_per_second": rates("train_steps"),
            "time_shares": {activity: rates(activity) for activity in heartbeat.seconds},
        }

    def _describe_table(self, policy: str, info: ServerInfo, now: float) -> dict[str, Any]:
        spec = self._specs[policy]
        table = info.tables[tables.episodes(policy)]
        rates = self._table_rates[policy]
        rates.add(now, {"inserts": table.inserts, "samples": table.samples})
        after_warmup = table.inserts - (0 if spec.is_queue else table.min_size)
        counters = {name: value for name, value in vars(table).items() if name != "signature"}
        return counters | {
            "policy": policy,
            "outcome": self._outcomes[policy],
            "queue": spec.is_queue,
            "offline": spec.is_offline,
            "steps_per_item": spec.steps_per_item,
            "batch": spec.pools[0].batch,
            "inserts_per_second": rates.of("inserts"),
            "samples_per_second": rates.of("samples"),
            "actual_samples_per_insert": table.samples / after_warmup if after_warmup > 0 else None,
        }
