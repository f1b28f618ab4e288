"""One policy's weights, clock and checkpoints, whether or not it trains. Nothing here talks to the server."""

import dataclasses
import logging
import time
import zlib
from pathlib import Path
from typing import Any

from distrl.config.history import naming_changes
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.config.weight_limits import refusing_large_networks
from distrl.core.algorithm import AlgorithmLearner, Clock
from distrl.core.curriculum import Encoded, parameters_at
from distrl.core.errors import Diverged
from distrl.core.seeds import draw_seeds
from distrl.core.types import Weights, are_finite
from distrl.datasets.dataset import Dataset
from distrl.datasets.opening import open_dataset
from distrl.envs.spaces import to_gymnasium
from distrl.population.policies import best_match
from distrl.roles.train.constraints import Multipliers
from distrl.roles.train.scores import Scores
from distrl.saving import compatibility
from distrl.saving.checkpoints import Checkpoint, Checkpoints
from distrl.system.notices import Topic

_SEED_BRANCH = 0

log = logging.getLogger(__name__)


class Stopwatch:
    """Counts the seconds that a policy has trained, across restarts."""

    def __init__(self, earlier: float = 0.0) -> None:
        self._earlier = earlier
        self._started: float | None = None

    @property
    def seconds(self) -> float:
        return self._earlier + (0.0 if self._started is None else time.monotonic() - self._started)

    def start(self) -> None:
        self._started = time.monotonic()

    def stop(self) -> None:
        self._earlier, self._started = self.seconds, None  # Together, since another thread reads them.


@dataclasses.dataclass
class Period:
    """Says when a task that is done once in so many env steps is due."""

    steps: int | None  # None is never.
    done_at: int = -1

    def is_due(self, clock: Clock) -> bool:
        return self.steps is not None and clock.env_steps // self.steps > self.done_at // self.steps


def _origin_of(run_spec: RunSpec, spec: PolicySpec) -> str | None:
    """Returns the value of `Policies.start_from` for this policy."""
    start_from = None if spec.entry.kind == "past" else run_spec.policy_settings.start_from
    return best_match(start_from, spec.name, spec.entry.base)


def seed_of(run_spec: RunSpec, spec: PolicySpec) -> int:
    """Returns a policy's seed. It depends on `Policies.start_from`, so that `'fresh-2'` draws other weights."""
    origin = _origin_of(run_spec, spec)
    origin_branch = [zlib.crc32(origin.encode())] if origin else []
    index = list(run_spec.policies).index(spec.name)
    return draw_seeds(1, run_spec.experiment.seed, _SEED_BRANCH, index, *origin_branch)[0]


def make_learner(run_spec: RunSpec, spec: PolicySpec) -> AlgorithmLearner:
    """Returns the algorithm's learner for a policy, with fresh weights."""
    with refusing_large_networks(spec.algorithm):
        return spec.algorithm.learner(spec.policy, seed_of(run_spec, spec))


class PolicyState:
    """All that a checkpoint holds of one policy. It begins from the newest, or from `Policies.start_from`."""

    def __init__(self, run_spec: RunSpec, spec: PolicySpec, root: Path) -> None:
        self.run_spec = run_spec
        self.spec = spec
        self.name = spec.name
        self.root = root
        self.algorithm = spec.algorithm  # A member of a population changes its values.
        self.clock = Clock()
        self.stopwatch = Stopwatch()
        self.checkpoints = Checkpoints(root, spec.name)
        self.scores = Scores(run_spec, spec.name, self.checkpoints)
        self.has_diverged = False
        self.lineage: list[dict[str, Any]] = []  # Only a member of a population adds to it.
        self.chosen_parameters: Encoded = {}  # The env parameters that a callback has set.
        self._frozen_weights: Weights | None = None  # Kept as they came, since a learner's follow its schedules.
        self._origin = _origin_of(run_spec, spec)
        self._meaning = compatibility.meaning_of(run_spec, spec)
        reads_dataset = spec.entry.trains and spec.replay.from_dataset and run_spec.experiment.dataset
        self.dataset = self._open_dataset() if reads_dataset else None
        self.learner = make_learner(run_spec, spec)
        limits = run_spec.experiment.constraints
        self.multipliers = Multipliers(limits) if limits else None
        with naming_changes(root, run_spec.config):
            self.has_resumed = self._restore()
        self.resumed_at = dataclasses.replace(self.clock)

    @property
    def has_reached_its_end(self) -> bool:
        """Whether it has used up `max_env_steps` or `max_seconds`."""
        steps = self.run_spec.experiment.max_env_steps
        return (steps is not None and self.clock.env_steps >= steps) or self.is_out_of_time

    @property
    def is_out_of_time(self) -> bool:
        seconds = self.run_spec.experiment.max_seconds
        return seconds is not None and self.stopwatch.seconds >= seconds

    @property
    def has_met_target(self) -> bool:
        return self.scores.at_target is not None

    @property
    def is_untrained(self) -> bool:
        """Whether it has made no update. A baseline with no state, such as `Random`, needs none."""
        return not self.clock.train_steps and bool(self.learner.state())

    def begin_generation(self, last_known: int) -> None:
        """Starts a stretch of training. Call it after every check that may refuse the run, and before any save."""
        self.scores.begin()
        self.clock.generation = max(self.clock.generation, last_known) + 1
        self.stopwatch.start()

    def hyperparameters(self) -> dict[str, float]:
        hyper = self.algorithm.hyperparameters(self.clock.env_steps, self.run_spec.experiment.max_env_steps)
        return hyper | self.multipliers.hyperparameters() if self.multipliers else hyper

    def env_parameters(self) -> Encoded:
        """Returns the values that a curriculum has now."""
        return self._with_chosen(parameters_at(self.run_spec.experiment.env_parameters, self.clock.env_steps))

    def last_env_parameters(self) -> Encoded:
        """Returns the values that a curriculum ends with."""
        return self._with_chosen(parameters_at(self.run_spec.experiment.env_parameters))

    def weights(self) -> Weights:
        """Returns the policy's weights. Raises `Diverged` if they are not finite."""
        weights = self._frozen_weights or self.learner.weights(self.clock, self.hyperparameters())
        if not are_finite(weights):
            raise self.diverged("the weights are no longer finite")
        if not self.spec.entry.trains:
            self._frozen_weights = weights
        return weights

    def load(self, checkpoint: Checkpoint) -> None:
        """Takes a checkpoint's weights and optimizer state, but not its clock."""
        self.learner.load(checkpoint.state)
        if self.multipliers:
            self.multipliers.load(checkpoint.state)
        if not self.spec.entry.trains:
            self._frozen_weights = checkpoint.weights

    def checkpoint(self, weights: Weights | None = None) -> Checkpoint:
        """Returns a checkpoint of the policy as it stands, or with other `weights`."""
        scores = self.scores
        return Checkpoint(
            clock=dataclasses.replace(self.clock),
            seconds=self.stopwatch.seconds,
            state=self.learner.state() | (self.multipliers.state() if self.multipliers else {}),
            weights=self.weights() if weights is None else weights,
            spaces=self.spec.policy.spaces.to_json(),
            algorithm=type(self.algorithm).__name__,
            eval_return=scores.at_target,
            env=self.run_spec.env.name,
            base=self.spec.entry.base,
            frozen=not self.spec.entry.trains,
            origin=self._origin,
            score=scores.in_training if scores.in_eval is None else scores.in_eval,
            lineage=list(self.lineage),
            meaning=self._meaning,
            task=scores.task,
            final_score=scores.final,
            # A target is met on the last stage, or by an eval that has no stages.
            env_parameters=self.last_env_parameters() if self.has_met_target else self.env_parameters(),
            chosen_parameters=list(self.chosen_parameters.keys() & self.env_parameters().keys()),
        )

    def save(self, must: bool = False) -> None:
        """Writes a checkpoint. If that fails, training goes on until a save that `must` succeed."""
        with self.checkpoints.saving(must):
            self.checkpoints.save(self.checkpoint(), self.run_spec.runtime.keep_checkpoints)
        self.scores.write_best(must)

    def diverged(self, cause: str) -> Diverged:
        """Marks the state as one that must not be saved, and returns the error to raise."""
        self.has_diverged = True
        return Diverged(
            f"Policy {self.name!r} diverged at {self.clock.env_steps:,} steps: {cause}. The last good checkpoint is in "
            f"{self.checkpoints.folder}. Lower the learning rate or scale the rewards, and run again to resume from it."
        )

    def _with_chosen(self, planned: Encoded) -> Encoded:
        return {name: self.chosen_parameters.get(name, value) for name, value in planned.items()}

    def _open_dataset(self) -> Dataset:
        experiment = self.run_spec.experiment
        dataset = open_dataset(
            str(experiment.dataset),
            self.spec.entry.base,
            self.spec.policy.spaces,
            has_env=experiment.has_envs,
            starts=self.run_spec.env.starts,
            **experiment.dataset_options,
        )
        if dataset.description:
            actions = "" if experiment.env else f" Its actions are {to_gymnasium(self.spec.policy.spaces.action)}."
            log.info(dataset.description + actions, extra={"topic": Topic.ABOUT_ENV})
        return dataset

    def _restore(self) -> bool:
        """Loads the checkpoint to begin from, if there is one. Returns whether that is the policy's own."""
        blank = self.checkpoint(self.spec.blank_weights)
        own = compatibility.checkpoint_to_resume(self.run_spec, self.checkpoints, blank)
        if own:  # The counts go on, even if the weights are replaced.
            self.clock = own.clock
            self.stopwatch = Stopwatch(own.seconds)
            self.lineage = list(own.lineage)
            self.chosen_parameters = {name: (own.env_parameters or {})[name] for name in own.chosen_parameters}
        if own and self._origin in (None, own.origin):
            self._origin = own.origin
            self.load(own)
            self.scores.resume(own, self.root, self.last_env_parameters())
            log.info(f"resuming {self.name} from {self.clock.env_steps:,} steps.")
            return True
        if self._origin:
            if source := compatibility.checkpoint_to_start_from(self.run_spec, self._origin, self.name, blank):
                self.load(source)
            if own:
                folder = self.checkpoints.set_aside(self.checkpoints.paths())
                log.warning(f"Policies.start_from replaces the weights of {self.name}. The old ones are in {folder}.")
            log.info(f"starting {self.name} from {self._origin}.")
        return False
