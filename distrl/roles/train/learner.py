"""The learner role: it trains some of a run's policies, from opening the run's folder to the final eval."""

import contextlib
import enum
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.backends.workers import Peers, WorkerLeft, WorkerLost
from distrl.config.run_spec import RunSpec
from distrl.core.errors import ConfigError, Diverged, Interrupted, RunError
from distrl.monitoring import explain
from distrl.monitoring.metrics import Metrics
from distrl.monitoring.reporter import Activity, Reporter, Status
from distrl.replay import tables
from distrl.replay.tables import Tables
from distrl.replay.variables import Subscriber
from distrl.roles.train import run_folder, workers
from distrl.roles.train.diagnostics import TrainLog
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.population import FrozenPolicy, Member, follow_clock
from distrl.roles.train.trainer import Trainer
from distrl.system.stop import Ended

_POLL_SECONDS = 0.1
_ENDING_POLL_SECONDS = 0.05
_LAST_WEIGHTS_SECONDS = 4.0  # For downloading the weights that an earlier learner has published.
_RESTART_SECONDS = 10.0  # In which the other learners of a run that is started again come back.

log = logging.getLogger(__name__)


class Stage(enum.Enum):
    """What a learner's next step does. It goes through these in order, and skips waits that its run has no need of."""

    OPENING = enum.auto()
    TRAINING = enum.auto()
    AWAITING_LEARNERS = enum.auto()
    AWAITING_EVAL = enum.auto()
    DONE = enum.auto()


class Learner:
    """Trains the policies in `trained`, and serves the frozen ones that go with them.

    Making one loads the checkpoints, and refuses those of another setup. With `peers`, it leads several workers.
    """

    def __init__(
        self,
        run_spec: RunSpec,
        trained: list[str],
        shards: Sequence[Tables],
        root: Path,
        reporter: Reporter,
        peers: Peers | None = None,
    ) -> None:
        run_folder.refuse_other_policies(run_spec, root)
        self.stage = Stage.OPENING
        self.trainers: dict[str, Trainer] = {}
        self._frozen: list[FrozenPolicy] = []
        self._run_spec = run_spec
        self._shards = shards
        self._root = root
        self._reporter = reporter
        self._peers = peers
        self._states = [
            PolicyState(run_spec, run_spec.policies[name], root) for name in served_policies(run_spec, trained)
        ]
        self._trained = self._states[: len(trained)]
        if peers:
            for state in self._trained:
                state.learner = workers.SharedLearner(peers, state.spec, state.learner)
        self._has_other_learners = len(trained) < len(run_spec.trained)
        has_queues = any(state.spec.replay.is_queue for state in self._trained)
        self._follows_collectors = has_queues and not run_spec.runtime.is_deterministic
        self._collectors: Status | None = None  # From `fit_to`, until it has been used.
        self._is_in_step = False
        self._exports = run_folder.Exports(self._states, root, run_spec.runtime.export_seconds)
        self._arrived = threading.Event()  # Set when any trainer has a batch.
        self._server_id: int | None = None  # Of the server that has been published to.
        self._waiting_since = 0.0  # When this stage began, or when the role that it waits for was last seen.
        self._opened_at = 0.0

    @property
    def done(self) -> bool:
        return self.stage is Stage.DONE

    def step(self) -> bool:
        """Does the next piece of work, such as one batch for each policy. Returns whether there was any."""
        self._is_in_step = True
        has_worked = self._step()
        self._is_in_step = False
        return has_worked

    def fit_to(self, status: Status) -> None:
        """Fits rounds and batches to the collectors in `status`. A deterministic run does so once, before any step."""
        self._collectors = status

    def wait(self) -> None:
        """Blocks for a moment, or until a batch has come."""
        if self.stage is Stage.TRAINING:
            self._arrived.wait(_POLL_SECONDS)
        else:
            time.sleep(_ENDING_POLL_SECONDS)

    def counters(self) -> dict[str, Any]:
        """Returns what heartbeats say about this learner."""
        policies: dict[str, dict[str, float]] = {}
        for state in self._states:
            policies[state.name] = {"version": state.clock.version, "seconds": state.stopwatch.seconds}
            if state.name in self.trainers:
                policies[state.name] |= self.trainers[state.name].counters()
        return {
            "env_steps": min(state.clock.env_steps for state in self._trained),
            "train_steps": min(state.clock.train_steps for state in self._trained),
            "policies": policies,
        }

    def close(self, error: BaseException | None) -> None:
        """Saves what is sound, and writes the results. Raises `ConfigError` if a finished policy is untrained."""
        with contextlib.ExitStack() as stack:
            for trainer in self.trainers.values():
                stack.callback(trainer.close)
            for frozen in self._frozen:
                stack.callback(frozen.close)
            if self.stage is not Stage.OPENING:
                status = "failed"
                try:
                    status = "finished" if self.done else self._save_after(error)
                finally:
                    run_folder.write_results(self._run_spec, self._root, list(self.trainers.values()), status)
        if self.done and (untrained := [state for state in self._trained if state.is_untrained]):
            raise _untrained_error(untrained[0])
        # After any other error, the followers wait for this worker to come back.
        if self._peers and (self.done or isinstance(error, Diverged | Ended)):
            workers.dismiss(self._peers, "finished" if self.done else "diverged")

    def _step(self) -> bool:
        match self.stage:
            case Stage.OPENING:
                return self._open()
            case Stage.TRAINING:
                return self._train()
            case Stage.AWAITING_LEARNERS:
                return self._await_other_learners()
            case Stage.AWAITING_EVAL:
                return self._await_final_eval()
        return False

    def _open(self) -> bool:
        """Prepares the run's folder, and starts each policy's next generation."""
        self._opened_at = time.monotonic()
        config = run_folder.prepare(self._run_spec, self._root, self._states)
        metrics = Metrics(self._root / "train")
        for state in self._states:
            # The checkpoint may be old or missing, so the server and the metrics may know of later generations.
            table, expected = tables.variables(state.name), state.spec.blank_acting_weights
            weights = Subscriber(self._shards[0], table, expected, policy=state.name)
            published = weights.poll(_LAST_WEIGHTS_SECONDS)
            published_generation = published.clock.generation if published else 0
            state.begin_generation(max(published_generation, metrics.last_generation(state.name)))
            self._add_policy(state, metrics)
            state.save()
            metrics.rewind(state.name, state.clock.env_steps, state.clock.generation)
            metrics.write_text(state.name, "config", config, state.clock.env_steps)
        if self._run_spec.runtime.table_format == "columns":  # A TF-Agents collector needs a policy to start from.
            self._exports.write_all()
        return self._move_to(Stage.TRAINING)

    def _add_policy(self, state: PolicyState, metrics: Metrics) -> None:
        if state.spec.entry.trains:
            kind = Member if state.spec.entry.kind == "member" else Trainer
            self.trainers[state.name] = kind(
                state, TrainLog(state, metrics, self._reporter), self._shards, self._arrived
            )
        else:
            host = self.trainers[self._run_spec.host_of(state.name)]
            follow_clock(state, host.state)
            self._frozen.append(FrozenPolicy(state, TrainLog(state, metrics, self._reporter), self._shards, host))

    def _train(self) -> bool:
        """Trains each unfinished policy on one batch, if it has one."""
        self._run_periodic_tasks()
        active = [trainer for trainer in self.trainers.values() if not trainer.has_concluded]
        if not active:
            return self._conclude()
        if due := self._exports.next_due([trainer.state for trainer in self.trainers.values() if trainer.is_sound]):
            self._reporter.doing(Activity.SAVING)
            self._exports.write(due)
        self._arrived.clear()
        has_trained = [self._train_on_next_batch(trainer) for trainer in active]
        if any(has_trained):
            return True
        if active[0].state.scores.awaits_confirmation:
            self._reporter.doing(Activity.FOR_EVAL, tables.candidates(active[0].state.name))
        else:
            self._reporter.doing(Activity.FOR_DATA, active[0].batches.reader.table)
        return False

    def _train_on_next_batch(self, trainer: Trainer) -> bool:
        if trainer.state.scores.awaits_confirmation:
            return False
        # Taking a batch from a queue releases the collectors, which should then find the newest weights.
        if trainer.state.spec.replay.is_queue and not trainer.channel.variables.flush(_POLL_SECONDS):
            return False
        batch = trainer.batches.reader.poll()
        if batch is None:
            return False
        self._reporter.doing(Activity.TRAINING)
        self._reporter.updates += 1
        with trainer.log.around_update():
            trainer.train(batch)
        return True

    def _run_periodic_tasks(self) -> None:
        """Has each policy handle its reports, publish and save, and concludes those that are done."""
        server_id = self._reporter.server_id
        is_new_server = server_id != self._server_id
        self._server_id = server_id
        status = self._reporter.take_status() if self._follows_collectors else self._collectors
        self._collectors = None
        for trainer in self.trainers.values():
            if status:
                trainer.on_status(status)
            if is_new_server:
                trainer.on_new_server()
            trainer.run_periodic_tasks()
            self._conclude_if_done(trainer)
        for frozen in self._frozen:
            if is_new_server:
                frozen.on_new_server()
            frozen.run_periodic_tasks()
            if not all(trainer.has_concluded for trainer in self.trainers.values()):
                frozen.log.write_if_late()
        # Not at first: a run that is started again counts as diverged until the learner that diverged is back.
        if self._has_other_learners and time.monotonic() > self._opened_at + _RESTART_SECONDS:
            self._reporter.stops_on = {"diverged"}

    def _conclude_if_done(self, trainer: Trainer) -> None:
        if trainer.has_concluded:
            return
        scores = trainer.state.scores
        if scores.awaits_confirmation and self._is_eval_absent():
            scores.awaits_confirmation = False
        if trainer.done and not scores.awaits_confirmation:
            self._reporter.doing(Activity.SAVING)
            trainer.conclude()
            trainer.log.write()
        else:
            trainer.log.write_if_late()

    def _is_eval_absent(self) -> bool:
        """Returns whether no eval role has come in the time that a finished run waits for one."""
        is_late = time.monotonic() > self._opened_at + self._run_spec.runtime.final_eval_timeout
        return is_late and not self._alive("eval")

    def _conclude(self) -> bool:
        """Exports the final weights, and announces that this learner has finished.

        It shares a step with the last save, so that a stop during that save cannot leave an older export behind.
        """
        # Collectors may leave during the export. Other learners may not, in case the server restarts meanwhile.
        if not self._has_other_learners:
            self._announce_end()
        for frozen in self._frozen:
            frozen.log.write()
        self._exports.write_all(must=True)
        if self._has_other_learners:
            self._announce_end()
            return self._move_to(Stage.AWAITING_LEARNERS)
        self._move_to(Stage.AWAITING_EVAL)
        # Without eval nothing is left to wait for, so a stop that has come meanwhile interrupts nothing.
        return self._run_spec.experiment.has_eval or self._await_final_eval()

    def _announce_end(self) -> None:
        self._reporter.outcome = "finished"
        self._reporter.beat_now()

    def _await_other_learners(self) -> bool:
        """Stays until all learners have finished, since a server that restarts gets these weights from nobody else."""
        self._reporter.doing(Activity.FOR_LEARNERS)
        self._run_periodic_tasks()
        status = self._reporter.status()
        if status and status["outcome"] == "finished":
            return self._move_to(Stage.AWAITING_EVAL)
        # After a restart, the server does not know of those that have finished and left.
        if not status or sum(bool(role["policies"]) for role in explain.alive(status, "train")) > 1:
            self._waiting_since = time.monotonic()
        limit = self._run_spec.runtime.connect_timeout
        if time.monotonic() <= self._waiting_since + limit:
            return False
        log.warning(f"no other learner has come for {limit:g} s (Runtime.connect_timeout), so this one ends.")
        return self._move_to(Stage.AWAITING_EVAL)

    def _await_final_eval(self) -> bool:
        """Stays until eval has scored the final weights, and then saves them with that score."""
        if self._run_spec.experiment.has_eval:
            self._reporter.doing(Activity.FOR_EVAL, tables.candidates(self._trained[0].name))
            self._run_periodic_tasks()
            if not all(trainer.final_eval for trainer in self.trainers.values()):
                # An eval role that waits for the weights of a learner that has left will never play.
                if any(role["activity"] != Activity.FOR_WEIGHTS for role in self._alive("eval")):
                    self._waiting_since = time.monotonic()
                limit = self._run_spec.runtime.final_eval_timeout
                if time.monotonic() <= self._waiting_since + limit:
                    return False
                log.warning(f"no eval role came within {limit:g} s, so the run ends without a final eval.")
        # The final score decides the best member of a population, and may have made a new best checkpoint.
        for trainer in self.trainers.values():
            trainer.save(must=True)
        return self._move_to(Stage.DONE)

    def _alive(self, kind: str) -> list[Any]:
        status = self._reporter.status()
        return explain.alive(status, kind) if status else []

    def _move_to(self, stage: Stage) -> bool:
        """Enters a stage. It returns True, since that counts as a step's work."""
        self.stage = stage
        self._waiting_since = time.monotonic()
        return True

    def _save_after(self, error: BaseException | None) -> str:
        """Saves the policies that `error` has left sound, and returns the status of the unfinished run."""
        if isinstance(error, Diverged):
            self._reporter.outcome = "diverged"
            for trainer in self.trainers.values():
                if not trainer.state.has_diverged:
                    with contextlib.suppress(Diverged):
                        trainer.save()
            return "diverged"
        may_be_half_updated = isinstance(error, WorkerLost) and not isinstance(error, WorkerLeft)
        is_sound = isinstance(error, RunError | None) or not self._is_in_step  # Then another role has failed.
        if is_sound and not may_be_half_updated:
            for trainer in self.trainers.values():
                trainer.save(must=True)
                trainer.log.write()
        if isinstance(error, Ended):  # Only another learner's divergence ends this one early.
            return "diverged"
        return "interrupted" if isinstance(error, Interrupted | KeyboardInterrupt | None) else "failed"


def served_policies(run_spec: RunSpec, trained: list[str]) -> list[str]:
    """Returns the trained policies, and then the frozen ones that their learner serves."""
    return trained + [name for name in run_spec.frozen if run_spec.host_of(name) in trained]


def _untrained_error(state: PolicyState) -> ConfigError:
    replay = state.spec.replay
    windows = state.run_spec.experiment.num_envs * len(state.spec.env_agents)  # These fill side by side.
    items = max(replay.batch if replay.is_queue else replay.limiter.min_size, windows)
    spent = f"{state.clock.env_steps:,} steps and {state.stopwatch.seconds:,.0f} s"
    return ConfigError(
        f"Policy {state.name!r} made no update in {spent}, so it is untrained. Its first update needs about "
        f"{items * replay.steps_per_item:,} steps in replay, and each env holds back its latest ones. Run again "
        "with more steps or time, a lower warmup_steps or batch_size, or fewer envs."
    )
