"""The plan of a run: which roles it has, and the flags that connect them.

Every launcher renders it. To add one, give `plan` the counts and a way to name addresses, and start
`distrl-<kind>` with the run's gin flags and `arguments()` for each role.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from distrl.backends.workers import worker_name
from distrl.core.errors import ConfigError

LOOPBACK = "127.0.0.1"
REPLAY_PORT = 8008
WORKER_PORT = 8200

NumCollectors = int | Literal["auto"]  # With the latter, a local run begins with one, and adds more.


class Counts(NamedTuple):
    """How many of each role a run has."""

    collectors: int = 1
    learners: int = 1
    shards: int = 1  # Replay servers.
    workers: int = 1  # For each learner.
    env_hosts: int = 0  # For each collector.
    has_eval: bool = True
    takes_clients: bool = False  # Whether collectors need an address even without env hosts.
    repeatable: bool = False  # Then the learner must know whom to wait for.
    has_callbacks: bool = False


class Address(NamedTuple):
    """Where the other roles reach a role that listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclasses.dataclass(frozen=True)
class PlannedRole:
    """One process of a run."""

    kind: str  # Its command is `distrl-<kind>`: replay, train, collect, env or eval.
    name: str  # As in its heartbeats and its log's name.
    index: int = 0  # Among the roles of its kind.
    address: Address | None = None
    server_flags: tuple[str, ...] = ()  # The server that it is, or that it calls.
    own_flags: tuple[str, ...] = ()
    task: int | None = None  # A launcher whose processes find their own numbers replaces it.
    saves: bool = True  # False for a learner's workers after the first.

    @property
    def has_env(self) -> bool:
        """Whether it may make envs, and so always runs in the user's own Python or image."""
        return self.kind not in ("replay", "train")

    def needs_engine(self, backend: str) -> bool:
        """Returns whether it needs Reverb or TensorFlow. Any other role runs in the user's own Python or image."""
        return self.kind == "replay" or (self.kind == "train" and backend == "tensorflow")

    def arguments(self, root_dir: Path | str | None) -> list[str]:
        """Returns all of its flags but the gin flags, which are the same for every role."""
        root_flags = [] if root_dir is None else [f"--root_dir={root_dir}"]
        task_flags = [] if self.task is None else [f"--task={self.task}"]
        return [*self.server_flags, *root_flags, *self.own_flags, *task_flags]


AddressOf = Callable[[PlannedRole], Address]


def plan(counts: Counts, address_of: AddressOf) -> list[PlannedRole]:
    """Returns a run's roles: servers, learners, env hosts, collectors and eval, in that order.

    `address_of` is called once for each role that listens, and may use its kind, name and index.
    """
    if counts.repeatable and counts.learners > 1:
        raise ConfigError("Runtime.repeatable is set, but several learners each go at their own pace. Use one.")
    shards = [_shard(index, counts.shards, address_of) for index in range(counts.shards)]
    server_flags = (f"--server={_addresses(shards)}",)
    roles = list(shards)
    for index in range(counts.learners):
        roles += _learner(index, counts, server_flags, address_of)
    collectors = [_collector(task, counts, server_flags, address_of) for task in range(counts.collectors)]
    collector_flags = (f"--collector={_addresses(collectors)}",)
    for task in range(counts.env_hosts * counts.collectors):
        roles.append(PlannedRole("env", f"env-{task}", task, server_flags=collector_flags, task=task))
    roles += collectors
    if counts.has_eval:
        roles.append(PlannedRole("eval", "eval", server_flags=server_flags))
    return roles


def another_collector(collector: PlannedRole, task: int) -> PlannedRole:
    """Returns a copy of `collector` with another number. That one must have no port for clients."""
    return dataclasses.replace(collector, name=f"collect-{task}", index=task, task=task)


def check_num_learners(count: int, trained: Collection[str]) -> None:
    """Refuses more learners than there are trained policies."""
    if count > len(trained):
        policies = "1 policy" if len(trained) == 1 else f"{len(trained)} policies"
        raise ConfigError(
            f"num_learners is {count}, but this config trains {policies}, and learners cannot share one. "
            f"Lower it to {len(trained)}, or train more policies. Runtime.learner_workers shares out one's updates."
        )


def _shard(index: int, count: int, address_of: AddressOf) -> PlannedRole:
    shard = PlannedRole("replay", "replay" if count == 1 else f"replay-{index}", index)
    address = address_of(shard)
    return dataclasses.replace(shard, address=address, server_flags=(f"--port={address.port}", *_listen_flags(address)))


def _learner(index: int, counts: Counts, server_flags: tuple[str, ...], address_of: AddressOf) -> list[PlannedRole]:
    """Returns the processes of one learner: itself, or its workers."""
    name = "train" if counts.learners == 1 else f"train-{index + 1}"
    policy_flags: tuple[str, ...] = () if counts.learners == 1 else (f"--policies={index + 1}/{counts.learners}",)
    if counts.repeatable and counts.collectors:
        policy_flags += (f"--num_collectors={counts.collectors}",)
    if counts.repeatable and counts.has_callbacks:
        policy_flags += ("--callbacks",)
    if counts.workers == 1:
        return [PlannedRole("train", name, index, server_flags=server_flags, own_flags=policy_flags)]
    workers = [
        PlannedRole("train", worker_name(name, rank), index * counts.workers + rank, None, server_flags, saves=not rank)
        for rank in range(counts.workers)
    ]
    addresses = [address_of(worker) for worker in workers]
    workers_flag = f"--workers={','.join(map(str, addresses))}"
    for rank, address in enumerate(addresses):
        own_flags = (*policy_flags, f"--worker={rank}", workers_flag, *_listen_flags(address))
        workers[rank] = dataclasses.replace(workers[rank], address=address, own_flags=own_flags)
    return workers


def _collector(task: int, counts: Counts, server_flags: tuple[str, ...], address_of: AddressOf) -> PlannedRole:
    collector = PlannedRole("collect", f"collect-{task}", task, server_flags=server_flags, task=task)
    if not (counts.env_hosts or counts.takes_clients):
        return collector
    address = address_of(collector)
    return dataclasses.replace(collector, address=address, own_flags=(f"--client_port={address.port}",))


def _listen_flags(address: Address) -> tuple[str, ...]:
    return () if address.host == LOOPBACK else ("--listen=all",)


def _addresses(roles: Iterable[PlannedRole]) -> str:
    return ",".join(str(role.address) for role in roles)
