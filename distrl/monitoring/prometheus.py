"""Serves what a role knows as Prometheus metrics. Nothing is computed between scrapes."""

import contextlib
import errno
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from distrl.core.errors import ConfigError, missing_module
from distrl.core.experiment import Runtime
from distrl.monitoring.sinks import Row, listening
from distrl.monitoring.status import Status
from distrl.replay.messages import Heartbeat

Sample = tuple[str, dict[str, str], float]  # A name from `_HELP`, labels and a value.

# Those that end in `_total` are counters, and the rest are gauges.
_HELP = {
    "env_steps_total": "Env steps that the role has taken, or for a learner trained on.",
    "updates_total": "Optimizer updates.",
    "activity_seconds_total": "Time spent on each activity.",
    "stalled_seconds": "Time since the role last made progress.",
    "policy_version": "The version of the weights that the role has.",
    "policy_lag_versions": "How far the acting weights are behind the learner's.",
    "policy_env_steps": "The env steps of the policy's latest row of metrics.",
    "env_steps_per_second": "The policy's recent rate of env steps.",
    "updates_per_second": "The policy's recent rate of updates.",
    "loss": "The latest mean of each loss.",
    "episode_return": "The latest mean return: the collectors' from a learner, and the greedy one from eval.",
    "episode_length_steps": "The latest mean length of an episode.",
    "cpu_cores": "Cores kept busy by the role and its workers.",
    "memory_bytes": "Memory held by the role and its workers.",
    "gpu_busy_ratio": "The share of time that the learner's GPUs were busy.",
    "gpu_memory_bytes": "Memory in use on the learner's GPUs.",
    "table_items": "Items in the table.",
    "table_capacity_items": "Items that the table can hold.",
    "table_fill_ratio": "How full the table is.",
    "table_inserts_total": "Items written to the table.",
    "table_samples_total": "Items read from the table.",
    "table_inserts_per_second": "The recent rate of writes.",
    "table_samples_per_second": "The recent rate of reads.",
    "roles": "Roles that the server knows, by kind and state.",
    "roles_env_steps_per_second": "The recent rate of env steps, summed over the roles of one kind.",
}
_FROM_ROWS = {
    "env_steps": "policy_env_steps",
    "speed/env_steps_per_second": "env_steps_per_second",
    "speed/updates_per_second": "updates_per_second",
    "return_mean": "episode_return",
    "collect/return_mean": "episode_return",
    "length_mean": "episode_length_steps",
    "collect/length_mean": "episode_length_steps",
}
_FROM_POLICIES = {"version": "policy_version", "lag": "policy_lag_versions"}
_FROM_USAGE = {
    "cpu_cores": ("cpu_cores", 1),
    "memory_mib": ("memory_bytes", 2**20),
    "gpu_busy_share": ("gpu_busy_ratio", 1),
    "gpu_memory_mib": ("gpu_memory_bytes", 2**20),
}

log = logging.getLogger(__name__)


def client() -> Any:
    """Imports and returns `prometheus_client`, or raises an error that names the extra."""
    try:
        import prometheus_client.core
    except ImportError as error:
        error.name = "prometheus_client"
        raise missing_module("Runtime.prometheus_port", error) from None
    return prometheus_client


@contextlib.contextmanager
def serving(runtime: Runtime, role: str, name: str, samples: Callable[[], Iterable[Sample]]) -> Iterator[int | None]:
    """Serves `samples()`, and the latest of the role's rows. Yields the port, or None if this is off."""
    if runtime.prometheus_port is None:
        yield None
        return
    exporter = _Exporter({"role": role, "name": name}, samples)
    registry = client().CollectorRegistry()
    registry.register(exporter)
    host = "127.0.0.1" if runtime.prometheus_listen == "loopback" else "0.0.0.0"
    server = _listen(host, runtime.prometheus_port, registry)
    log.info(f"serving Prometheus metrics at http://{host}:{server.server_port}/metrics")
    try:
        with listening(exporter.take_row):
            yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


def _listen(host: str, first: int, registry: Any) -> Any:
    """Starts the HTTP server on the first free port from `first` on."""
    for port in range(first, 65536):
        try:
            return client().start_http_server(port, host, registry)[0]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(
                    f"Cannot serve metrics on port {port}: {error.strerror}. Choose another Runtime.prometheus_port."
                ) from None
    raise ConfigError(f"Every port from {first} on is in use. Lower Runtime.prometheus_port.")


def of_role(heartbeat: Heartbeat) -> Iterator[Sample]:
    """Yields the samples of a collector, a learner or eval."""
    yield "env_steps_total", {}, heartbeat.env_steps
    if heartbeat.role == "train":
        yield "updates_total", {}, heartbeat.train_steps
    yield "stalled_seconds", {}, heartbeat.stalled
    for activity, seconds in heartbeat.seconds.items():
        yield "activity_seconds_total", {"activity": activity}, seconds
    for policy, known in heartbeat.policies.items():
        yield from ((name, {"policy": policy}, known[key]) for key, name in _FROM_POLICIES.items() if key in known)
    yield from _of_usage(heartbeat.resources)


def of_server(status: Status | None) -> Iterator[Sample]:
    """Yields the server's samples: its tables, its roles and its own resources."""
    if not status:
        return
    for name, table in status["tables"].items():
        labels = {"table": name, "policy": table["policy"]}
        yield "table_items", labels, table["size"]
        yield "table_capacity_items", labels, table["max_size"]
        yield "table_fill_ratio", labels, table["size"] / table["max_size"]
        for flow in ("inserts", "samples"):
            yield f"table_{flow}_total", labels, table[flow]
            yield f"table_{flow}_per_second", labels, table[f"{flow}_per_second"]
    for kind in ("collect", "train", "eval"):
        roles = [role for role in status["roles"] if role["role"] == kind]
        for state in ("alive", "silent"):
            yield "roles", {"kind": kind, "state": state}, sum(role["state"] == state for role in roles)
        yield "roles_env_steps_per_second", {"kind": kind}, sum(role["env_steps_per_second"] for role in roles)
    yield from _of_usage(status["resources"])


def _of_usage(usage: Mapping[str, float] | None) -> Iterator[Sample]:
    for key, value in (usage or {}).items():
        name, unit = _FROM_USAGE[key]
        yield name, {}, value * unit


class _Exporter:
    """Answers a scrape with a role's samples, and the latest values from its rows."""

    def __init__(self, labels: dict[str, str], samples: Callable[[], Iterable[Sample]]) -> None:
        self._labels = labels
        self._samples = samples
        self._latest: dict[tuple[str, str], Sample] = {}

    def take_row(self, _role: str, row: Row) -> None:
        """Keeps those values of a row that are served."""
        policy = row["policy"]
        for key, value in row.items():
            if key in _FROM_ROWS:
                self._latest[policy, key] = (_FROM_ROWS[key], {"policy": policy}, value)
            elif key.startswith("loss/"):
                self._latest[policy, key] = ("loss", {"policy": policy, "loss": key.removeprefix("loss/")}, value)

    def collect(self) -> Iterable[Any]:
        """Returns the metric families. `prometheus_client` calls it for each scrape."""
        core = client().core
        families = {}
        for name, labels, value in (*self._samples(), *self._latest.copy().values()):
            labels = self._labels | labels
            if name not in families:
                kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
                families[name] = kind(f"distrl_{name}", _HELP[name], labels=list(labels))
            families[name].add_metric(list(labels.values()), value)
        return families.values()
