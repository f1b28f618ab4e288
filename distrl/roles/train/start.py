"""What a learner's process does before its loop, alone or as one of several workers."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from distrl.config import limits
from distrl.config.run_spec import RunSpec
from distrl.core.errors import ConfigError, Diverged
from distrl.core.settings import name_of
from distrl.learning import Neural
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.replay.tables import Tables
from distrl.roles.train import folder
from distrl.roles.train.loop import LearnerLoop
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.workers import leader, orders
from distrl.roles.train.workers.follower import follow
from distrl.roles.train.workers.peers import Peers
from distrl.roles.train.workers.place import worker_name
from distrl.system import files
from distrl.system.stop import Ended, Stop


def train(
    run_spec: RunSpec,
    shards: Sequence[Tables],
    root: Path,
    stop: Stop,
    policies: str | None,
    device: str,
    peers: Peers | None,
) -> None:
    name, trained = run_spec.share(policies)
    follows = peers.place.index if peers else 0
    name = worker_name(name, follows)
    served = [] if follows else trained + [other for other in run_spec.frozen if run_spec.host_of(other) in trained]
    with contextlib.ExitStack() as stack:
        if not follows:
            for policy in trained:
                stack.enter_context(files.exclusive(root / "train", "learner", f".lock-{policy}"))
            folder.refuse_strangers(run_spec, root)
        limits.check_learner(run_spec, trained)
        heartbeat = HeartbeatSender(shards, "train", name, run_spec, stop)
        heartbeat.device, heartbeat.counters = device, lambda: {"policies": {policy: {} for policy in served}}
        stack.enter_context(heartbeat.beating())
        if peers:
            _refuse_unshareable(run_spec, trained)
            peers.join(heartbeat)
            orders.check_alike(peers, run_spec, trained)
            if follows:
                follow(peers, run_spec, trained, shards, heartbeat, stop)
        states = [PolicyState(run_spec, run_spec.policies[policy], root) for policy in served]
        if peers:
            _lead(peers, states[: len(trained)], stack)
        LearnerLoop(run_spec, states, root, shards, heartbeat, stop).run()


def _refuse_unshareable(run_spec: RunSpec, trained: list[str]) -> None:
    if run_spec.experiment.dataset:
        raise ConfigError("Workers cannot share Experiment.dataset. Use one worker.")
    for algorithm in (run_spec.policies[name].algorithm for name in trained):
        if not isinstance(algorithm, Neural):
            raise ConfigError(
                f"{name_of(algorithm)} computes its own gradients, so workers cannot share them. Use one worker."
            )


def _lead(peers: Peers, states: list[PolicyState], stack: contextlib.ExitStack) -> None:
    def dismiss(kind: type | None, *_: object) -> None:
        if kind in (None, Diverged, Ended):  # Otherwise the others wait for this one to come back.
            leader.dismiss(peers, "diverged" if kind else "finished")

    stack.push(dismiss)
    for state in states:
        state.learner = leader.SharedLearner(peers, state.spec, state.learner)
