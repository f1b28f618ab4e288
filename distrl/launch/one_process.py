"""Runs all of a run's roles by turns in the caller's process, on tables in memory, for `Runtime.one_process`."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from distrl.backends import current_backend, use_backend
from distrl.backends.workers import WorkerPlace
from distrl.config import limits
from distrl.config.build import RunSettings, run_spec_for, run_spec_without_env
from distrl.config.env_description import EnvDescription
from distrl.config.gin.resolve import checked, own_gin_state
from distrl.config.python import changes
from distrl.config.run_settings import bind, call_digest
from distrl.config.run_spec import RunSpec
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, Interrupted
from distrl.core.lazy import is_whole_install, torch
from distrl.core.settings import name_of
from distrl.envs.batch import Envs
from distrl.envs.instance import EnvInstance, instances_in
from distrl.envs.parameters import set_parameters
from distrl.envs.wrappers.seeding import OwnGenerators
from distrl.launch import folders
from distrl.launch.callbacks import Callback, Callbacks
from distrl.launch.local.display import Display, open_display
from distrl.monitoring import metrics, prometheus, resources
from distrl.monitoring.link import registration_of
from distrl.monitoring.reporter import Activity, Reporter, Status
from distrl.monitoring.sinks import delivering
from distrl.monitoring.status import StatusTracker
from distrl.replay.memory import MemoryTables
from distrl.replay.tables import Tables
from distrl.roles.collect.collector import Collector
from distrl.roles.envs import announce, open_collector_envs, open_eval_envs
from distrl.roles.evaluate.evaluator import Evaluator
from distrl.roles.replay import experience
from distrl.roles.runner import Role, take_turns
from distrl.roles.train.learner import Learner, Stage
from distrl.system import files
from distrl.system.libraries import set_library_defaults
from distrl.system.machine import usable_cores
from distrl.system.stop import Stop, stop_if_a_thread_fails
from distrl.system.waits import WaitTimer

_STATUS_SECONDS = 0.5
_EPISODES_BETWEEN_EVALS = 2  # In each env that eval shares. Otherwise training would see only the starts of episodes.


def run_in_one_process(
    setup: RunSettings, root: Path, num_collectors: int, callbacks: Sequence[Callback], sweep: Stop | None
) -> None:
    """Trains, and raises the reason if training does not finish. An error of the user's code stays what it is."""
    calls = Callbacks(callbacks, setup.experiment, root)
    call = call_digest(setup)
    stop = _StopInCaller()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_borrowing_process(setup, stop))
        if not setup.is_from_python:
            stack.enter_context(own_gin_state())
            statements = setup.config.statements()
            stack.enter_context(changes.installed(changes.recorded(statements)))
            setup = bind(checked(statements))
        stack.enter_context(folders.claiming(root, setup, call))
        display = stack.enter_context(open_display(setup.experiment, root, in_log=bool(sweep), as_lines=True))
        stack.enter_context(_logging_to(root / "logs" / "run.log", display))
        call_back = stack.enter_context(calls.in_turn())
        start_trackers = stack.enter_context(_trackers(setup, root, display))
        stack.callback(metrics.write_backlog)
        stack.enter_context(delivering(setup.runtime.metrics_sinks))
        run = _Run(setup, root, stop, stack)
        run.make_roles(num_collectors)
        display.announce({name: name_of(spec.algorithm) for name, spec in run.run_spec.trained.items()}, None)
        calls.connect(run.tables, run.run_spec.trained)
        start_trackers()
        record_start = stack.enter_context(folders.recording_the_start(root, call))
        timer = WaitTimer(first=0.0, every=_STATUS_SECONDS)

        def after_each_turn() -> bool:
            call_back()
            if sweep:
                sweep.check()
            if run.learner.stage is not Stage.OPENING and timer.is_due():
                record_start()
                display.show(run.status(), [(name, None) for name in run.reporters])
            return run.learner.done

        try:
            take_turns(run.roles, after_each_turn, stop)
        except Interrupted as error:
            if sweep:  # The signal was meant for all of it.
                sweep.request(error)
            raise


class _StopInCaller(Stop):
    """A `Stop` that never ends the process, which may be a notebook's."""

    def exit_now(self, signal_number: int) -> None:
        raise KeyboardInterrupt


class _Reporter(Reporter):
    """The `Reporter` of a role of this `kind`. With a `meter`, it also reports what the whole process uses."""

    def __init__(
        self, kind: Literal["collect", "train", "eval"], status: Callable[[], Status], meter: resources.Meter | None
    ) -> None:
        super().__init__(status)
        self.kind = kind
        self._meter = meter
        self._reported: resources.Usage | None = None

    def take_resources(self) -> dict[str, float]:
        if not self._meter or self._meter.latest is self._reported:
            return {}
        self._reported = self._meter.latest
        return resources.by_role([(self.kind, self._reported)])


class _Run:
    """A run's envs, tables and roles. `stack` closes them."""

    run_spec: RunSpec
    tables: Tables
    learner: Learner

    def __init__(self, setup: RunSettings, root: Path, stop: Stop, stack: contextlib.ExitStack) -> None:
        self.roles: list[Role] = []  # In the order of their turns.
        self.reporters: dict[str, _Reporter] = {}
        self._setup = setup
        self._root = root
        self._stop = stop
        self._stack = stack

    def make_roles(self, num_collectors: int) -> None:
        """Makes the envs, then the tables, and then the roles."""
        setup, root, stop, stack = self._setup, self._root, self._stop, self._stack
        experiment, runtime = setup.experiment, setup.runtime
        tasks = range(0 if experiment.is_offline else num_collectors)
        batches = [stack.enter_context(open_collector_envs(setup, task, stop)) for task in tasks]
        if batches:
            self.run_spec = announce(run_spec_for(setup, batches[0][0]), batches[0])
        elif not experiment.has_eval:
            self.run_spec = run_spec_without_env(setup, EnvDescription.of_dataset(experiment, setup.config))
        generators = OwnGenerators()
        shares_envs = bool(batches) and isinstance(experiment.env, EnvInstance) and not experiment.eval_env
        eval_envs = {"": batches[0][0]} if shares_envs and experiment.has_eval else {}
        if experiment.has_eval and not shares_envs:
            with generators.in_use():
                eval_spec, eval_envs = stack.enter_context(open_eval_envs(setup, stop))
            self.run_spec = _joined(self.run_spec, eval_spec) if batches else eval_spec
        if eval_envs and shares_envs and runtime.video_period:
            raise ConfigError("An env instance cannot be filmed. Set Runtime.video_period to None.")
        _refuse_reuse([*(one for own in batches for one in own), *(() if shares_envs else eval_envs.values())])

        run_spec = self.run_spec
        trained = list(run_spec.trained)
        limits.check_learner(run_spec, trained)
        self._open_tables()
        meter = stack.enter_context(resources.Meter(runtime.resource_seconds, uses_gpu=True).running())
        reporter = self.reporters["train"] = _Reporter("train", self.status, meter)
        if runtime.inference_device == "gpu":
            current_backend().act_on_gpu()
        reporter.device = current_backend().take_devices(runtime, WorkerPlace())
        for name in trained:
            stack.enter_context(files.exclusive(root / "train", "learner", f".lock-{name}"))
        self.learner = Learner(run_spec, trained, [self.tables], root, reporter)
        self.roles.append(self.learner)
        collectors = [
            Collector(run_spec, own, [self.tables], task, root, self._reporter(f"collect-{task}", "collect"), stop)
            for task, own in enumerate(batches)
        ]
        self.roles += collectors
        if eval_envs:
            stack.enter_context(files.exclusive(root / "eval", "distrl-eval"))
            evaluator = Evaluator(run_spec, eval_envs, self.tables, root, self._reporter("eval", "eval"), stop)
            self.roles.append(_EvalTurn(evaluator, generators, collectors[0] if shares_envs else None, reporter))
        for role, reporter in zip(self.roles, self.reporters.values(), strict=True):
            reporter.counters = role.counters
        self.learner.fit_to(self.status())

    def status(self) -> Status:
        """Returns the run's status, as a server would."""
        now = time.monotonic()
        for name, reporter in self.reporters.items():
            self._tracker.hear(reporter.heartbeat(reporter.kind, name), now)
        return self._tracker.status(self.tables.info(), now)

    def _reporter(self, name: str, kind: Literal["collect", "eval"]) -> Reporter:
        self.reporters[name] = _Reporter(kind, self.status, None)
        return self.reporters[name]

    def _open_tables(self) -> None:
        run_spec, root, stack = self.run_spec, self._root, self._stack
        specs = {name: spec.replay for name, spec in run_spec.trained.items()}
        tracker = self._tracker = StatusTracker(specs, run_spec.experiment.max_env_steps)

        def open_tables(*arguments: Any) -> contextlib.AbstractContextManager[Tables]:
            return contextlib.closing(MemoryTables(*arguments, seed=run_spec.experiment.seed))  # type: ignore[misc]

        def outcome() -> str | None:
            return self.reporters["train"].outcome if self.reporters else None

        stack.enter_context(files.exclusive(root / "replay", "distrl-replay"))
        registration = registration_of(run_spec, root, {})
        self.tables = stack.enter_context(experience.holding(registration, open_tables, root, self._stop, outcome))
        samples = lambda: prometheus.of_server(tracker.latest)  # noqa: E731
        stack.enter_context(prometheus.serving(run_spec.runtime, "train", "train", samples))


class _EvalTurn:
    """Gives an evaluator its turn, so that it disturbs no other role. It may share the envs of a `collector`."""

    def __init__(
        self, evaluator: Evaluator, generators: OwnGenerators, collector: Collector | None, learner: Reporter
    ) -> None:
        self.wait = evaluator.wait
        self.counters = evaluator.counters
        self.close = evaluator.close
        self._evaluator = evaluator
        self._generators = generators
        self._group = collector.groups[0] if collector else None
        self._learner = learner

    @property
    def done(self) -> bool:
        return self._evaluator.done

    def step(self) -> bool:
        group = self._group
        is_awaited = self._learner.activity == Activity.FOR_EVAL
        if group and group.env_steps and group.episodes_per_env < _EPISODES_BETWEEN_EVALS and not is_awaited:
            return False
        if not self._evaluator.due_policies():
            return self._evaluator.step()
        if group:
            group.lend_envs()
        with self._generators.in_use():
            return self._evaluator.step()


def _joined(run_spec: RunSpec, eval_spec: RunSpec) -> RunSpec:
    """Returns the collectors' run spec, unless eval's env has other spaces."""
    if found := differences(eval_spec.flat_spaces(), run_spec.flat_spaces()):
        words = in_words(found, "in the collectors' env")
        raise ConfigError(f"Experiment.eval_env has other spaces: {words}. Give both the same.")
    return run_spec


def _refuse_reuse(batches: Sequence[Envs]) -> None:
    """Refuses an env that two batches would step, each as if it were its own."""
    origins = [origin for batch in batches for origin in batch.origins]
    if len(set(origins)) < len(origins):
        raise ConfigError(
            "Several collectors, lineups or evals would step the same env. Pass a function that makes a new one in "
            "each call. For an env that exists only once, pass distrl.train the instance itself, with one collector."
        )


@contextlib.contextmanager
def _borrowing_process(setup: RunSettings, stop: Stop) -> Iterator[None]:
    """Prepares the caller's process for training, and afterwards undoes that as far as the libraries allow."""
    runtime = setup.runtime
    if setup.backend == "tensorflow" and not is_whole_install():
        raise ConfigError(
            "Runtime.one_process trains in this Python, and distrl's light install has no TensorFlow here. "
            "Set Runtime.backend to 'torch'."
        )
    limits.check_counts(setup.experiment)
    with contextlib.ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(use_backend, use_backend(setup.backend))
        if setup.backend == "torch":
            stack.callback(torch.set_flush_denormal, False)
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(runtime.learner_threads or usable_cores())
        else:
            set_library_defaults()
            os.environ["TF_NUM_INTRAOP_THREADS"] = str(runtime.learner_threads or usable_cores())
        if setup.experiment.env_parameters:
            stack.callback(set_parameters, {})
        for instance in instances_in(setup.experiment):
            stack.enter_context(instance.borrowed())
        stack.callback(setattr, threading, "excepthook", threading.excepthook)
        stop_if_a_thread_fails(stop)
        stack.callback(stop.on_signals())
        yield


def _restore_environment(before: dict[str, str]) -> None:
    """Removes the variables that have been set for the run. The caller's later child processes would inherit them."""
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


class _ShowsWarnings(logging.Handler):
    """Shows each warning once."""

    def __init__(self, display: Display) -> None:
        super().__init__(logging.WARNING)
        self._display = display
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._shown:
            self._shown.add(text)
            self._display.say(text[:1].upper() + text[1:])


@contextlib.contextmanager
def _logging_to(path: Path, display: Display) -> Iterator[None]:
    """Sends distrl's log to a file during the block, and its warnings to the display too."""
    logger = logging.getLogger("distrl")
    before = logger.handlers, logger.propagate, logger.level
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname).1s %(message)s", "%H:%M:%S"))
    logger.handlers, logger.propagate = [file, _ShowsWarnings(display)], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)
        with contextlib.suppress(OSError):  # On a full disk, there is a better error to tell.
            file.close()


@contextlib.contextmanager
def _trackers(setup: RunSettings, root: Path, display: Display) -> Iterator[Callable[[], None]]:
    """Yields a function that starts the run's trackers, and waits for them at the end."""
    if not (setup.runtime.wandb_project or setup.runtime.mlflow_experiment):
        yield lambda: None
        return
    from distrl.launch.trackers import Trackers  # Late, since child processes need Linux or macOS.

    trackers = Trackers(setup.runtime, root)
    try:
        yield trackers.start
    finally:
        trackers.finish(display.say)
