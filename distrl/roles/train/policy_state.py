"""One policy's learner, clock and checkpoints, whether or not it trains. Nothing here touches the network."""

import contextlib
import dataclasses
import logging
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.acting.driver import draw_seeds
from distrl.config.history import naming_changes
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.config.weight_limits import refusing_sizes
from distrl.core.algorithm import Clock
from distrl.core.curriculum import Encoded, parameters_at
from distrl.core.errors import Diverged, NotSaved
from distrl.core.types import Weights
from distrl.datasets.dataset import Dataset
from distrl.datasets.opening import open_dataset
from distrl.population.policies import best_match
from distrl.roles.train import resume, task
from distrl.roles.train.meaning import meaning_of
from distrl.saving.checkpoints import Checkpoint, Checkpoints, write

_SEED_BRANCH = 0

log = logging.getLogger(__name__)


class Stopwatch:
    """The seconds that a policy has trained, across restarts."""

    def __init__(self, earlier: float = 0.0) -> None:
        self._earlier = earlier
        self._started: float | None = None

    @property
    def seconds(self) -> float:
        return self._earlier + (0.0 if self._started is None else time.monotonic() - self._started)

    def start(self) -> None:
        self._started = time.monotonic()

    def stop(self) -> None:
        self._earlier, self._started = self.seconds, None


def _origin_of(run_spec: RunSpec, spec: PolicySpec) -> str | None:
    start_from = None if spec.entry.kind == "past" else run_spec.policy_settings.start_from
    return best_match(start_from, spec.name, spec.entry.base)


def seed_of(run_spec: RunSpec, spec: PolicySpec) -> int:
    origin = [zlib.crc32(name.encode())] if (name := _origin_of(run_spec, spec)) else []
    return draw_seeds(1, run_spec.experiment.seed, _SEED_BRANCH, list(run_spec.policies).index(spec.name), *origin)[0]


class PolicyState:
    """It begins from the policy's newest checkpoint, or from where `Policies.start_from` says."""

    def __init__(self, run_spec: RunSpec, spec: PolicySpec, root: Path) -> None:
        self.run_spec, self.spec, self.name, self.algorithm = run_spec, spec, spec.name, spec.algorithm
        self.clock, self.stopwatch, self.checkpoints = Clock(), Stopwatch(), Checkpoints(root, spec.name)
        self.has_diverged = False
        self.reached_return: float | None = None  # Set once the weights in hand have met `stop_at_return`.
        self.eval_score: float | None = None
        self.final_score: Sequence[float] | None = None  # The train steps and the return of the last final eval.
        self.training_score: float | None = None
        self.lineage: list[dict[str, Any]] = []  # Only a member of a population adds to it.
        self.chosen_parameters: Encoded = {}  # By a callback.
        self._frozen_weights: Weights | None = None  # Kept as they came, since a learner's follow its schedules.
        self._origin = _origin_of(run_spec, spec)
        self._meaning, self._task = meaning_of(run_spec, spec), task.task_of(run_spec)
        self._has_new_task = False
        self._unsaved_best: Checkpoint | None = None
        self.dataset: Dataset | None = None
        if spec.entry.trains and spec.replay.from_dataset:
            name, has_env = str(run_spec.experiment.dataset), run_spec.experiment.has_envs
            self.dataset = open_dataset(
                name, spec.entry.base, spec.policy.spaces, has_env=has_env, starts=run_spec.env.starts
            )
        with refusing_sizes(spec.algorithm):
            self.learner = spec.algorithm.learner(spec.policy, seed_of(run_spec, spec))
        with naming_changes(root, run_spec.config):
            self.has_resumed = self._begin(root)
        self.resumed_at = dataclasses.replace(self.clock)

    @property
    def has_reached_its_end(self) -> bool:
        steps = self.run_spec.experiment.max_env_steps
        return (steps is not None and self.clock.env_steps >= steps) or self.is_out_of_time

    @property
    def is_out_of_time(self) -> bool:
        seconds = self.run_spec.experiment.max_seconds
        return seconds is not None and self.stopwatch.seconds >= seconds

    @property
    def is_untrained(self) -> bool:
        """Whether it has made no update. A baseline with no state, such as `Random`, needs none."""
        return not self.clock.train_steps and bool(self.learner.state())

    def begin_generation(self, last_known: int) -> None:
        """Starts a stretch of training. It comes after every check that may refuse the run, and before any save."""
        if self._has_new_task:
            self.set_best_aside()
        self.clock.generation = max(self.clock.generation, last_known) + 1
        self.stopwatch.start()

    def set_best_aside(self) -> None:
        """Moves the best checkpoint out of the way, because its score is on another task."""
        if self.checkpoints.best.exists():
            folder = resume.set_aside(self.checkpoints)
            log.warning(f"the task has changed, so {self.name} needs a new best checkpoint. The old is in {folder}.")

    def hyperparameters(self) -> dict[str, float]:
        return self.algorithm.hyperparameters(self.clock.env_steps, self.run_spec.experiment.max_env_steps)

    def env_parameters(self) -> Encoded:
        """Returns the values that a curriculum has now."""
        return self._with_chosen(parameters_at(self.run_spec.experiment.env_parameters, self.clock.env_steps))

    def last_env_parameters(self) -> Encoded:
        """Returns the values that a curriculum ends with."""
        return self._with_chosen(parameters_at(self.run_spec.experiment.env_parameters))

    def weights(self) -> Weights:
        weights = self._frozen_weights or self.learner.weights(self.clock, self.hyperparameters())
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self.diverged("the weights are no longer finite")
        if not self.spec.entry.trains:
            self._frozen_weights = weights
        return weights

    def take_over(self, checkpoint: Checkpoint) -> None:
        """Takes the checkpoint's state, and leaves the clock."""
        self.learner.load(checkpoint.state)
        if not self.spec.entry.trains:
            self._frozen_weights = checkpoint.weights

    def checkpoint(self, weights: Weights | None = None) -> Checkpoint:
        return Checkpoint(
            clock=dataclasses.replace(self.clock),
            seconds=self.stopwatch.seconds,
            state=self.learner.state(),
            weights=self.weights() if weights is None else weights,
            spaces=self.spec.policy.spaces.to_json(),
            algorithm=type(self.algorithm).__name__,
            eval_return=self.reached_return,
            env=self.run_spec.env.name,
            base=self.spec.entry.base,
            frozen=not self.spec.entry.trains,
            origin=self._origin,
            score=self.training_score if self.eval_score is None else self.eval_score,
            lineage=list(self.lineage),
            meaning=self._meaning,
            task=self._task,
            final_score=self.final_score,
            # A target is met on the last stage, or by an eval that has no stages.
            env_parameters=self.env_parameters() if self.reached_return is None else self.last_env_parameters(),
            chosen_parameters=list(self.chosen_parameters.keys() & self.env_parameters().keys()),
        )

    def save(self, must: bool = False) -> None:
        """Writes a checkpoint. If that fails, training goes on until a save that `must` succeed."""
        with self.saving(must):
            self.checkpoints.save(self.checkpoint(), self.run_spec.runtime.keep_checkpoints)
        if self._unsaved_best:
            self.save_best(self._unsaved_best, must)

    def save_best(self, checkpoint: Checkpoint, must: bool = False) -> None:
        """Writes the best checkpoint. If that fails, each later save tries again."""
        self._unsaved_best = checkpoint
        with self.saving(must):
            write(self.checkpoints.best, checkpoint)
            self._unsaved_best = None

    def diverged(self, cause: str) -> Diverged:
        self.has_diverged = True
        return Diverged(
            f"Policy {self.name!r} diverged at {self.clock.env_steps:,} steps: {cause}. The last good checkpoint is in "
            f"{self.checkpoints.folder}. Lower the learning rate or scale the rewards, and run again to resume from it."
        )

    @contextlib.contextmanager
    def saving(self, must: bool) -> Iterator[None]:
        """Turns a failed write into a warning, or into `NotSaved` if it `must` succeed."""
        try:
            yield
        except OSError as error:
            folder = self.checkpoints.folder
            message = f"Could not save to {folder}: {error.strerror}. The earlier checkpoints are intact."
            if must:
                raise NotSaved(message) from None
            log.warning(f"{message} Training goes on.")

    def _with_chosen(self, planned: Encoded) -> Encoded:
        return {name: self.chosen_parameters.get(name, value) for name, value in planned.items()}

    def _begin(self, root: Path) -> bool:
        """Returns whether the policy goes on from its own checkpoint."""
        blank = self.checkpoint(self.spec.blank_weights)
        saved = resume.resumable(self.run_spec, self.checkpoints, blank)
        if saved:
            self.clock, self.stopwatch, self.lineage = saved.clock, Stopwatch(saved.seconds), list(saved.lineage)
            self.chosen_parameters = {name: (saved.env_parameters or {})[name] for name in saved.chosen_parameters}
        if saved and self._origin in (None, saved.origin):
            self._has_new_task = task.has_changed(self.run_spec, saved, root)
            unscored = dataclasses.replace(saved, score=None, eval_return=None, final_score=None)
            self._resume(unscored if self._has_new_task else saved)
            return True
        if self._origin:
            source = resume.borrowed(self.run_spec, self._origin, self.name, blank)
            if source:
                self.take_over(source)
            if saved:
                folder = resume.set_aside(self.checkpoints, self.checkpoints.paths())
                log.warning(f"Policies.start_from replaces the weights of {self.name}. The old ones are in {folder}.")
            log.info(f"starting {self.name} from {self._origin}.")
        return False

    def _resume(self, saved: Checkpoint) -> None:
        self.take_over(saved)
        self._origin, self.eval_score, self.final_score = saved.origin, saved.score, saved.final_score
        target = self.run_spec.experiment.stop_at_return
        is_last_stage = (saved.env_parameters or {}) == self.last_env_parameters()
        if target is not None and saved.eval_return is not None and saved.eval_return >= target and is_last_stage:
            self.reached_return = saved.eval_return
        log.info(f"resuming {self.name} from {self.clock.env_steps:,} steps.")
