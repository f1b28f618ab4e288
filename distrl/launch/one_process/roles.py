"""Makes a run's envs, tables and roles, all in this process."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from distrl.backends import current_backend
from distrl.backends.workers import WorkerPlace
from distrl.config import limits
from distrl.config.build import RunSettings, run_spec_for, run_spec_without_env
from distrl.config.env_description import EnvDescription
from distrl.config.run_spec import RunSpec
from distrl.core.compare import differences
from distrl.core.errors import ConfigError
from distrl.envs.batch import Envs
from distrl.envs.instance import EnvInstance
from distrl.envs.wrappers.seeding import OwnGenerators
from distrl.monitoring import prometheus, resources
from distrl.monitoring.link import refuse_other_eval_spaces, registration_of
from distrl.monitoring.reporter import Activity, Reporter, Status
from distrl.monitoring.status import StatusTracker
from distrl.replay.memory import MemoryTables
from distrl.replay.registration import TableSpec
from distrl.replay.reverb.checkpoints import RestorePoint
from distrl.replay.tables import Tables
from distrl.roles.collect.collector import Collector, EnvGroup
from distrl.roles.envs import announce, open_collector_envs, open_eval_envs
from distrl.roles.evaluate.evaluator import Evaluator
from distrl.roles.replay import experience
from distrl.roles.runner import Role
from distrl.roles.train.learner import Learner
from distrl.roles.train.run_folder import locking_policies
from distrl.system import files
from distrl.system.stop import Stop

_EPISODES_BETWEEN_EVALS = 2  # In each env that eval shares. Otherwise training would see only the starts of episodes.

Kind = Literal["collect", "train", "eval"]


class Roles:
    """A run's roles, and the tables between them. `stack` closes the tables and the envs.

    Attributes:
        in_turn: The roles, in the order of their turns.
        reporters: Theirs, by name.
    """

    def __init__(
        self, setup: RunSettings, num_collectors: int, root: Path, stop: Stop, stack: contextlib.ExitStack
    ) -> None:
        generators = OwnGenerators()
        envs = _open_envs(setup, num_collectors, generators, stop, stack)
        run_spec = self.run_spec = envs.run_spec
        runtime = run_spec.runtime
        trained = list(run_spec.trained)
        limits.check_learner(run_spec, trained)
        self.in_turn: list[Role] = []
        self.reporters: dict[str, _Reporter] = {}
        specs = {name: spec.replay for name, spec in run_spec.trained.items()}
        self._tracker = StatusTracker(specs, run_spec.experiment.max_env_steps)

        meter = stack.enter_context(resources.Meter(runtime.resource_seconds, uses_gpu=True).running())
        of_learner = _Reporter("train", self.status, meter)
        self.tables = stack.enter_context(_open_tables(run_spec, root, stop, of_learner))
        stack.enter_context(
            prometheus.serving(runtime, "train", "train", lambda: prometheus.of_server(self._tracker.latest))
        )

        if runtime.inference_device == "gpu":
            current_backend().act_on_gpu()
        backend = current_backend()
        of_learner.device = backend.take_devices(runtime, WorkerPlace())
        # The caller may go on to check an algorithm, which needs float32.
        stack.callback(backend.use_devices, dataclasses.replace(backend.devices, mixed=False))
        stack.enter_context(locking_policies(root, trained))
        self.learner = Learner(run_spec, trained, [self.tables], root, of_learner)
        self._add("train", self.learner, of_learner)

        lender = None
        for task, batches in enumerate(envs.of_collectors):
            reporter = _Reporter("collect", self.status)
            collector = Collector(run_spec, batches, [self.tables], task, root, reporter, stop)
            self._add(f"collect-{task}", collector, reporter)
            lender = collector.groups[0] if envs.are_shared else None
        if envs.of_eval:
            stack.enter_context(files.exclusive(root / "eval", "distrl-eval"))
            reporter = _Reporter("eval", self.status)
            evaluator = Evaluator(run_spec, envs.of_eval, self.tables, root, reporter, stop)
            self._add("eval", _EvalTurn(evaluator, generators, lender, of_learner), reporter)
        self.learner.fit_to(self.status())

    def status(self) -> Status:
        """Returns the run's status, as a server would."""
        now = time.monotonic()
        for name, reporter in self.reporters.items():
            self._tracker.hear(reporter.heartbeat(reporter.kind, name), now)
        return self._tracker.status(self.tables.info(), now)

    def _add(self, name: str, role: Role, reporter: "_Reporter") -> None:
        reporter.counters = role.counters
        self.reporters[name] = reporter
        self.in_turn.append(role)


class _RunEnvs(NamedTuple):
    """A run's batches of envs, and the run spec that follows from their spaces."""

    run_spec: RunSpec
    of_collectors: list[list[Envs]]  # For each, one batch for each lineup.
    of_eval: dict[str, Envs]
    are_shared: bool = False  # Whether eval's are the collector's.


def _open_envs(
    setup: RunSettings, num_collectors: int, of_eval: OwnGenerators, stop: Stop, stack: contextlib.ExitStack
) -> _RunEnvs:
    experiment = setup.experiment

    def open_eval() -> tuple[RunSpec, dict[str, Envs]]:
        with of_eval.in_use():
            return stack.enter_context(open_eval_envs(setup, stop))

    if not experiment.has_envs:
        return _RunEnvs(run_spec_without_env(setup, EnvDescription.of_dataset(experiment, setup.config)), [], {})
    if experiment.is_offline:
        run_spec, eval_envs = open_eval()
        return _RunEnvs(run_spec, [], eval_envs)

    collected = [stack.enter_context(open_collector_envs(setup, task, stop)) for task in range(num_collectors)]
    batches = [batch for own in collected for batch in own]
    _refuse_reuse(batches)
    run_spec = announce(run_spec_for(setup, batches[0]), collected[0])
    if not experiment.has_eval:
        return _RunEnvs(run_spec, collected, {})
    if isinstance(experiment.env, EnvInstance) and not experiment.eval_env:
        if setup.runtime.video_period:
            raise ConfigError("An env instance cannot be filmed. Set Runtime.video_period to None.")
        return _RunEnvs(run_spec, collected, {"": batches[0]}, are_shared=True)

    eval_spec, eval_envs = open_eval()
    _refuse_reuse([*batches, *eval_envs.values()])
    refuse_other_eval_spaces(differences(eval_spec.flat_spaces(), run_spec.flat_spaces()))
    return _RunEnvs(run_spec, collected, eval_envs)


def _refuse_reuse(batches: Sequence[Envs]) -> None:
    """Refuses an env that two batches would step, each as if it were its own."""
    origins = [origin for batch in batches for origin in batch.origins]
    if len(set(origins)) < len(origins):
        raise ConfigError(
            "Collectors, a population's members or eval would step the same env. Pass a function that makes a new one "
            "in each call. An env that exists only once takes one collector and no population: pass distrl.train the "
            "instance itself, and for eval the very same object as eval_env."
        )


@contextlib.contextmanager
def _open_tables(run_spec: RunSpec, root: Path, stop: Stop, of_learner: Reporter) -> Iterator[Tables]:
    """Yields tables in memory, whose experience is restored and saved as a server's is."""

    @contextlib.contextmanager
    def make(specs: Sequence[TableSpec], scratch: Path, saved: RestorePoint | None) -> Iterator[Tables]:
        with contextlib.closing(MemoryTables(specs, scratch, saved, run_spec.experiment.seed)) as made:
            yield made

    with (
        files.exclusive(root / "replay", "distrl-replay"),
        experience.holding(registration_of(run_spec, root, {}), make, root, stop, lambda: of_learner.outcome) as tables,
    ):
        yield tables


class _Reporter(Reporter):
    """The `Reporter` of a role of this `kind`. With a `meter`, it also reports what the whole process uses."""

    def __init__(self, kind: Kind, status: Callable[[], Status], meter: resources.Meter | None = None) -> None:
        super().__init__(status)
        self.kind = kind
        self._meter = meter
        self._reported: resources.Usage | None = None

    def take_resources(self) -> dict[str, float]:
        if not self._meter or self._meter.latest is self._reported:
            return {}
        self._reported = self._meter.latest
        return resources.by_role([(self.kind, self._reported)])


class _EvalTurn:
    """Gives an evaluator its turn, so that it disturbs no other role. It may borrow the envs of a `lender`."""

    def __init__(
        self, evaluator: Evaluator, generators: OwnGenerators, lender: EnvGroup | None, of_learner: Reporter
    ) -> None:
        self.wait = evaluator.wait
        self.counters = evaluator.counters
        self.close = evaluator.close
        self._evaluator = evaluator
        self._generators = generators
        self._lender = lender
        self._of_learner = of_learner

    @property
    def done(self) -> bool:
        return self._evaluator.done

    def step(self) -> bool:
        lender = self._lender
        is_too_soon = lender and lender.env_steps and lender.episodes_per_env < _EPISODES_BETWEEN_EVALS
        if is_too_soon and self._of_learner.activity != Activity.FOR_EVAL:
            return False
        if not self._evaluator.due_policies():
            return self._evaluator.step()
        if lender:
            lender.lend_envs()
        with self._generators.in_use():
            return self._evaluator.step()
