"""Plays the candidates of each policy, and logs and reports their returns."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrl.acting.episodes import Episode, columns, summarize
from distrl.acting.evaluation import EvalPlayer, greedy_seats
from distrl.acting.matches import Games
from distrl.acting.recorder import Recorder
from distrl.acting.trained import TrainedPolicy
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.core.algorithm import Clock
from distrl.core.curriculum import as_metrics
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.envs.batch import Envs
from distrl.envs.parameters import set_parameters
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.monitoring.metrics import Metrics, read_rows
from distrl.monitoring.reporter import Activity
from distrl.networks.actor import Actor
from distrl.population.policies import Lineup, agents_by_policy
from distrl.replay import messages, tables
from distrl.replay.messages import EvalReport, Publication
from distrl.replay.observers import held_out_observer
from distrl.replay.reverb.client import connect_role
from distrl.replay.tables import Tables
from distrl.replay.variables import Subscriber
from distrl.roles.evaluate.videos import EvalVideos
from distrl.system import files
from distrl.system.stop import Stop

_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


def _observers(experiment: Experiment, spec: PolicySpec, connection: Tables, root: Path) -> list[Any]:
    observers: list[Any] = [Recorder(root, spec, "eval")] if "eval" in experiment.record else []
    if experiment.held_out_steps and spec.entry.trains:
        observers.append(held_out_observer(connection, spec.name, spec.replay.holding_out(experiment.held_out_steps)))
    return observers


def _cut_at(rows: list[dict[str, Any]], env: str) -> int:
    """Returns where the latest of these evals cut episodes of an eval env, or 0 if none did."""
    key = f"envs/{env}/cut_at" if env else "cut_at"
    return next((int(row[key]) for row in reversed(rows) if key in row), 0)


def _is_number(value: Any) -> bool:
    return not isinstance(value, list | tuple) and np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf"


class Evaluator:
    def __init__(
        self,
        run_spec: RunSpec,
        envs: dict[str, Envs],
        connection: Tables,
        root: Path,
        heartbeat: HeartbeatSender,
        stop: Stop,
    ) -> None:
        self.newest: dict[str, Publication] = {}
        self.unjudged: set[str] = set()
        self._run_spec, self._heartbeat, self._stop = run_spec, heartbeat, stop
        rows = read_rows(root / "eval" / "metrics.jsonl")
        self._players = {
            name: EvalPlayer(run_spec.experiment, batch, _cut_at(rows, name)) for name, batch in envs.items()
        }
        first = next(iter(envs))
        self._player, self._follows = self._players[first], bool(run_spec.experiment.eval_envs()[first].env_parameters)
        self._metrics = Metrics(root / "eval", tag_prefix="eval/")
        self._games = Games(run_spec, self._player, envs[first].takes_turns, root / "eval", lambda: stop.reason)
        self.videos = EvalVideos(run_spec, self._metrics, root / "eval", stop)
        policies = run_spec.policies.items()
        self._subscribers = {
            n: Subscriber(connection, tables.candidates(n), spec.blank_weights) for n, spec in policies
        }
        self._reporters = {name: connection.writer(tables.reports(name)) for name in run_spec.policies}
        self._observers = {name: _observers(run_spec.experiment, spec, connection, root) for name, spec in policies}
        self._results: dict[str, EvalReport] = {}
        self._traced: dict[str, Actor] = {}
        self._unseen = set(run_spec.experiment.info_metrics)

    @property
    def done(self) -> bool:
        finals = all(name in self.newest and self.newest[name].final for name in self._run_spec.trained)
        return finals and not self.unjudged

    def counters(self) -> dict[str, float]:
        """Filmed steps count too, or a slow video would pass for a hung env."""
        return {"env_steps": sum(player.env_steps for player in self._players.values()) + self.videos.env_steps}

    def pull(self) -> None:
        for name, subscriber in self._subscribers.items():
            if not (publication := subscriber.poll()):
                continue
            clock, previous = publication.clock, self.newest.get(name)
            if previous and previous.clock == clock:  # Published again, to a new server that may lack the answer.
                if name not in self.unjudged and name in self._results:
                    self._reporters[name].write_bytes(messages.encode(self._results[name]))
                continue
            if not previous or previous.clock.generation != clock.generation:
                self._metrics.rewind(name, publication.resumed_at, clock.generation)
            self.newest[name] = publication
            if name in self._run_spec.trained:
                self.unjudged.add(name)

    def due(self) -> list[str]:
        """The policies to judge now. Final weights wait for those of the policies that they play with."""

        def is_ready(name: str) -> bool:
            others = {
                other for lineup in self._run_spec.lineups if name in lineup.values() for other in lineup.values()
            }
            if not others <= self.newest.keys():
                return False
            return not self.newest[name].final or all(
                self.newest[o].final for o in others & self._run_spec.trained.keys()
            )

        return [name for name in self._run_spec.trained if name in self.unjudged and is_ready(name)]

    def judge(self, names: list[str]) -> None:
        """A policy's result is over all of its lineups. Frozen policies get one whenever they have played."""
        for name in names:
            self._report(name, None)
        set_parameters(self.newest[names[0]].env_parameters)
        for player in self._players.values():
            player.reconsider_limit(self.newest[names[0]].final)
        values: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for lineup in self._run_spec.lineups:
            if not set(names).isdisjoint(lineup.values()):
                for name, metric, column in self._measure(lineup, names):
                    values[name][metric] += column
        for name in names if self._games.opponents else ():
            own, found = values[name], self._games.measure(name, self.newest)
            self._stop.check()
            own["lineup_return_mean"] = own["return_mean"]
            own.update(found)
        # Before the results, since the last of those ends the run.
        self.videos.film_due(names, self.newest, self._player.limit)
        lead = self.newest[names[0]]
        for name, metrics in values.items():
            if name in names:
                self._report(
                    name, self._log(name, self.newest[name].clock, self.newest[name].final, summarize(metrics))
                )
                self.unjudged.remove(name)
            elif name not in self._run_spec.trained:
                clock = dataclasses.replace(self.newest[name].clock, env_steps=lead.clock.env_steps)
                self._log(name, clock, lead.final, summarize(metrics))

    def delivered(self) -> bool:
        return all(writer.flush(_POLL_SECONDS) for writer in self._reporters.values())

    def close(self) -> None:
        self.videos.close()
        for observer in itertools.chain(*self._observers.values()):
            if isinstance(observer, Recorder):
                observer.close()

    def _measure(self, lineup: Lineup, judged: list[str]) -> Iterator[tuple[str, str, list[float]]]:
        """A policy, a metric, and its value in each episode."""
        agents, episodes = agents_by_policy(lineup), self._play(lineup)
        past = "+".join(name for name in agents if self._run_spec.policies[name].entry.kind == "past")
        for name, played in agents.items():
            found = columns(episodes, played)
            yield from ((name, metric, column) for metric, column in found.items())
            if past and name in judged:
                yield name, f"against/{past}/return_mean", found.get("return_mean", [])
        for env, player in self._players.items():
            played_there = episodes if player is self._player else self._play(lineup, player=player)
            for name, played in agents.items() if env else ():
                yield from ((name, f"envs/{env}/{x}", column) for x, column in columns(played_there, played).items())
        finals = [name for name in agents if name in judged and self.newest[name].final]
        episodes = self._play(lineup, fresh=True) if finals else []
        for name in finals:
            found = columns(episodes, agents[name])
            for metric in found.keys() & {"return_mean", "team_return_mean", "cut_share", "cut_at"}:
                yield name, f"fresh_{metric}", found[metric]

    def _log(self, name: str, clock: Clock, final: bool, result: dict[str, float]) -> dict[str, float]:
        row = result | {"version": clock.version, "generation": clock.generation, "final": final}
        row |= as_metrics(self.newest[name].env_parameters)
        self._metrics.write(name, clock, self._call_back(name, clock, row) | row)
        spread = f"{result['return_mean']:,.2f} ± {result['return_std']:,.2f}"
        cut = (
            f" {result['cut_share']:.0%} of episodes were cut at {result['cut_at']:,.0f} steps."
            if "cut_at" in result
            else ""
        )
        log.info(f"{name} at {clock.env_steps:,} steps{' (final)' if final else ''}: return {spread}.{cut}")
        self._unseen = {key for key in self._unseen if not result.get(f"info_share/{key}")}
        while final and self._unseen:
            log.warning(f"Experiment.info_metrics names {self._unseen.pop()!r}, but no episode of eval had such a key.")
        return result

    def _call_back(self, name: str, clock: Clock, row: dict[str, float]) -> dict[str, float]:
        """Returns the numbers that `Experiment.eval_callback` adds to a row."""
        experiment = self._run_spec.experiment
        if not experiment.eval_callback or name not in self._run_spec.trained:
            return {}
        known = {"policy": name, "env_steps": clock.env_steps, "train_steps": clock.train_steps}
        self._heartbeat.doing(Activity.IN_CALLBACK)
        try:
            networks, weights = self._run_spec.policies[name].policy, self.newest[name].weights
            policy = TrainedPolicy(networks, weights, lambda: contextlib.nullcontext(experiment.wrappers))
            extra = experiment.eval_callback(policy, known | row)
            extra = {str(key): value for key, value in (extra or {}).items() if key not in (*known, "time")}
            return {key: float(np.asarray(value).item()) for key, value in extra.items() if _is_number(value)}
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ConfigError(
                f"Experiment.eval_callback failed: {cause}. Correct it, and start the run again to resume."
            ) from error

    def _play(self, lineup: Lineup, fresh: bool = False, player: EvalPlayer | None = None) -> list[Episode]:
        """Observers see only the usual episodes of the first env."""
        self._heartbeat.doing(Activity.EVALUATING)
        seats = greedy_seats(self._run_spec, lineup, self.newest, self._traced)
        if not (fresh or player):
            watched = zip(agents_by_policy(lineup), seats, strict=True)
            seats = [dataclasses.replace(seat, observers=self._observers[name]) for name, seat in watched]
        episodes = (player or self._player).play(seats, until=lambda: self._stop.reason, fresh=fresh)
        self._stop.check()
        return episodes

    def _report(self, name: str, result: dict[str, float] | None) -> None:
        clock, parameters = self.newest[name].clock, self.newest[name].env_parameters if self._follows else None
        limit = 0 if self._run_spec.experiment.eval_max_episode_steps else self._player.limit
        self._results[name] = EvalReport(clock.generation, clock.version, result, parameters, limit)
        self._reporters[name].write_bytes(messages.encode(self._results[name]))


def evaluate(run_spec: RunSpec, envs: dict[str, Envs], address: str, root: Path, stop: Stop) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.exclusive(root / "eval", "distrl-eval"))
        (connection,) = connect_role([address], root)
        heartbeat = stack.enter_context(HeartbeatSender([connection], "eval", "eval", run_spec, stop).beating())
        evaluator = Evaluator(run_spec, envs, connection, root, heartbeat, stop)
        stack.callback(evaluator.close)
        heartbeat.counters = evaluator.counters
        heartbeat.stops_on = {"diverged"}
        heartbeat.join()
        while not evaluator.done:
            stop.check()
            stop.reclaim_signals()
            evaluator.pull()
            if names := evaluator.due():
                evaluator.judge(names)
                continue
            if missing := [name for name in run_spec.policies if name not in evaluator.newest]:
                heartbeat.doing(Activity.FOR_WEIGHTS, tables.candidates(missing[0]))
            else:
                heartbeat.doing(Activity.IDLE_UNTIL_EVAL)
            time.sleep(_POLL_SECONDS)
        heartbeat.wait(Activity.FOR_SERVER, "", evaluator.delivered)
