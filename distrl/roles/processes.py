"""Runs a collector, a learner or eval in a process of its own, with heartbeats to the run's servers."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from distrl.backends.workers import Peers, worker_name
from distrl.clients.port import Port
from distrl.config import limits
from distrl.config.build import RunSettings, run_spec_for, run_spec_without_env
from distrl.config.run_spec import RunSpec
from distrl.core.errors import ConfigError
from distrl.envs.batch import Envs
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.replay.tables import Tables
from distrl.roles import repeatable
from distrl.roles.collect import clients
from distrl.roles.envs import announce, open_collector_envs
from distrl.roles.repeatable import Orders, Participants
from distrl.roles.runner import Role, run_role
from distrl.system import files
from distrl.system.stop import Stop

# Each function imports its own role, so that a process loads no other.


@contextlib.contextmanager
def open_source(
    settings: RunSettings, task: int, port_number: int, root: Path, stop: Stop
) -> Iterator[tuple[RunSpec, list[Envs] | Port]]:
    """Yields a collector's run spec, and its envs or else the port at which clients bring theirs."""
    if settings.runtime.env_hosts:
        with clients.listening(settings, port_number, root, stop) as port:
            description = clients.await_description(port, settings.runtime.connect_timeout, stop)
            yield announce(run_spec_without_env(settings, description), []), port
        return
    with open_collector_envs(settings, task, stop) as batches:
        run_spec = run_spec_for(settings, batches[0])
        if run_spec.env.is_external:
            with clients.listening(settings, port_number, root, stop) as port:
                yield announce(run_spec, batches), port
        else:
            yield announce(run_spec, batches), batches


def collect(
    run_spec: RunSpec, source: Sequence[Envs] | Port, shards: Sequence[Tables], task: int, root: Path, stop: Stop
) -> None:
    """Runs a collector until `stop` has a reason.

    `source` has one batch of envs for each lineup, or is the port at which clients bring theirs.
    """
    from distrl.roles.collect.collector import Collector

    name = f"collect-{task}"
    heartbeat = HeartbeatSender(shards, "collect", name, run_spec, stop, home=task % len(shards))

    def make_role() -> Role:
        if isinstance(source, Port):
            envs = clients.batch_for(run_spec, source)
            collector = Collector(run_spec, [envs], shards, task, root, heartbeat, stop)
            clients.open_port(source, run_spec, envs, collector.groups[0].policies[0], heartbeat)
            return collector
        if not run_spec.runtime.repeatable:
            return Collector(run_spec, source, shards, task, root, heartbeat, stop)
        own = repeatable.own_tables(run_spec, root)
        collector = Collector(run_spec, source, [own], task, root, heartbeat, stop)
        return repeatable.OrderedRole(collector, own, Orders(shards[0], "collect", name), run_spec, heartbeat)

    run_role(make_role, heartbeat, stop)


def evaluate(run_spec: RunSpec, envs: dict[str, Envs], server: Tables, root: Path, stop: Stop) -> None:
    """Runs an evaluator until it has reported on the final weights, or `stop` has a reason."""
    from distrl.roles.evaluate.evaluator import Evaluator

    def make_role() -> Role:
        if not run_spec.runtime.repeatable:
            return Evaluator(run_spec, envs, server, root, heartbeat, stop)
        own = repeatable.own_tables(run_spec, root)
        evaluator = Evaluator(run_spec, envs, own, root, heartbeat, stop)
        return repeatable.OrderedRole(evaluator, own, Orders(server, "eval", "eval"), run_spec, heartbeat)

    with files.exclusive(root / "eval", "distrl-eval"):
        heartbeat = HeartbeatSender([server], "eval", "eval", run_spec, stop)
        run_role(make_role, heartbeat, stop)


def train(
    run_spec: RunSpec,
    shards: Sequence[Tables],
    root: Path,
    stop: Stop,
    policies: str | None,
    device: str,
    peers: Peers | None,
    participants: Participants,
) -> None:
    """Runs a learner, or one of its workers. `policies` is the value of `--policies`."""
    from distrl.roles.train import workers
    from distrl.roles.train.learner import Learner, served_policies
    from distrl.roles.train.run_folder import locking_policies

    name, trained = run_spec.share(policies)
    worker = peers.place.index if peers else 0
    served = [] if worker else served_policies(run_spec, trained)

    def make_role() -> Role:
        if run_spec.runtime.repeatable:
            if peers or len(trained) < len(run_spec.trained):
                raise ConfigError("With Runtime.repeatable, one process trains all. Remove --policies and --workers.")
            own = repeatable.own_tables(run_spec, root)
            learner = Learner(run_spec, trained, [own], root, heartbeat)
            return repeatable.OrderingLearner(learner, own, shards[0], run_spec, participants, heartbeat)
        if peers:
            workers.join(peers, run_spec, trained, heartbeat)
            if worker:
                return workers.Follower(peers, run_spec, trained, shards, heartbeat, stop)
        return Learner(run_spec, trained, shards, root, heartbeat, peers)

    with locking_policies(root, () if worker else trained):
        limits.check_learner(run_spec, trained)
        heartbeat = HeartbeatSender(shards, "train", worker_name(name, worker), run_spec, stop)
        heartbeat.device = device
        heartbeat.counters = lambda: {"policies": {policy: {} for policy in served}}  # Until the role has its own.
        run_role(make_role, heartbeat, stop)
