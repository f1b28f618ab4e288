"""The collect role: pull weights, step the envs, write items."""

import contextlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.core import nests
from distrl.core.types import Trajectory
from distrl.envs.batch import Envs
from distrl.envs.make import make_envs
from distrl.networks.actor import Actor
from distrl.population.lineups import Lineup, agents_by_policy
from distrl.replay import messages, tables
from distrl.replay.connection import Connection
from distrl.replay.messages import CollectReport, Publication
from distrl.replay.shards import ExperienceWriter
from distrl.replay.variables import Subscriber
from distrl.replay.windows import make_cutter
from distrl.replay.writer import Writer
from distrl.roles.recorder import Recorder
from distrl.runtime import explain
from distrl.runtime.config import Plan, PolicyPlan
from distrl.runtime.driver import Driver, Episode, Seat, draw_seeds
from distrl.runtime.pulse import Pulse
from distrl.runtime.stop import Ended, Stop

_SEED_BRANCH = 1
_PARTING_SECONDS = 1.0

log = logging.getLogger(__name__)


class _Feed:
    """One policy in one collector: weights come in, items and reports go out."""

    def __init__(self, own: PolicyPlan, shards: list[Connection], task: int) -> None:
        connection = shards[0]
        self.own = own
        self.publication: Publication | None = None
        self.lag = 0  # How many versions came out during the latest round.
        self.items: list[Trajectory] = []
        self.count = 0  # Of the items that are cut and not yet sent.
        self.cutter = make_cutter(own.replay)
        self.subscriber = Subscriber(connection, tables.variables(own.name), own.blank_weights)
        self.writer = ExperienceWriter(shards, own.name, own.replay, first=task)
        self.reporter = Writer(connection, tables.reports(own.name))
        self._overflows = 0

    def pull(self) -> Publication | None:
        old, self.publication = self.publication, self.subscriber.poll() or self.publication
        if old and self.publication and old.clock.generation == self.publication.clock.generation:
            self.lag = self.publication.clock.version - old.clock.version
        return self.publication

    def observe(self, row: Trajectory) -> None:
        self.keep(self.cutter.add(row))

    def keep(self, items: Trajectory | None) -> None:
        if items is not None:
            self.items.append(items)
            self.count += len(items.step_type)

    def send(self, env_steps: int, episodes: list[Episode], agents: list[str], seconds: dict[str, float]) -> None:
        sums = {
            "collect/return_mean": sum(episode.returns[agent] for episode in episodes for agent in agents)
            / len(agents),
            "collect/length_mean": sum(episode.length for episode in episodes),
        }
        overflows, self._overflows = self.cutter.overflows - self._overflows, self.cutter.overflows
        totals = seconds | {"collect/overflows": overflows}
        self.reporter.write_bytes(messages.encode(CollectReport(env_steps, len(episodes), sums, totals)))
        if self.items and self.publication:
            self.writer.write(self.own.layout.pack(nests.concatenate(self.items)), self.publication.priority)
        self.items, self.count = [], 0


class _Crew:
    """One batch of envs and the policies that play in it. It works in rounds, each about one item per env."""

    def __init__(self, plan: Plan, lineup: Lineup, envs: Envs, shards: list[Connection], task: int, root: Path) -> None:
        self._agents = agents_by_policy(lineup)
        self.feeds = [_Feed(plan.policies[name], shards, task) for name in self._agents]
        self.driver: Driver | None = None
        self.reported_steps = 0
        self._envs, self._task = envs, task
        self._recorders = {
            feed: Recorder(root, feed.own, f"collect-{task}")
            for feed in self.feeds
            if "collect" in plan.experiment.record
        }
        self._seats: list[Seat] = []
        self._episodes: list[Episode] = []
        self._sent_at = time.monotonic()

    def start(self, *seed_path: int) -> None:
        seeds = draw_seeds(len(self.feeds) + self._envs.size, *seed_path)
        for feed in self.feeds:
            actor = Actor(feed.own.policy, greedy=False, seed=seeds.pop())
            recorders = [self._recorders[feed]] if feed in self._recorders else []
            self._seats.append(Seat(actor, self._agents[feed.own.name], [feed.observe, *recorders]))
        self.driver = Driver(self._envs, self._seats, seeds)

    def has_room(self, timeout: float) -> bool:
        return all(feed.writer.flush(timeout) for feed in self.feeds)

    def collect_round(self, interrupted: Any) -> None:
        assert self.driver
        for feed, seat in zip(self.feeds, self._seats, strict=True):
            if publication := feed.pull():
                seat.actor.load(
                    feed.own.algorithm.for_collector(publication.weights, self._task),
                    publication.clock.version,
                    publication.clock.generation,
                )
        lead, size = self.feeds[0], self._envs.size
        started = time.monotonic()
        # The step budget only matters when episodes are dropped, and no items come.
        budget = 2 * size * (lead.own.replay.length + 1)
        enough = min(size, lead.own.replay.batch)
        self._episodes += self.driver.run(max_steps=budget, until=lambda: lead.count >= enough or interrupted())
        self._send(started)

    def finish_recordings(self) -> None:
        if self.driver:
            for feed, time_step in zip(self.feeds, self.driver.time_steps, strict=True):
                if feed in self._recorders:
                    self._recorders[feed].finish(time_step.observation)

    def leave(self) -> None:
        """Hands in the steps of unfinished items."""
        if self.driver:
            for feed, time_step in zip(self.feeds, self.driver.time_steps, strict=True):
                feed.keep(feed.cutter.finish(time_step.observation))
            self._send(time.monotonic())
            self.has_room(_PARTING_SECONDS)

    def _send(self, started: float) -> None:
        assert self.driver
        now, steps = time.monotonic(), self.driver.env_steps - self.reported_steps
        seconds = {"time/collecting": now - started, "time/collectors_waiting": started - self._sent_at}
        for feed in self.feeds:
            feed.send(steps, self._episodes, self._agents[feed.own.name], seconds)
        self.reported_steps, self._episodes, self._sent_at = self.driver.env_steps, [], now


def collect(plan: Plan, addresses: Sequence[str], task: int, root: Path, stop: Stop) -> None:
    experiment = plan.experiment
    with contextlib.ExitStack() as stack:
        batches = [make_envs(experiment, experiment.num_envs, plan.runtime.env_workers) for _ in plan.lineups]
        for envs in batches:
            stack.callback(envs.close)
        shards = [Connection(address) for address in addresses]
        crews = [
            _Crew(plan, lineup, envs, shards, task, root) for lineup, envs in zip(plan.lineups, batches, strict=True)
        ]
        pulse = stack.enter_context(Pulse(shards, "collect", f"collect-{task}", plan, stop).beating())
        pulse.counters = lambda: _counters(crews)
        pulse.stops_on = {"finished", "diverged"}
        starts = pulse.join()
        for index, crew in enumerate(crews):
            firsts = [pulse.wait(explain.FOR_WEIGHTS, feed.subscriber.table, feed.pull) for feed in crew.feeds]
            # A first start always draws the same seeds. Whichever processes restart, one of these counts changes.
            restarts = (starts, firsts[0].clock.generation, firsts[0].servers)
            pulse.doing(explain.COLLECTING)
            crew.start(experiment.seed, _SEED_BRANCH, task, index, *restarts)
        log.info(f"collecting from {experiment.num_envs * len(crews)} envs.")
        _collect_until_stopped(crews, pulse, stop)
        for crew in crews:
            crew.finish_recordings()
        if not isinstance(stop.reason, Ended):
            pulse.doing("leaving")
            for crew in crews:
                crew.leave()
        stop.check()


def _collect_until_stopped(crews: list[_Crew], pulse: Pulse, stop: Stop) -> None:
    patience = 0.1 if len(crews) == 1 else 0.002
    while not stop.reason:
        for crew in crews:
            if crew.has_room(patience):
                pulse.doing(explain.COLLECTING)
                crew.collect_round(lambda: stop.reason)
                pulse.doing(explain.FOR_ROOM, crew.feeds[0].writer.table)


def _counters(crews: list[_Crew]) -> dict[str, Any]:
    steps = {crew: crew.driver.env_steps if crew.driver else 0 for crew in crews}
    policies = {
        feed.own.name: {
            "version": feed.publication.clock.version,
            "lag": feed.lag,
            "unsent": steps[crew] - crew.reported_steps,
        }
        for crew in crews
        for feed in crew.feeds
        if feed.publication
    }
    return {"env_steps": sum(steps.values()), "policies": policies}
