"""The collect role: pull weights, step the envs, write items."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distrl.config.run_spec import RunSpec
from distrl.core.stop import Ended, Stop
from distrl.envs.paced import AnyEnvs
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.outside.port import Port
from distrl.replay.messages import Activity
from distrl.replay.reverb.client import connect_role
from distrl.roles.collect.clients import batch_for, serve_greedily
from distrl.roles.collect.env_group import EnvGroup

_SEED_BRANCH = 1
_PARTING_SECONDS = 1.0
_WEIGHTS_SECONDS = 1.0

log = logging.getLogger(__name__)


def collect(
    run_spec: RunSpec, source: Sequence[AnyEnvs] | Port, addresses: Sequence[str], task: int, root: Path, stop: Stop
) -> None:
    """`source` has one batch of envs for each lineup, or is where clients bring theirs."""
    experiment = run_spec.experiment
    with contextlib.ExitStack() as stack:
        if isinstance(source, Port):
            training, greedy = (stack.enter_context(contextlib.closing(batch_for(run_spec, source))) for _ in range(2))
        batches = [training] if isinstance(source, Port) else source
        shards = connect_role(addresses, root)
        groups = [
            EnvGroup(run_spec, lineup, envs, shards, task, root)
            for lineup, envs in zip(run_spec.lineups, batches, strict=True)
        ]
        for group in groups:
            stack.callback(group.close)
        heartbeat = HeartbeatSender(shards, "collect", f"collect-{task}", run_spec, stop, home=task % len(shards))
        stack.enter_context(heartbeat.beating())
        heartbeat.counters = lambda: _counters(groups)
        heartbeat.stops_on = {"finished", "diverged"}
        if isinstance(source, Port):
            source.explain = lambda: heartbeat.activity.value
            source.open(training, greedy)
            serve_greedily(run_spec, greedy, groups[0].clients[0])

        def work() -> tuple[Activity, str]:
            if isinstance(source, Port) and not training.taken:
                return Activity.FOR_CLIENTS, source.address
            return Activity.COLLECTING, ""

        starts = heartbeat.join()
        log.info(
            f"collecting from {'clients' if isinstance(source, Port) else f'{sum(x.size for x in batches)} envs'}."
        )
        _collect_until_stopped(groups, (experiment.seed, _SEED_BRANCH, task, starts), work, heartbeat, stop)
        for group in groups:
            group.end_episodes()
        if not isinstance(stop.reason, Ended):
            heartbeat.doing(Activity.LEAVING)
            for group in groups:
                group.flush()
            deadline = time.monotonic() + _PARTING_SECONDS
            for client in (client for group in groups for client in group.clients if client.is_wanted):
                client.has_room(max(0.0, deadline - time.monotonic()))
        stop.check()


def _collect_until_stopped(
    groups: list[EnvGroup],
    seed_path: tuple[int, ...],
    work: Callable[[], tuple[Activity, str]],
    heartbeat: HeartbeatSender,
    stop: Stop,
) -> None:
    """`work` says what a round counts as."""
    patience = 0.0
    while not stop.reason:
        stop.reclaim_signals()
        waits = []
        for index, group in enumerate(groups):
            if not group.driver:
                if missing := [client for client in group.clients if not client.pull()]:
                    waits.append((Activity.FOR_WEIGHTS, missing[0].subscriber.table))
                    missing[0].subscriber.wait(patience and (_WEIGHTS_SECONDS if len(groups) == 1 else patience))
                    continue
                heartbeat.doing(Activity.COLLECTING)
                group.start(*seed_path, index)
            if obstacle := group.obstacle(patience, heartbeat):
                waits.append(obstacle)
            else:
                heartbeat.doing(*work())
                group.collect_round(lambda: stop.reason)
        # A group that has to wait must not hold up one that need not.
        patience = 0.0 if len(waits) < len(groups) else 0.1 if len(groups) == 1 else 0.002
        if len(waits) == len(groups):
            heartbeat.doing(*max(waits, key=lambda wait: bool(wait[1])))


def _counters(groups: list[EnvGroup]) -> dict[str, Any]:
    steps = {group: group.driver.env_steps if group.driver else 0 for group in groups}
    policies: dict[str, dict[str, float]] = {}
    for group in groups:
        for client in group.clients:
            # A collector's groups take turns, and a policy has the most agents in its first.
            policies.setdefault(client.name, group.width(client))
            if client.publication:
                unsent = steps[group] - group.reported_steps
                policies[client.name] |= {
                    "version": client.publication.clock.version,
                    "lag": client.lag,
                    "unsent": unsent,
                }
    return {"env_steps": sum(steps.values()), "policies": policies}
