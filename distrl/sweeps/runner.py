"""`distrl.sweep`, and what runs a sweep's trials, several at a time."""

import bdb
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import signal
import statistics
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from distrl.config import run_settings
from distrl.config.build import RunSettings
from distrl.config.earlier_defaults import is_earlier_run, restoring_defaults
from distrl.config.history import flat_settings
from distrl.config.run_settings import call_digest
from distrl.core import scripts
from distrl.core.algorithm import Algorithm
from distrl.core.errors import (
    ConfigError,
    Diverged,
    Interrupted,
    OtherSetup,
    RunError,
    as_run_error,
    did_you_mean,
    trace_of,
)
from distrl.core.experiment import Runtime
from distrl.core.settings import Count, Settings, is_number
from distrl.launch import folders
from distrl.launch.api import folder_of, setup_of
from distrl.launch.callbacks import Callback
from distrl.launch.start import run_setup
from distrl.monitoring.metrics import read_returns
from distrl.population.policies import Policies
from distrl.sweeps import results
from distrl.sweeps.space import MakeSetup, Space, Values, check_trials, checked_space, corners, with_values
from distrl.sweeps.study import Outcome, Study, import_optuna, number_of, scores_of
from distrl.system.machine import memory, usable_cores
from distrl.system.process import say
from distrl.system.stop import Stop, passing_on_sigterm

if TYPE_CHECKING:
    from distrl.launch.children import Preloaded

_RUN_BYTES = 1_500_000_000
_UNPRUNED_SHARE = 0.25  # The share of a run in which it is never pruned.
_SEED = "Experiment.seed"
_ADD_FIELDS = {"info_metrics", "eval_callback", "env", "eval_env", "population"}  # Settings that add to eval's rows.


@dataclasses.dataclass(frozen=True)
class Sweep(Settings):
    """The arguments of `distrl.sweep` that are no run's."""

    seeds: Count = 1
    trials: Count | None = None
    jobs: Count | None = None
    prune: bool | None = None
    metric: str = "return_mean"
    storage: str | None = None
    num_collectors: Count = 1
    num_learners: Count = 1


def sweep(
    env: str | Callable[..., Any],
    algorithm: Algorithm,
    *,
    vary: Mapping[str, Any] | None = None,
    seeds: int = 1,
    trials: int | None = None,
    jobs: int | None = None,
    prune: bool | None = None,
    metric: str = "return_mean",
    storage: str | None = None,
    root_dir: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    seed: int = 0,
    num_collectors: int = 1,
    num_learners: int = 1,
    runtime: Runtime | None = None,
    policies: Policies | None = None,
    **experiment: Any,
) -> list[dict[str, Any]]:
    """Trains with many settings, and returns the rows of `results.csv`, best first. The same call resumes.

    The other arguments are those of `distrl.train`.

    Args:
        vary: By setting, such as `"PPO.gamma"`: a list, or `"uniform(LOW, HIGH)"` or `"log(LOW, HIGH)"`.
            None makes one trial, which runs on each of the `seeds`.
        seeds: Runs in each trial, with seeds that count up from `seed`.
        trials: How many to search through. None takes the whole grid, or 20 if there is a range.
        jobs: Runs at a time. None takes as many as the cores and the memory allow.
        prune: End the trials whose evals fall below the median. None does so in a search, and not in a grid.
        metric: The field of the final eval's row to maximise.
        storage: The URL of an Optuna database, through which several machines share the sweep.

    Raises:
        ConfigError: Some trial's settings cannot be used, no trial has the `metric`, or the folder holds
            another sweep.
        RunError: No trial has finished.
        KeyboardInterrupt: After Ctrl-C, once the runs have saved.
    """
    scripts.halt_if_imported()
    if "callbacks" in experiment:
        raise ConfigError("distrl.sweep takes no callbacks. Leave them out; a trial's rows are in its folder.")
    setup = setup_of(env, algorithm, steps, seed, runtime, policies, experiment, root_dir)
    settings = Sweep(seeds, trials, jobs, prune, metric, storage, num_collectors, num_learners)
    space = checked_space({} if vary is None else vary)
    root = folder_of(setup, root_dir, space)
    runner = Runner(settings, space, functools.partial(with_values, setup), root, call_digest(setup, space))
    try:
        with passing_on_sigterm():
            return runner.run()
    except Interrupted as error:
        if error.exit_code == 128 + signal.SIGINT:
            signal.raise_signal(signal.SIGINT)
        raise


class SweepContext(NamedTuple):
    """What the runs of a sweep share."""

    stop: Stop
    preloaded: "Preloaded | None"


class _Untrained(RunError):
    """A run has ended without an update, and would do so again."""


class _OverLimits(RunError):
    """A run has ended with a policy that breaks its constraints, so its return does not count."""


class _Pruning(Callback):
    """Reports each eval to Optuna, and finishes the run if Optuna says to prune it."""

    _may_set_parameters = False

    def __init__(self, trial: Any, metric: str, setup: RunSettings) -> None:
        self.has_pruned = False
        self._trial = trial
        self._metric = metric
        self._experiment = setup.experiment

    def on_eval(self, row: dict[str, Any]) -> bool:
        steps = row["env_steps"]
        total = self._experiment.max_env_steps or 0
        if is_number(row.get(self._metric)) and not row.get("final") and steps > _UNPRUNED_SHARE * total:
            self._trial.report(row[self._metric], steps // self._experiment.eval_period)
            self.has_pruned |= self._trial.should_prune()
        return self.has_pruned


def _open_study(sweep: Sweep, space: Space, make_setup: MakeSetup, root: Path) -> tuple[Study, MakeSetup]:
    """Returns the study, and what makes its trials' settings. One from an earlier release keeps that one's defaults."""
    varied = {key.rpartition(".")[2] for key in space}

    def make_earlier(values: Values) -> RunSettings:
        return restoring_defaults(make_setup(values), lambda one: one.parameter not in varied)

    def opened(make: MakeSetup) -> Study:
        first = make(next(corners(space)))
        settings = flat_settings(first.config.bindings.values(), with_helpers=True)
        about = {key: text for key, text in settings.items() if not key.startswith("Runtime.") and key not in space}
        about |= {"seeds": str(sweep.seeds), "metric": sweep.metric}
        return Study(root, sweep.storage, space, sweep.trials, about, first.experiment.seed)

    try:
        return opened(make_setup), make_earlier if any(map(is_earlier_run, root.glob("trial-*/seed-*"))) else make_setup
    except OtherSetup:
        with contextlib.suppress(ConfigError):
            return opened(make_earlier), make_earlier
        raise


class Runner:
    """Runs a sweep, once it has checked every trial's settings. `call` marks a default folder as this sweep's."""

    def __init__(self, sweep: Sweep, space: Space, make_setup: MakeSetup, root: Path, call: str | None = None) -> None:
        if not space and sweep.seeds == 1:
            raise ConfigError(
                "There is nothing to vary. Give a setting its values, as in --vary='PPO.gamma=[0.9, 0.99]', "
                "or ask for several seeds."
            )
        import_optuna()
        results.require_plots()
        if (root / "config.gin").exists():
            raise ConfigError(f"{root} holds a single run. Give the sweep another --root_dir.")
        check_trials(space, make_setup)
        self._sweep = sweep
        self._root = root
        self._first = make_setup(next(corners(space)))
        self._in_one_process = self._first.runtime.one_process
        if self._in_one_process and (sweep.jobs or 1) > 1:
            raise ConfigError(
                f"jobs is {sweep.jobs}, but Runtime.one_process takes one run at a time. Leave it out, and start the "
                "same sweep in several processes."
            )
        self._gin_lock = threading.Lock()  # Gin's state is global.
        self._study, self._make_setup = _open_study(sweep, space, make_setup, root)
        self._prunes = not self._study.is_grid if sweep.prune is None else sweep.prune
        self._fields: dict[str, None] = {}  # Those that eval's rows have had, in any run of this call.
        self._may_gain_metric = _may_gain(sweep.metric, self._first, space)
        if call:
            folders.mark(root, call)

    def run(self) -> list[dict[str, Any]]:
        """Returns the rows of `results.csv`. Raises `Interrupted` once the runs have saved and those are written."""
        sweep, study = self._sweep, self._study
        stop = Stop()
        by_cores = usable_cores() // (sweep.num_collectors + sweep.num_learners - 1)
        runs_at_once = 1 if self._in_one_process else sweep.jobs or max(1, min(by_cores, memory().free // _RUN_BYTES))
        jobs = min(runs_at_once, study.size)
        seeds_at_once = 1 if self._prunes else min(runs_at_once // jobs, sweep.seeds)
        size = f"{study.size} trial{'s' * (study.size > 1)} of {sweep.seeds} seed{'s' * (sweep.seeds > 1)}"
        say(f"Sweeping {size}, {jobs * seeds_at_once} at a time, in {self._root}.")
        with contextlib.ExitStack() as stack:
            stack.callback(stop.on_signals())
            if self._in_one_process:
                self._work(SweepContext(stop, None), seeds_at_once)
            else:
                shared = SweepContext(stop, stack.enter_context(contextlib.closing(self._fork_server(stop))))
                with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
                    for job in [pool.submit(self._work, shared, seeds_at_once) for _ in range(jobs)]:
                        job.result()
        rows = results.write(self._root, study, sweep.metric, lambda values: self._setup(values, 0).config.text())
        stop.check()
        outcomes = [row["status"] for row in rows]
        if failed := outcomes.count(Outcome.FAILED):
            say(f"{failed} of the {len(rows)} trials failed, and the ranking lacks them. The same command tries again.")
        if {*results.RANKED, Outcome.UNFINISHED}.isdisjoint(map(Outcome, outcomes)):  # Other machines may be at work.
            if Outcome.NO_METRIC in outcomes:
                raise self._no_such_metric()
            raise RunError(f"No trial has finished. {self._root / 'results.csv'} says why.")
        return rows

    def _fork_server(self, stop: Stop) -> "Preloaded":
        # The imports are late, since they need Linux.
        from distrl.engine import python as engine
        from distrl.launch.children import Preloaded

        engine.ensure(say, stop.check)
        return Preloaded(run_settings.pack(self._first).modules, for_sweep=True)

    def _setup(self, values: Values, seed: int) -> RunSettings:
        """Returns the settings of one trial's `seed`-th run."""
        with self._gin_lock:
            return self._make_setup(values | {_SEED: self._first.experiment.seed + seed})

    def _work(self, shared: SweepContext, seeds_at_once: int) -> None:
        """Runs one trial after another, until none is left. An error stops the whole sweep."""
        try:
            while not shared.stop.reason:
                with self._study.claimed() as trial:
                    if not trial:
                        return
                    self._run_trial(trial, shared, seeds_at_once)
        except RunError as error:
            shared.stop.request(error)
        except Exception as error:  # The storage has gone. The other jobs must not go on for hours before that shows.
            if isinstance(error, bdb.BdbQuit):
                raise
            shared.stop.request(RunError(f"The sweep cannot go on: {type(error).__name__}: {error}"))

    def _run_trial(self, trial: Any, shared: SweepContext, seeds_at_once: int) -> None:
        """Runs a trial's seeds, and stores and reports its outcome."""
        name = f"Trial {number_of(trial)}"
        words = ", ".join(f"{key} = {results.shown(value)}" for key, value in trial.params.items())
        say(f"{name} starts{' again' * (number_of(trial) != trial.number)}: {words or 'the settings as given'}.")
        try:
            outcome = self._run_seeds(trial, shared, seeds_at_once)
        except RunError as error:
            shared.stop.check()
            outcomes = {Diverged: Outcome.DIVERGED, _Untrained: Outcome.UNTRAINED, _OverLimits: Outcome.OVER_LIMITS}
            outcome = outcomes.get(type(error), Outcome.FAILED)
            trial.set_user_attr("error", str(error).partition("\n")[0])
        scores = scores_of(trial)
        self._study.tell(trial, outcome, statistics.mean(scores) if outcome is Outcome.FINISHED else None)
        details = trial.user_attrs.get("error") or ", ".join(f"{score:.4g}" for score in scores)
        say(f"{name} {outcome.value}: {details or f'its final eval has no {self._sweep.metric}.'}")

    def _run_seeds(self, trial: Any, shared: SweepContext, at_once: int) -> Outcome:
        """Runs the seeds that have no score yet. Only the first may be pruned, so that luck selects no others."""
        values = self._study.values(trial)
        scores = list(trial.user_attrs["scores"]) if scores_of(trial) else []  # With none, the metric may have changed.
        pruning = _Pruning(trial, self._sweep.metric, self._setup(values, 0))

        def run_seed(seed: int) -> float | None:
            shared.stop.check()
            callbacks = [pruning] if self._prunes and not seed else []
            return self._run_one(self._setup(values, seed), self._study.folder(trial), callbacks, shared)

        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            seeds = range(len(scores), self._sweep.seeds)
            # The pool would start the next seed even after a failure, or after pruning.
            for score in map(run_seed, seeds) if at_once == 1 else pool.map(run_seed, seeds):
                scores.append(score)
                trial.set_user_attr("scores", scores)
                if pruning.has_pruned:
                    return Outcome.PRUNED
        if None not in scores:
            return Outcome.FINISHED
        return Outcome.PARTIAL if scores_of(trial) else Outcome.NO_METRIC

    def _run_one(
        self, setup: RunSettings, folder: Path, callbacks: list[_Pruning], shared: SweepContext
    ) -> float | None:
        """Trains one seed, and returns its score. It stops the sweep if no trial can have the metric."""
        sweep = self._sweep
        root = folder / f"seed-{setup.experiment.seed}"
        summary = root / "summary.json"
        try:
            run_setup(setup, root, sweep.num_collectors, sweep.num_learners, callbacks, *shared)
        except ConfigError as error:
            if summary.exists() and json.loads(summary.read_text())["status"] == "untrained":
                raise _Untrained(str(error)) from None
            raise
        except Exception as error:
            if isinstance(error, RunError | bdb.BdbQuit) or not self._in_one_process:
                raise
            say(trace_of(error))  # The user's code has failed in this process, which must not stop the other trials.
            raise as_run_error(error) from error
        rows = read_returns(root, setup.experiment.has_eval)
        self._fields |= dict.fromkeys(name for row in rows for name, value in row.items() if is_number(value))
        if rows and not (self._may_gain_metric or sweep.metric in self._fields or self._has_scores()):
            shared.stop.request(self._no_such_metric())
            shared.stop.check()
        result = json.loads(summary.read_text())
        if result.get("keeps_limits") is False and not any(one.has_pruned for one in callbacks):
            raise _OverLimits(f"seed {setup.experiment.seed} ends with the costs {result['costs']}.")
        return _score(result, rows, sweep.metric)

    def _has_scores(self) -> bool:
        return any(map(scores_of, self._study.trials()))

    def _no_such_metric(self) -> ConfigError:
        metric = self._sweep.metric
        others = [name for name in self._fields if name != metric]
        hint = did_you_mean(metric, others) or (f" Its rows have {', '.join(others)}." if others else "")
        return ConfigError(
            f"No trial's final eval has {metric!r}.{hint} With another metric, the same command keeps the runs so far."
        )


def _may_gain(metric: str, setup: RunSettings, space: Space) -> bool:
    """Returns whether one trial may have `metric` though another lacks it. If not, one run shows a misspelling."""
    experiment = setup.experiment
    name = metric.rpartition("/")[2]
    is_from_info = any(metric.endswith(f"info/{key}") for key in experiment.info_reductions) or name == "success_rate"
    fields_vary = any(key.rpartition(".")[2] in _ADD_FIELDS for key in space)
    return is_from_info or fields_vary or bool(experiment.eval_callback)


def _score(summary: dict[str, Any], rows: list[dict[str, Any]], metric: str) -> float | None:
    """Returns the final eval's value, if it has one. Of several policies, the best one's, as in the summary."""
    if metric == "return_mean" and summary[metric] is not None:
        return float(summary[metric])
    # An earlier eval was of other weights. But a row of the collectors covers only the few episodes since the last.
    rows = [row for row in rows if metric in row or not row.get("from_collectors")]
    last = {row["policy"]: row.get(metric) for row in rows if row["policy"] in summary["policies"]}
    return max((float(value) for value in last.values() if value is not None and is_number(value)), default=None)
