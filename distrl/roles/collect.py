"""The collect role: pull weights, step the envs, write items."""

import contextlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.envs.batch import Envs
from distrl.envs.make import make_envs
from distrl.networks.actor import Actor
from distrl.population.lineups import Lineup, agents_by_policy
from distrl.replay.connection import Connection
from distrl.roles.feed import Feed
from distrl.roles.recorder import Recorder
from distrl.runtime import explain
from distrl.runtime.driver import Driver, Seat, draw_seeds
from distrl.runtime.episodes import Episode
from distrl.runtime.plan import Plan
from distrl.runtime.pulse import Pulse
from distrl.runtime.stop import Ended, Stop

_SEED_BRANCH = 1
_PARTING_SECONDS = 1.0
_WEIGHTS_SECONDS = 0.05
_PULL_SECONDS = 0.5
_STUCK_SECONDS = 3.0

log = logging.getLogger(__name__)


class _Crew:
    """One batch of envs and the policies that play in it. It works in rounds, each about one item per env."""

    def __init__(self, plan: Plan, lineup: Lineup, envs: Envs, shards: list[Connection], task: int, root: Path) -> None:
        seats = agents_by_policy(lineup).items()
        self.feeds = [Feed(plan.policies[name], agents, shards, task) for name, agents in seats]
        self.driver: Driver | None = None
        self.reported_steps = 0
        self._plan, self._envs, self._task = plan, envs, task
        self._recorders = {
            feed: Recorder(root, feed.own, f"collect-{task}")
            for feed in self.feeds
            if "collect" in plan.experiment.record
        }
        self._seats: list[Seat] = []
        self._episodes: list[Episode] = []
        self._sent_at = self._pulled_at = self._asked_at = time.monotonic()

    def start(self, *seed_path: int) -> None:
        # A first start always draws the same seeds. Whichever processes restart, one of these counts changes.
        firsts = [feed.publication for feed in self.feeds if feed.publication]
        restarts = (sum(first.clock.generation for first in firsts), sum(first.servers for first in firsts))
        seeds = draw_seeds(len(self.feeds) + self._envs.size, *seed_path, *restarts)
        for feed in self.feeds:
            actor = Actor(feed.own.policy, greedy=False, seed=seeds.pop())
            recorders = [self._recorders[feed]] if feed in self._recorders else []
            self._seats.append(Seat(actor, feed.agents, [feed.observe, *recorders]))
        self.driver = Driver(self._envs, self._seats, seeds, self._plan.experiment.info_reductions)
        self._sent_at = time.monotonic()

    def obstacle(self, timeout: float, pulse: Pulse) -> tuple[str, str] | None:
        """What the next round waits for, if anything, after waiting up to `timeout` s."""
        wanted = [feed for feed in self.feeds if feed.is_wanted]
        full = [feed for feed in wanted if not feed.has_room(timeout)]
        if wanted and not full:
            return None
        if time.monotonic() > self._pulled_at + _PULL_SECONDS:  # A policy may have finished, or started again.
            self._pull()
        if not wanted:
            time.sleep(timeout)
            return "idle until training ends", ""
        self._drop_if_others_starve(full, [feed for feed in wanted if feed not in full], pulse)
        if len(full) < len(wanted) and all(feed.dropping for feed in full):
            return None
        return explain.FOR_ROOM, full[0].writer.table

    def collect_round(self, interrupted: Any) -> None:
        assert self.driver
        self._pull()
        for feed, seat in zip(self.feeds, self._seats, strict=True):
            feed.load(seat.actor, self.driver.ticks)
        started, size = time.monotonic(), self._envs.size
        fed = [feed for feed in self.feeds if feed.is_wanted and not feed.dropping] or self.feeds
        quotas = [(feed, min(size * len(feed.agents), feed.own.replay.batch)) for feed in fed]
        # The step budget only matters when episodes are dropped or agents are absent, and no items come.
        budget = 2 * size * (max(feed.own.replay.length for feed in fed) + 1)

        def is_over() -> bool:
            for feed, quota in quotas:
                if feed.count >= quota:
                    return True
            return bool(interrupted())

        self._episodes += self.driver.run(max_steps=budget, until=is_over)
        self._send(started)

    def finish_recordings(self) -> None:
        if self.driver:
            for feed, time_step in zip(self.feeds, self.driver.time_steps, strict=True):
                if feed in self._recorders:
                    self._recorders[feed].finish(time_step.observation)

    def hand_in(self) -> None:
        """Sends the steps of unfinished items."""
        if self.driver:
            for feed, time_step in zip(self.feeds, self.driver.time_steps, strict=True):
                feed.finish(time_step.observation)
            self._send(time.monotonic())

    def _pull(self) -> None:
        self._pulled_at = time.monotonic()
        for feed in self.feeds:
            feed.pull()

    def _drop_if_others_starve(self, full: list[Feed], others: list[Feed], pulse: Pulse) -> None:
        """Policies in one env get their steps together, so one whose learner is away would stop them all."""
        now = time.monotonic()
        if not others or now < max(self._sent_at + _STUCK_SECONDS, self._asked_at + _PULL_SECONDS):
            return
        self._asked_at, status = now, pulse.status()
        if status and (starved := [feed.own.name for feed in others if explain.is_starved(status, feed.own.name)]):
            for feed in full:
                if not feed.dropping:
                    log.warning(
                        f"dropping the steps of {feed.own.name} until {feed.writer.table} has room, so that "
                        f"{starved[0]} can train; {explain.about_learner(status, feed.own.name)}."
                    )
                feed.dropping = True

    def _send(self, started: float) -> None:
        assert self.driver
        now, steps = time.monotonic(), self.driver.env_steps - self.reported_steps
        seconds = {"time/collecting": now - started, "time/collectors_waiting": started - self._sent_at}
        for feed in self.feeds:
            feed.send(steps, self._episodes, seconds)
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
        log.info(f"collecting from {experiment.num_envs * len(crews)} envs.")
        _collect_until_stopped(crews, (experiment.seed, _SEED_BRANCH, task, starts), pulse, stop)
        for crew in crews:
            crew.finish_recordings()
        if not isinstance(stop.reason, Ended):
            pulse.doing("leaving")
            for crew in crews:
                crew.hand_in()
            deadline = time.monotonic() + _PARTING_SECONDS
            for feed in (feed for crew in crews for feed in crew.feeds if feed.is_wanted):
                feed.has_room(max(0.0, deadline - time.monotonic()))
        stop.check()


def _collect_until_stopped(crews: list[_Crew], seed_path: tuple[int, ...], pulse: Pulse, stop: Stop) -> None:
    patience = 0.0
    while not stop.reason:
        waits = []
        for index, crew in enumerate(crews):
            if not crew.driver:
                if missing := [feed for feed in crew.feeds if not feed.pull()]:
                    waits.append((explain.FOR_WEIGHTS, missing[0].subscriber.table))
                    time.sleep(min(patience, _WEIGHTS_SECONDS))
                    continue
                pulse.doing(explain.COLLECTING)
                crew.start(*seed_path, index)
            if obstacle := crew.obstacle(patience, pulse):
                waits.append(obstacle)
            else:
                pulse.doing(explain.COLLECTING)
                crew.collect_round(lambda: stop.reason)
        # A crew that has to wait must not hold up one that need not.
        patience = 0.0 if len(waits) < len(crews) else 0.1 if len(crews) == 1 else 0.002
        if len(waits) == len(crews):
            pulse.doing(*max(waits, key=lambda wait: bool(wait[1])))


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
