"""One of a collector's groups of envs, and the policies that play in it."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distrl.acting.driver import Driver, Seat, draw_seeds
from distrl.acting.episodes import Episode
from distrl.acting.recorder import Recorder
from distrl.clients.port import Port
from distrl.config.run_spec import RunSpec
from distrl.envs.batch import Envs, SyncEnvs
from distrl.envs.goals import Goals, NotedEnvs
from distrl.envs.make import make_plain
from distrl.envs.parameters import set_parameters
from distrl.envs.workers import SubprocessEnvs
from distrl.monitoring import explain
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.monitoring.reporter import Activity
from distrl.networks.actor import Actor
from distrl.population.policies import Lineup, agents_by_policy
from distrl.replay.reverb.client import connect_role
from distrl.replay.tables import Tables
from distrl.roles.collect.clients import batch_for, serve_greedily
from distrl.roles.collect.policy_client import PolicyClient
from distrl.system.stop import Ended, Stop

_PULL_SECONDS = 0.5
_STUCK_SECONDS = 3.0
_ROUND_SECONDS = 0.5

log = logging.getLogger(__name__)


def _with_goals(run_spec: RunSpec, envs: Envs) -> tuple[Envs, Goals]:
    """Has the envs take notes for hindsight, and returns what judges goals by them."""
    if isinstance(envs, SubprocessEnvs):
        envs.take_notes()
        spare = make_plain(run_spec.experiment, 1)  # Those in workers are out of reach. This one is never stepped.
    else:
        spare = envs
    goals = Goals(() if spare.is_async else spare.gym_envs())
    return NotedEnvs(envs) if isinstance(envs, SyncEnvs) else envs, goals


class EnvGroup:
    """It works in rounds, each about one item per env."""

    def __init__(
        self, run_spec: RunSpec, lineup: Lineup, envs: Envs, shards: Sequence[Tables], task: int, root: Path
    ) -> None:
        seats = agents_by_policy(lineup).items()
        has_goals = any(spec.replay.hindsight for spec in run_spec.trained.values())
        envs, goals = _with_goals(run_spec, envs) if has_goals else (envs, None)
        self.clients = [PolicyClient(run_spec.policies[name], agents, shards, task, goals) for name, agents in seats]
        self.driver: Driver | None = None
        self.reported_steps = 0
        self._run_spec, self._envs, self._task = run_spec, envs, task
        self._recorders = {
            client: Recorder(root, client.spec, f"collect-{task}")
            for client in self.clients
            if "collect" in run_spec.experiment.record
        }
        self._can_idle = not envs.is_async and envs.first(1) is not None
        self._seats: list[Seat] = []
        self._episodes: list[Episode] = []
        self._mishaps: dict[str, int] = {}  # As they were last reported.
        self._sent_at = self._pulled_at = self._asked_at = time.monotonic()

    def width(self, client: PolicyClient) -> dict[str, float]:
        """What the learner needs to know of this group's rounds."""
        envs = self._envs.taken if self._envs.is_async else self._envs.size
        return {"envs": envs, "agents": len(client.agents), "can_idle": int(self._can_idle)}

    def start(self, *seed_path: int) -> None:
        # A first start always draws the same seeds. Whichever processes restart, one of these counts changes.
        firsts = [client.publication for client in self.clients if client.publication]
        restarts = (sum(first.clock.generation for first in firsts), sum(first.servers for first in firsts))
        seeds = draw_seeds(len(self.clients) + self._envs.size, *seed_path, *restarts)
        on_gpu = self._run_spec.runtime.inference_device == "gpu"
        any_batch = not self._envs.is_lockstep or any(client.spec.replay.limiter.is_elastic for client in self.clients)
        for client in self.clients:
            actor = Actor(client.spec.policy, False, seeds.pop(), any_batch, in_tensorflow=on_gpu)
            observers: list[Any] = [client.observer] if client.spec.entry.trains else []
            if client in self._recorders:
                observers.append(self._recorders[client])
            self._seats.append(Seat(actor, client.agents, observers))
        self._pass_on_parameters()
        self._drive(seeds)
        self._sent_at = time.monotonic()

    def obstacle(self, timeout: float, heartbeat: HeartbeatSender) -> tuple[Activity, str] | None:
        """What the next round waits for, if anything, after waiting up to `timeout` s."""
        wanted = [client for client in self.clients if client.is_wanted]
        full = [client for client in wanted if not client.has_room(timeout)]
        if wanted and not full:
            return None
        # One policy of several may have finished, and a finished one may have started again.
        if (len(self._run_spec.trained) > 1 or not wanted) and time.monotonic() > self._pulled_at + _PULL_SECONDS:
            self._pull()
        if not wanted:
            time.sleep(timeout)
            return Activity.IDLE_UNTIL_END, ""
        self._drop_if_others_starve(full, [client for client in wanted if client not in full], heartbeat)
        if len(full) < len(wanted) and all(client.dropping for client in full):
            return None
        return Activity.FOR_ROOM, full[0].writer.table

    def collect_round(self, interrupted: Callable[[], Any]) -> None:
        self._pull()
        if self._wanted_envs() != self._size:
            self.end_episodes()
            self._drive(draw_seeds(self._envs.size, *self._seeds))
        assert self.driver
        for client, seat in zip(self.clients, self._seats, strict=True):
            client.load(seat.actor, self.driver.ticks)
        started, size = time.monotonic(), self._size
        # Envs that keep their own time may give nothing for long, and weights and reports must not wait for them.
        deadline = started + _ROUND_SECONDS if self._envs.is_async else None
        if deadline:
            size = min(size, self._run_spec.experiment.num_envs * max(1, self._run_spec.runtime.env_hosts))
        fed = [client for client in self.clients if client.is_wanted and not client.dropping] or self.clients
        quotas = [(client, min(size * len(client.agents), client.spec.replay.batch)) for client in fed]
        # The step budget only matters when episodes are dropped or agents are absent, and no items come.
        budget = 2 * size * (max(client.spec.replay.length for client in fed) + 1)

        def is_over() -> bool:
            for client, quota in quotas:
                if client.writer.held >= quota:
                    return True
            return bool(interrupted() or (deadline and time.monotonic() > deadline))

        self._episodes += self.driver.run(max_steps=budget, until=is_over)
        self._send(started)

    def end_episodes(self) -> None:
        if self.driver:
            self.driver.end_episodes()

    def close(self) -> None:
        for recorder in self._recorders.values():
            recorder.close()

    def flush(self) -> None:
        """Sends what the observers have cut since the last round."""
        if self.driver:
            self._send(time.monotonic())

    def _wanted_envs(self) -> int:
        limits = (client.publication.most_envs for client in self.clients if client.publication and self._can_idle)
        return min((self._envs.size, *filter(None, limits)))

    def _drive(self, seeds: list[int]) -> None:
        """From a reset of as many envs as the learners want."""
        envs, self._size, self._seeds = self._envs, self._wanted_envs(), seeds
        if self._size < envs.size and not envs.is_async:
            envs = envs.first(self._size) or envs
        driver = Driver(envs, self._seats, seeds[: envs.size], self._run_spec.experiment.info_reductions)
        driver.env_steps, self.driver = self.driver.env_steps if self.driver else 0, driver
        for client in self.clients:
            client.generation_began = 0

    def _pull(self) -> None:
        self._pulled_at = time.monotonic()
        for client in self.clients:
            client.pull()
        self._pass_on_parameters()

    def _pass_on_parameters(self) -> None:
        """Of several policies, they follow the one that is furthest on."""
        if self._run_spec.experiment.env_parameters:
            known = [client.publication for client in self.clients if client.publication and client.spec.entry.trains]
            set_parameters(max(known, key=lambda publication: publication.clock.env_steps).env_parameters)

    def _drop_if_others_starve(
        self, full: list[PolicyClient], others: list[PolicyClient], heartbeat: HeartbeatSender
    ) -> None:
        """Policies in one env get their steps together, so one whose learner is away would stop them all."""
        now = time.monotonic()
        if not others or now < max(self._sent_at + _STUCK_SECONDS, self._asked_at + _PULL_SECONDS):
            return
        self._asked_at, status = now, heartbeat.status()
        if status and (starved := [client.name for client in others if explain.is_starved(status, client.name)]):
            for client in full:
                if not client.dropping:
                    log.warning(
                        f"dropping the steps of {client.name} until {client.writer.table} has room, so that "
                        f"{starved[0]} can train; {explain.about_learner(status, client.name)}."
                    )
                client.dropping = True

    def _send(self, started: float) -> None:
        assert self.driver
        now, steps = time.monotonic(), self.driver.env_steps - self.reported_steps
        seconds = {"time/collecting": now - started, "time/collectors_waiting": started - self._sent_at}
        before, self._mishaps = self._mishaps, self.driver.failure_counts
        amounts = seconds | {name: count - before.get(name, 0) for name, count in self._mishaps.items()}
        for client in self.clients:
            client.send(steps, self._episodes, amounts)
        self.reported_steps, self._episodes, self._sent_at = self.driver.env_steps, [], now


_SEED_BRANCH = 1
_PARTING_SECONDS = 1.0
_WEIGHTS_SECONDS = 1.0


def collect(
    run_spec: RunSpec, source: Sequence[Envs] | Port, addresses: Sequence[str], task: int, root: Path, stop: Stop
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

        heartbeat.join()
        starts = heartbeat.starts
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
