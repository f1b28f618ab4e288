"""One policy in the learner: its training state, and the tables and files that belong to it."""

import collections
import dataclasses
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from distrl.core.algorithm import Clock
from distrl.core.errors import ConfigError, Diverged, RunError
from distrl.core.specs import Spaces
from distrl.core.types import Trajectory, Weights, steps_of
from distrl.networks.actor import acting_weights
from distrl.replay import messages, tables
from distrl.replay.connection import Connection
from distrl.replay.held_out import HeldOutReader
from distrl.replay.messages import CollectReport, EvalReport, Publication
from distrl.replay.readers import Batch, BatchReader, Mailbox
from distrl.replay.shards import PriorityWriter
from distrl.replay.variables import Publisher
from distrl.roles.diagnostics import held_out_losses, observation_percentiles
from distrl.runtime import checkpoints
from distrl.runtime.checkpoints import Checkpoint, Checkpoints
from distrl.runtime.config import Plan, PolicyPlan, differences, flat_spaces
from distrl.runtime.driver import draw_seeds
from distrl.runtime.metrics import Averages

_SEED_BRANCH = 0
_MASKED_BATCHES, _MOST_MASKED = 30, 0.3
_PRIORITY_DECAY = 0.99  # Per batch, so that one early error does not favour new items for ever.

log = logging.getLogger(__name__)


class Trainee:
    def __init__(self, plan: Plan, own: PolicyPlan, root: Path) -> None:
        self.own, self.name = own, own.name
        self.clock = Clock()
        self.averages = Averages()
        self.totals: dict[str, float] = collections.defaultdict(float, {"train/empty_batches": 0.0})
        self.lag: float | None = None  # Of the latest batch, if the algorithm measures it.
        self.last_eval: EvalReport | None = None
        self.best_return: float | None = None
        self.reached_return: float | None = None  # Set once the weights in hand have met `stop_at_return`.
        self._experiment, self._runtime = plan.experiment, plan.runtime
        self._env = plan.fingerprint()["Experiment.env"]
        self._store = Checkpoints(root, own.name)
        seed = draw_seeds(1, plan.experiment.seed, _SEED_BRANCH, list(plan.policies).index(own.name))[0]
        self._learner = own.algorithm.learner(own.policy, seed)
        self._earlier_seconds, self._started = 0.0, time.monotonic()
        self._servers = self._saved_at = self._put_up_at = self._published_at = 0
        self._high_losses = 0
        self._top_priority = 1.0
        self._masked, self._warned_of_masking = 0.0, False
        self._to_describe: Trajectory | None = None  # The latest batch, if the next row is to have its percentiles.
        # The states behind the weights that eval is judging or may pick next, by version.
        self._awaiting_eval: dict[int, Checkpoint] = {}
        self._claimed: int | None = None
        self._held_out: HeldOutReader | None = None
        self._resume()
        self.resumed = dataclasses.replace(self.clock)

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def done(self) -> bool:
        limits = ((self.clock.env_steps, self._experiment.max_env_steps), (self.seconds, self._experiment.max_seconds))
        spent = any(limit is not None and now >= limit for now, limit in limits)
        # Weights with too high a loss must not become the result, so training goes on until it falls or diverges.
        return self.reached_return is not None or (spent and not self._high_losses)

    @property
    def final_eval(self) -> dict[str, float] | None:
        candidate, report = self._candidates.latest, self.last_eval
        is_final = candidate and candidate.final and report and report.version == candidate.clock.version
        return report.result if report and is_final else None

    def connect(self, shards: Sequence[Connection], arrived: threading.Event, last_generation: int) -> None:
        """Opens a new generation, and starts reading."""
        self.clock.generation = max(self.clock.generation, last_generation) + 1
        self._started = time.monotonic()
        connection, replay = shards[0], self.own.replay
        self.reader = BatchReader(shards, tables.pools(self.name, replay), replay, self.own.layout, arrived)
        self._prioritizer = PriorityWriter(shards, self.name, replay) if replay.prioritized else None
        if self._experiment.held_out_steps:
            self._held_out = HeldOutReader(connection, self.name, replay, self.own.layout)
        self._mailbox = Mailbox(connection, tables.reports(self.name), messages.decode)
        self.variables = Publisher(connection, tables.variables(self.name))
        self._candidates = Publisher(connection, tables.candidates(self.name))
        self.save()

    def greet_server(self) -> None:
        """Publishes to a server that has just started, or that this learner has just met."""
        self._servers += 1
        self._publish()
        if self._candidates.latest:
            self._candidates.publish(self._candidates.latest)
        elif not self.done:
            self.put_up_for_eval()

    def train(self, batch: Batch) -> None:
        chances = batch.chances if self._prioritizer else None
        update = self._learner.update(batch.items, self.clock, self._hyperparameters(), chances)
        self.clock.train_steps += len(update.losses)
        if self.own.replay.is_queue:
            self.clock.env_steps += int(steps_of(batch.items).sum())
        self.averages.add(update.metrics)
        if self._experiment.observation_percentiles:
            self._to_describe = batch.items
        self.lag = update.metrics.get("policy/lag")
        self._watch_masking(update.metrics.get("policy/masked_share", 0.0))
        if not len(update.losses):
            self.totals["train/empty_batches"] += 1
            return
        self._check_losses(update.losses)
        if self._prioritizer and update.priorities is not None:
            self._prioritizer.write(batch, update.priorities)
            self._top_priority = max(_PRIORITY_DECAY * self._top_priority, float(np.nanmax(update.priorities)))
        # Off-policy collectors pull once a round, so publishing more often than they report would be wasted.
        if not self._high_losses and (
            self.clock.env_steps != self._published_at or self.clock.train_steps == len(update.losses)
        ):
            self._publish()

    def keep_house(self) -> None:
        """Reads reports, and does whatever a period has made due."""
        for report in self._mailbox.take():
            if isinstance(report, CollectReport):
                self._hear_collector(report)
            elif isinstance(report, EvalReport) and report.generation == self.clock.generation:
                self._hear_eval(report)
        self.variables.flush(0)
        self._candidates.flush(0)
        if self._held_out and not self.done and (items := self._held_out.poll()):
            self.averages.add(held_out_losses(self._learner, items, self.clock, self._hyperparameters()))
        if self.done or self._high_losses:
            return
        steps, experiment = self.clock.env_steps, self._experiment
        if steps // experiment.eval_period > self._put_up_at // experiment.eval_period:
            self.put_up_for_eval()
        if steps // experiment.save_period > self._saved_at // experiment.save_period:
            self.save()

    def put_up_for_eval(self, final: bool = False) -> None:
        self._put_up_at = self.clock.env_steps
        latest = self.variables.latest
        if final or not latest or self.clock.train_steps != latest.clock.train_steps:
            self._publish(final)
        self._awaiting_eval[self.clock.version] = checkpoint = self._checkpoint()
        for version in list(self._awaiting_eval)[:-3]:
            if version != self._claimed:
                del self._awaiting_eval[version]
        self._candidates.publish(self._publication(checkpoint.weights, final))

    def save(self, must: bool = False) -> None:
        self._saved_at = self.clock.env_steps
        try:
            if not self._high_losses:
                self._store.save(self._checkpoint(), self._runtime.keep_checkpoints)
        except OSError as error:
            message = f"Could not save to {self._store.folder}: {error.strerror}. The earlier checkpoints are intact."
            if must:
                raise RunError(message) from None
            log.warning(f"{message} Training goes on.")

    def weights(self) -> Weights:
        weights = self._learner.weights(self.clock, self._hyperparameters())
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self._diverged("the weights are no longer finite")
        return weights

    def log_values(self) -> dict[str, float]:
        hyper = {f"hyperparameters/{name}": value for name, value in self._hyperparameters().items()}
        items, self._to_describe = self._to_describe, None
        percentiles = observation_percentiles(items) if items else {}
        return self.averages.take() | percentiles | self.totals | hyper | {"generation": self.clock.generation}

    def _hyperparameters(self) -> dict[str, float]:
        return self.own.algorithm.hyperparameters(self.clock.env_steps, self._experiment.max_env_steps)

    def _publish(self, final: bool = False) -> None:
        if self._high_losses and self.variables.latest:
            self.variables.publish(self.variables.latest)
            return
        weights = self.weights()
        self.clock.version += 1
        self._published_at = self.clock.env_steps
        self.variables.publish(self._publication(weights, final))

    def _publication(self, weights: Weights, final: bool) -> Publication:
        return Publication(
            dataclasses.replace(self.clock),
            acting_weights(weights),
            final,
            self.resumed.env_steps,
            self._servers,
            self._top_priority,
        )

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(
            clock=dataclasses.replace(self.clock),
            seconds=self.seconds,
            state=self._learner.state(),
            weights=self.weights(),
            spaces=self.own.policy.spaces.to_json(),
            algorithm=type(self.own.algorithm).__name__,
            eval_return=self.reached_return,
            env=self._env,
        )

    def _check_losses(self, losses: np.ndarray) -> None:
        if not np.isfinite(losses).all():
            raise self._diverged("the loss is NaN or infinite")
        limit, patience = self._experiment.max_loss, self._experiment.max_loss_updates
        for is_high in (np.abs(losses) > (limit or np.inf)).tolist():
            self._high_losses = self._high_losses + 1 if is_high else 0
            if self._high_losses >= patience:
                raise self._diverged(
                    f"the loss was above Experiment.max_loss, {limit:g}, for {patience} updates running"
                )

    def _watch_masking(self, share: float) -> None:
        """Warns once. A few stale batches are normal after a restart."""
        self._masked += (share - self._masked) / _MASKED_BATCHES
        if self._masked > _MOST_MASKED and not self._warned_of_masking:
            self._warned_of_masking = True
            log.warning(
                f"{self._masked:.0%} of the steps of {self.name} are older than max_policy_lag, and not trained on. "
                "Raise the batch size, or use fewer envs or collectors."
            )

    def _diverged(self, cause: str) -> Diverged:
        return Diverged(
            f"Policy {self.name!r} diverged at {self.clock.env_steps:,} steps: {cause}. The last good checkpoint is in "
            f"{self._store.folder}. Lower the learning rate or scale the rewards, and run again to resume from it."
        )

    def _hear_collector(self, report: CollectReport) -> None:
        # A queue's steps count when they are trained on. A replay table's count when they are written.
        if not self.own.replay.is_queue and not self.done:
            self.clock.env_steps += report.env_steps
        self.averages.add(report.episode_sums, report.episodes)
        for name, value in (report.totals | {"collect/episodes": report.episodes}).items():
            self.totals[name] += value

    def _hear_eval(self, report: EvalReport) -> None:
        self._claimed = report.version
        if report.result is None:
            return
        if self._held_out:
            self._held_out.ask()
        self.last_eval, mean = report, report.result.get("return_mean")
        if mean is None or not (checkpoint := self._awaiting_eval.pop(report.version, None)):
            return
        if self.best_return is None or mean >= self.best_return:
            self.best_return = mean
            try:
                checkpoints.write(self._store.best, dataclasses.replace(checkpoint, eval_return=mean))
            except OSError as error:
                log.warning(f"could not save {self._store.best}: {error.strerror}. Training goes on.")
        target = self._experiment.stop_at_return
        if target is not None and mean >= target and not self.done:
            # Training has moved on while eval played, and not necessarily for the better.
            self._learner.load(checkpoint.state)
            self.reached_return, self._high_losses = mean, 0

    def _resume(self) -> None:
        damaged: list[Path] = []
        if not (checkpoint := self._store.latest(damaged.append)):
            return
        ours = self._describe(type(self.own.algorithm).__name__, self.own.policy.spaces, self._learner.state())
        theirs = self._describe(checkpoint.algorithm, Spaces.from_json(checkpoint.spaces), checkpoint.state)
        # Two envs can have the same spaces, and a run on one must not pass for a run on the other.
        ours["Experiment.env"], theirs["Experiment.env"] = self._env, checkpoint.env or self._env
        if found := differences(ours, theirs, "in the checkpoint"):
            raise ConfigError(
                f"The checkpoints in {self._store.folder} are from another setup: {'; '.join(found[:6])}. "
                "Nothing was changed. Go back to the earlier settings, or choose another --root_dir."
            )
        for path in damaged:
            path.rename(path.with_suffix(".damaged"))
        self._learner.load(checkpoint.state)
        self.clock, self._earlier_seconds = checkpoint.clock, checkpoint.seconds
        target = self._experiment.stop_at_return
        if target is not None and checkpoint.eval_return is not None and checkpoint.eval_return >= target:
            self.reached_return = checkpoint.eval_return
        try:
            self.best_return = checkpoints.read(self._store.best).eval_return
        except (FileNotFoundError, checkpoints.Damaged):
            self.best_return = None
        log.info(f"resuming {self.name} from {self.clock.env_steps:,} steps.")

    @staticmethod
    def _describe(algorithm: str, spaces: Spaces, state: Weights) -> dict[str, str]:
        shapes = {f"the shape of {name}": str(array.shape) for name, array in state.items()}
        return {"Experiment.algorithm": algorithm} | flat_spaces(spaces) | shapes
