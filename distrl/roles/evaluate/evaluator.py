"""The eval role: it plays each policy's candidate weights greedily, and logs and reports their returns."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrl.acting.episodes import Columns, Episode, columns, summarize
from distrl.acting.evaluation import ActorCache, EvalPlayer, greedy_seats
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
from distrl.monitoring.metrics import Metrics, read_rows
from distrl.monitoring.reporter import Activity, Reporter
from distrl.population.policies import Lineup, agents_by_policy
from distrl.replay import messages, tables
from distrl.replay.messages import EvalReport, Publication
from distrl.replay.observers import held_out_observer
from distrl.replay.tables import Tables
from distrl.replay.variables import Subscriber
from distrl.roles.evaluate.videos import EvalVideos
from distrl.system.stop import Stop

_POLL_SECONDS = 0.1
_FRESH_METRICS = ("return_mean", "team_return_mean", "cut_share", "cut_at")  # Logged for the fresh episodes too.

log = logging.getLogger(__name__)


class Evaluator:
    """Evaluates the newest candidates. `envs` has a batch for each eval env, and the first gives the main result."""

    def __init__(
        self, run_spec: RunSpec, envs: dict[str, Envs], server: Tables, root: Path, reporter: Reporter, stop: Stop
    ) -> None:
        experiment = run_spec.experiment
        folder = root / "eval"
        self.done = False
        self._run_spec = run_spec
        self._reporter = reporter
        self._stop = stop
        reporter.stops_on = {"diverged"}
        rows = read_rows(folder / "metrics.jsonl")
        by_steps = run_spec.runtime.is_deterministic
        self._players = {name: EvalPlayer(experiment, one, _cut_at(rows, name), by_steps) for name, one in envs.items()}
        main_env = next(iter(envs))
        self._player = self._players[main_env]
        self._follows_curriculum = bool(experiment.eval_envs()[main_env].env_parameters)
        self._metrics = Metrics(folder, tag_prefix="eval/")
        self._games = Games(run_spec, self._player, envs[main_env].takes_turns, folder, lambda: stop.reason)
        self._videos = EvalVideos(run_spec, self._metrics, folder, stop)
        specs = run_spec.policies.values()
        self._subscribers = {
            one.name: Subscriber(server, tables.candidates(one.name), one.blank_weights, policy=one.name)
            for one in specs
        }
        self._report_writers = {one.name: server.writer(tables.reports(one.name)) for one in specs}
        self._observers = {one.name: _observers(experiment, one, server, root) for one in specs}
        self._newest: dict[str, Publication] = {}
        self._pending: set[str] = set()  # The trained policies whose newest weights have no result yet.
        self._reports: dict[str, EvalReport] = {}
        self._actors = ActorCache()
        self._unseen_info = set(experiment.info_metrics)

    def step(self) -> bool:
        """Evaluates the policies that have new weights. Returns whether there were any."""
        if self._has_final_results:
            self._reporter.doing(Activity.FOR_SERVER)
            self.done = all(writer.flush(0) for writer in self._report_writers.values())
            return False
        if names := self.due_policies():
            self._evaluate(names)
            return True
        if missing := [name for name in self._run_spec.policies if name not in self._newest]:
            self._reporter.doing(Activity.FOR_WEIGHTS, tables.candidates(missing[0]))
        else:
            self._reporter.doing(Activity.IDLE_UNTIL_EVAL)
        return False

    def due_policies(self) -> list[str]:
        """Looks for new weights, and returns the policies that the next step will play."""
        self._pull()
        return [name for name in self._run_spec.trained if name in self._pending and self._is_ready(name)]

    def wait(self) -> None:
        """Waits briefly for new weights, or for the server to take the last reports."""
        if not self._has_final_results:
            time.sleep(_POLL_SECONDS)
            return
        for writer in self._report_writers.values():
            writer.flush(_POLL_SECONDS)

    def counters(self) -> dict[str, Any]:
        """Returns the env steps so far. Filmed steps count too, or a slow video would pass for a hung env."""
        return {"env_steps": sum(player.env_steps for player in self._players.values()) + self._videos.env_steps}

    def close(self, error: BaseException | None) -> None:
        """Closes the videos' env and the recordings."""
        self._videos.close()
        for observer in itertools.chain(*self._observers.values()):
            if isinstance(observer, Recorder):
                observer.close()

    @property
    def _has_final_results(self) -> bool:
        return not self._pending and self._are_final(self._run_spec.trained)

    def _are_final(self, names: Iterable[str]) -> bool:
        return all(name in self._newest and self._newest[name].final for name in names)

    def _pull(self) -> None:
        for name, subscriber in self._subscribers.items():
            publication = subscriber.poll()
            if not publication:
                continue
            clock = publication.clock
            previous = self._newest.get(name)
            if previous and previous.clock == clock:  # Published again, to a new server that may lack the result.
                if name not in self._pending and name in self._reports:
                    self._report_writers[name].write_bytes(messages.encode(self._reports[name]))
                continue
            if not previous or previous.clock.generation != clock.generation:
                self._metrics.rewind(name, publication.resumed_at, clock.generation)
            self._newest[name] = publication
            if name in self._run_spec.trained:
                self._pending.add(name)

    def _is_ready(self, name: str) -> bool:
        """Returns whether all that a policy plays with have weights. Final weights wait for the others' final ones."""
        lineups = [lineup.values() for lineup in self._run_spec.lineups if name in lineup.values()]
        partners = set(itertools.chain(*lineups))
        if not partners <= self._newest.keys():
            return False
        return not self._newest[name].final or self._are_final(partners & self._run_spec.trained.keys())

    def _evaluate(self, names: list[str]) -> None:
        """Plays, logs and reports these policies. Frozen policies get a row whenever they have played."""
        lead = self._newest[names[0]]
        for name in names:
            self._report(name, None)  # This tells the learner which weights are being played.
        set_parameters(lead.env_parameters)
        for player in self._players.values():
            player.reconsider_limit(lead.final)
        values = self._measure(names)
        # Before the results, since the last of those ends the run.
        self._videos.film_due(names, self._newest, self._player.limit)
        for name, found in values.items():
            publication = self._newest[name]
            result = summarize(found)
            if name in names:
                self._log(name, publication.clock, publication.final, result)
                self._report(name, result)
                self._pending.remove(name)
            elif name not in self._run_spec.trained:
                clock = dataclasses.replace(publication.clock, env_steps=lead.clock.env_steps)
                self._log(name, clock, lead.final, result)

    def _measure(self, names: list[str]) -> dict[str, Columns]:
        """Returns the metrics of each policy that plays with `names`, over all of its lineups."""
        values: dict[str, Columns] = collections.defaultdict(lambda: collections.defaultdict(list))
        for lineup in self._run_spec.lineups:
            if not set(names).isdisjoint(lineup.values()):
                for name, metric, column in self._measure_lineup(lineup, names):
                    values[name][metric] += column
        if self._games.opponents:
            for name in names:
                against_opponents = self._games.measure(name, self._newest)
                self._stop.check()
                values[name]["lineup_return_mean"] = values[name]["return_mean"]
                values[name].update(against_opponents)
        return values

    def _measure_lineup(self, lineup: Lineup, names: list[str]) -> Iterator[tuple[str, str, list[float]]]:
        """Plays a lineup in every eval env. Yields a policy, a metric, and its value in each episode."""
        agents = agents_by_policy(lineup)
        past = "+".join(name for name in agents if self._run_spec.policies[name].entry.kind == "past")
        for env, player in self._players.items():
            is_main = player is self._player
            episodes = self._play(lineup, player, is_observed=is_main)
            for name in agents:
                for metric, column in columns(episodes, agents[name]).items():
                    if is_main:
                        yield name, metric, column
                    if is_main and past and name in names and metric == "return_mean":
                        yield name, f"against/{past}/return_mean", column
                    if env:
                        yield name, f"envs/{env}/{metric}", column
        if finals := [name for name in agents if name in names and self._newest[name].final]:
            episodes = self._play(lineup, self._player, fresh=True)
            for name in finals:
                found = columns(episodes, agents[name])
                yield from ((name, f"fresh_{metric}", found[metric]) for metric in _FRESH_METRICS if metric in found)

    def _play(
        self, lineup: Lineup, player: EvalPlayer, is_observed: bool = False, fresh: bool = False
    ) -> list[Episode]:
        self._reporter.doing(Activity.EVALUATING)
        seats = greedy_seats(self._run_spec, lineup, self._newest, self._actors)
        if is_observed:
            named = zip(agents_by_policy(lineup), seats, strict=True)
            seats = [dataclasses.replace(seat, observers=self._observers[name]) for name, seat in named]
        episodes = player.play(seats, until=lambda: self._stop.reason, fresh=fresh)
        self._stop.check()
        return episodes

    def _log(self, name: str, clock: Clock, final: bool, result: dict[str, float]) -> None:
        """Writes a policy's row of metrics, and a line about it in the log."""
        row = result | {"version": clock.version, "generation": clock.generation, "final": final}
        row |= as_metrics(self._newest[name].env_parameters) | self._run_spec.experiment.limit_metrics
        self._metrics.write(name, clock, self._run_callback(name, clock, row) | row)
        line = f"{name} at {clock.env_steps:,} steps{' (final)' if final else ''}: "
        line += f"return {result['return_mean']:,.2f} ± {result['return_std']:,.2f}."
        if "cut_at" in result:
            line += f" {result['cut_share']:.0%} of episodes were cut at {result['cut_at']:,.0f} steps."
        experiment = self._run_spec.experiment
        for cost, limit in (experiment.constraints or {}).items():
            line += f" {cost}: {result.get(f'info/{cost}', 0.0):,.4g}, with a limit of {limit:,.4g}."
            if (experiment.eval_env or experiment.eval_env_arguments) and not result.get(f"info_share/{cost}"):
                raise ConfigError(f"Eval's env has not reported info[{cost!r}]. Have it give 0 where a step is free.")
        log.info(line)
        self._unseen_info = {key for key in self._unseen_info if not result.get(f"info_share/{key}")}
        while final and self._unseen_info:
            key = self._unseen_info.pop()
            log.warning(f"Experiment.info_metrics names {key!r}, but no episode of eval had such a key.")

    def _run_callback(self, name: str, clock: Clock, row: dict[str, float]) -> dict[str, float]:
        """Returns the numbers that `Experiment.eval_callback` adds to a row."""
        experiment = self._run_spec.experiment
        if not experiment.eval_callback or name not in self._run_spec.trained:
            return {}
        known = {"policy": name, "env_steps": clock.env_steps, "train_steps": clock.train_steps}
        networks = self._run_spec.policies[name].policy
        self._reporter.doing(Activity.IN_CALLBACK)
        try:
            weights = self._newest[name].weights
            policy = TrainedPolicy(networks, weights, lambda: contextlib.nullcontext(experiment.wrappers))
            extra = experiment.eval_callback(policy, known | row)
            extra = {str(key): value for key, value in (extra or {}).items() if key not in (*known, "time")}
            return {key: float(np.asarray(value).item()) for key, value in extra.items() if _is_scalar(value)}
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ConfigError(
                f"Experiment.eval_callback failed: {cause}. Correct it, and start the run again to resume."
            ) from error

    def _report(self, name: str, result: dict[str, float] | None) -> None:
        """Sends the learner the result of a policy's newest weights."""
        publication = self._newest[name]
        parameters = publication.env_parameters if self._follows_curriculum else None
        limit = 0 if self._run_spec.experiment.eval_max_episode_steps else self._player.limit
        report = EvalReport(publication.clock.generation, publication.clock.version, result, parameters, limit)
        self._reports[name] = report
        self._report_writers[name].write_bytes(messages.encode(report))


def _observers(experiment: Experiment, spec: PolicySpec, server: Tables, root: Path) -> list[Any]:
    """Returns the observers of a policy's usual episodes in the main env: a recorder, and one for held-out items."""
    observers: list[Any] = [Recorder(root, spec, "eval")] if "eval" in experiment.record else []
    if experiment.held_out_steps and spec.entry.trains:
        observers.append(held_out_observer(server, spec.name, spec.replay.holding_out(experiment.held_out_steps)))
    return observers


def _cut_at(rows: list[dict[str, Any]], env: str) -> int:
    """Returns where the latest of these evals cut episodes of an eval env, or 0 if none did."""
    key = f"envs/{env}/cut_at" if env else "cut_at"
    return next((int(row[key]) for row in reversed(rows) if key in row), 0)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | tuple) and np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf"
