"""The eval role: plays the newest weights that the learner puts up, greedily. It never touches the episode table."""

import contextlib
import logging
import time
from pathlib import Path

import numpy as np

from distrl.envs.batch import Envs
from distrl.envs.make import make_envs
from distrl.networks.actor import Actor
from distrl.population.lineups import Lineup, agents_by_policy
from distrl.replay import messages, tables
from distrl.replay.connection import Connection
from distrl.replay.held_out import HeldOutWriter
from distrl.replay.messages import EvalReport, Publication
from distrl.replay.variables import Subscriber
from distrl.replay.writer import Writer
from distrl.roles.recorder import Recorder
from distrl.runtime import explain, files
from distrl.runtime.config import Plan, PolicyPlan
from distrl.runtime.driver import Driver, Episode, Seat, draw_seeds
from distrl.runtime.metrics import Metrics
from distrl.runtime.pulse import Pulse
from distrl.runtime.stop import Stop

_SEED_BRANCH = 2
_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


def summarize(episodes: list[Episode], agents: list[str]) -> dict[str, float]:
    returns = np.array([np.mean([episode.returns[agent] for agent in agents]) for episode in episodes])
    return {
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "return_min": float(returns.min()),
        "return_max": float(returns.max()),
        "length_mean": float(np.mean([episode.length for episode in episodes])),
        "episodes": len(episodes),
    }


def _observers(plan: Plan, own: PolicyPlan, connection: Connection, root: Path) -> list[Recorder | HeldOutWriter]:
    observers: list[Recorder | HeldOutWriter] = []
    if "eval" in plan.experiment.record:
        observers.append(Recorder(root, own, "eval"))
    if steps := plan.experiment.held_out_steps:
        observers.append(HeldOutWriter(connection, own.name, own.replay.holding_out(steps), own.layout))
    return observers


class _Judge:
    def __init__(self, plan: Plan, envs: Envs, connection: Connection, root: Path, stop: Stop) -> None:
        self.newest: dict[str, Publication] = {}
        self.unjudged: set[str] = set()
        self.driver: Driver | None = None
        self.env_steps = 0
        self._plan, self._envs, self._stop = plan, envs, stop
        self._metrics = Metrics(root / "eval", tag_prefix="eval/")
        policies = plan.policies.items()
        self._subscribers = {n: Subscriber(connection, tables.candidates(n), own.blank_weights) for n, own in policies}
        self._reporters = {name: Writer(connection, tables.reports(name)) for name in plan.policies}
        self._observers = {name: _observers(plan, own, connection, root) for name, own in policies}
        self._results: dict[str, EvalReport] = {}

    @property
    def done(self) -> bool:
        finals = all(name in self.newest and self.newest[name].final for name in self._plan.policies)
        return finals and not self.unjudged

    def pull(self) -> bool:
        """Returns whether every policy has weights."""
        for name, subscriber in self._subscribers.items():
            if not (publication := subscriber.poll()):
                continue
            clock, previous = publication.clock, self.newest.get(name)
            if previous and previous.clock == clock:  # Published again, to a new server that may lack the answer.
                if name not in self.unjudged:
                    self._reporters[name].write_bytes(messages.encode(self._results[name]))
                continue
            if not previous or previous.clock.generation != clock.generation:
                self._metrics.rewind(name, publication.resumed_at, clock.generation)
            self.newest[name] = publication
            self.unjudged.add(name)
        return len(self.newest) == len(self._subscribers)

    def judge(self, lineup: Lineup) -> dict[str, dict[str, float]]:
        agents = agents_by_policy(lineup)
        judged = [name for name in agents if name in self.unjudged]
        for name in judged:
            self._report(name, None)
        episodes = self._play(agents)
        results = {name: summarize(episodes, agents[name]) for name in judged}
        for name, result in results.items():
            clock, final = self.newest[name].clock, self.newest[name].final
            self._metrics.write(
                name, clock, result | {"version": clock.version, "generation": clock.generation, "final": final}
            )
            self._report(name, result)
            self.unjudged.remove(name)
            spread = f"{result['return_mean']:,.2f} ± {result['return_std']:,.2f}"
            log.info(f"{name} at {clock.env_steps:,} steps{' (final)' if final else ''}: return {spread}.")
        return results

    def delivered(self) -> bool:
        return all(writer.flush(_POLL_SECONDS) for writer in self._reporters.values())

    def _play(self, agents: dict[str, list[str]]) -> list[Episode]:
        experiment, seats = self._plan.experiment, []
        for name, own_agents in agents.items():
            actor = Actor(self._plan.policies[name].policy, greedy=True, seed=experiment.seed)
            clock = self.newest[name].clock
            actor.load(self.newest[name].weights, clock.version, clock.generation)
            seats.append(Seat(actor, own_agents, self._observers[name]))
        self.env_steps += self.driver.env_steps if self.driver else 0
        # Every eval has the same seeds, so that two results differ by their weights alone.
        self.driver = Driver(self._envs, seats, draw_seeds(self._envs.size, experiment.seed, _SEED_BRANCH))
        episodes = self.driver.run(max_episodes=experiment.eval_episodes, until=lambda: self._stop.reason)
        for name, time_step in zip(agents, self.driver.time_steps, strict=True):
            for observer in self._observers[name]:
                observer.finish(time_step.observation)
        self._stop.check()
        return episodes

    def _report(self, name: str, result: dict[str, float] | None) -> None:
        clock = self.newest[name].clock
        self._results[name] = EvalReport(clock.generation, clock.version, result)
        self._reporters[name].write_bytes(messages.encode(self._results[name]))


def evaluate(plan: Plan, address: str, root: Path, stop: Stop) -> None:
    experiment = plan.experiment
    size = min(experiment.eval_episodes, max(experiment.num_envs, 10))
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(
            contextlib.closing(make_envs(experiment, size, plan.runtime.env_workers, for_eval=True))
        )
        stack.enter_context(files.exclusive(root / "eval", "distrl-eval"))
        connection = Connection(address)
        judge = _Judge(plan, envs, connection, root, stop)
        pulse = stack.enter_context(Pulse([connection], "eval", "eval", plan, stop).beating())
        pulse.counters = lambda: {"env_steps": judge.env_steps + (judge.driver.env_steps if judge.driver else 0)}
        pulse.stops_on = {"diverged"}
        pulse.join()
        pulse.wait(explain.FOR_WEIGHTS, tables.candidates(next(iter(plan.policies))), judge.pull)
        while not judge.done:
            for lineup in plan.lineups:
                if judge.unjudged & set(lineup.values()):
                    pulse.doing(explain.EVALUATING)
                    judge.judge(lineup)
            pulse.doing("idle until the next eval")
            if not judge.done:
                time.sleep(_POLL_SECONDS)
                stop.check()
                judge.pull()
        pulse.wait(explain.FOR_SERVER, "", judge.delivered)
