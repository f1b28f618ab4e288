"""The learner, from one start to its exit."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.config.run_spec import RunSpec
from distrl.core.errors import ConfigError, Diverged, Interrupted, NotSaved, RunError
from distrl.monitoring import explain
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.monitoring.metrics import Metrics
from distrl.monitoring.reporter import Activity
from distrl.replay import tables
from distrl.replay.tables import Tables
from distrl.replay.variables import Subscriber
from distrl.roles.train import folder
from distrl.roles.train.exports import Exports
from distrl.roles.train.frozen import FrozenPolicy, follow
from distrl.roles.train.member import Member
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.train_log import TrainLog
from distrl.roles.train.trainer import Trainer
from distrl.roles.train.workers.peers import WorkerLost
from distrl.saving import records
from distrl.system.stop import Ended, Stop

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10.0

log = logging.getLogger(__name__)


class LearnerLoop:
    """`states` has the trained policies first."""

    def __init__(
        self,
        run_spec: RunSpec,
        states: list[PolicyState],
        root: Path,
        shards: Sequence[Tables],
        heartbeat: HeartbeatSender,
        stop: Stop,
    ) -> None:
        self._run_spec, self._states, self._root = run_spec, states, root
        self._shards, self._heartbeat, self._stop = shards, heartbeat, stop
        self._trained = [state for state in states if state.spec.entry.trains]
        self._has_peers = len(self._trained) < len(run_spec.trained)
        self._has_queues = any(state.spec.replay.is_queue for state in self._trained)
        self._trainers: dict[str, Trainer] = {}
        self._members: dict[str, Member] = {}  # Each stands in for its trainer.
        self._frozen: list[FrozenPolicy] = []
        self._metrics = Metrics(root / "train")
        self._exports = Exports(states, root, run_spec.runtime.export_seconds)
        self._arrived = threading.Event()
        self._server_id: int | None = None

    def run(self) -> None:
        # From here on, so that the steps resumed from are never taken for a burst of speed.
        self._heartbeat.counters = self._counters
        self._heartbeat.join()
        self._open()
        status = "failed"
        try:
            self._train()
            self._finish()
            status = "finished"
        except Diverged:
            status = self._heartbeat.outcome = "diverged"
            for trainer in self._trainers.values():
                if not trainer.state.has_diverged:
                    with contextlib.suppress(Diverged):
                        trainer.save()
            raise
        except RunError as error:
            may_be_torn = type(error) is WorkerLost
            for trainer in () if may_be_torn else self._trainers.values():
                trainer.save(must=True)
                trainer.log.write()
            status = {Interrupted: "interrupted", Ended: "diverged"}.get(type(error), "failed")
            raise
        finally:
            self._write_results(status)
        for state in self._trained:
            if state.is_untrained:
                raise _made_no_update(state)

    def _write_results(self, status: str) -> None:
        results = {name: _result(trainer, status) for name, trainer in self._trainers.items()}
        has_eval = all(not one.collected or one.collected.is_greedy for one in self._trainers.values())
        try:
            records.add_results(self._root, results, self._run_spec.trained, has_eval)
        except OSError as error:
            if status == "finished":  # Otherwise there is an error to tell already.
                raise NotSaved(f"Could not write the summary in {self._root}: {error.strerror}.") from None

    def _train(self) -> None:
        self._run_periodic_tasks()
        while active := [trainer for trainer in self._trainers.values() if not trainer.concluded]:
            self._arrived.clear()
            trained = [self._train_once(trainer) for trainer in active]
            if not any(trained):
                if active[0].awaits_confirmation:
                    self._heartbeat.doing(Activity.FOR_EVAL, tables.candidates(active[0].state.name))
                else:
                    self._heartbeat.doing(Activity.FOR_DATA, active[0].reader.table)
                self._arrived.wait(_POLL_SECONDS)
            self._run_periodic_tasks()
            due = self._exports.next_due([trainer.state for trainer in self._trainers.values() if trainer.is_sound])
            if due:
                self._heartbeat.doing(Activity.SAVING)
                self._exports.write(due)

    def _train_once(self, trainer: Trainer) -> bool:
        if trainer.awaits_confirmation:
            return False
        # Taking a batch from a queue releases the collectors, which should then find the newest weights.
        if trainer.state.spec.replay.is_queue and not trainer.channel.variables.flush(_POLL_SECONDS):
            return False
        batch = trainer.reader.poll()
        if batch is None:
            return False
        self._heartbeat.doing(Activity.TRAINING)
        self._heartbeat.updates += 1
        with trainer.log.around_update():
            self._members.get(trainer.state.name, trainer).train(batch)
        return True

    def _run_periodic_tasks(self) -> None:
        self._stop.check()
        is_new_server = self._server_id != self._heartbeat.server_id
        self._server_id = self._heartbeat.server_id
        status = self._heartbeat.take_status() if self._has_queues else None
        for name, trainer in self._trainers.items():
            policy = self._members.get(name, trainer)
            if status:
                trainer.follow_collectors(status)
            if is_new_server:
                policy.greet_server()
            policy.run_periodic_tasks()
            if trainer.awaits_confirmation and self._has_no_eval():
                trainer.awaits_confirmation = False
            if trainer.done and not trainer.concluded and not trainer.awaits_confirmation:
                self._heartbeat.doing(Activity.SAVING)
                policy.conclude()
                trainer.log.write()
            if not trainer.concluded:
                trainer.log.write_if_late()
        for frozen in self._frozen:
            if is_new_server:
                frozen.greet_server()
            frozen.run_periodic_tasks()
            if not all(trainer.concluded for trainer in self._trainers.values()):
                frozen.log.write_if_late()
        # Not at first: a run that is started again has ended until the learner that diverged is back.
        if self._has_peers and time.monotonic() > self._opened_at + _GRACE_SECONDS:
            self._heartbeat.stops_on = {"diverged"}

    def _has_no_eval(self) -> bool:
        """Whether no eval role has come in the time that a finished run waits for one."""
        if time.monotonic() < self._opened_at + self._run_spec.runtime.final_eval_timeout:
            return False
        status = self._heartbeat.status()
        return not (status and explain.alive(status, "eval"))

    def _open(self) -> None:
        self._opened_at = time.monotonic()
        config = folder.take_over(self._run_spec, self._root, self._states)
        for state in self._states:
            state.begin_generation(self._last_generation(state))
            self._serve(state)
            state.save()
            self._metrics.rewind(state.name, state.clock.env_steps, state.clock.generation)
            self._metrics.write_text(state.name, "config", config, state.clock.env_steps)
        if self._run_spec.runtime.table_format == "columns":  # An outside collector needs a policy to start from.
            self._exports.write_all()

    def _serve(self, state: PolicyState) -> None:
        if not state.spec.entry.trains:
            host = self._trainers[self._run_spec.host_of(state.name)]
            follow(state, host.state)
            train_log = TrainLog(state, self._metrics, self._heartbeat)
            self._frozen.append(FrozenPolicy(state, train_log, host, self._shards))
            return
        trainer = Trainer(
            state, TrainLog(state, self._metrics, self._heartbeat), self._shards, self._arrived, self._root
        )
        self._trainers[state.name] = trainer
        if state.spec.entry.kind == "member":
            self._members[state.name] = Member(trainer, self._shards[0], self._root)

    def _last_generation(self, state: PolicyState) -> int:
        """The newest one known outside the checkpoint, which may be old or missing."""
        subscriber = Subscriber(self._shards[0], tables.variables(state.name), state.spec.blank_acting_weights)
        published = subscriber.poll(4.0)
        return max(published.clock.generation if published else 0, self._metrics.last_generation(state.name))

    def _finish(self) -> None:
        # Collectors may leave during the export. Other learners may not, in case the server restarts meanwhile.
        if not self._has_peers:
            self._announce_end()
        for frozen in self._frozen:
            frozen.log.write()
        self._exports.write_all(must=True)
        if self._has_peers:
            self._announce_end()
            # A server that restarts has nobody else to learn these weights from.
            self._await_other_learners()
        if self._run_spec.experiment.has_eval:
            self._await_final_eval()
        # With the final score, which decides the best member of a population, and may have made a new best checkpoint.
        for name, trainer in self._trainers.items():
            self._members.get(name, trainer).save(must=True)

    def _announce_end(self) -> None:
        self._heartbeat.outcome = "finished"
        self._heartbeat.beat_now()

    def _await_other_learners(self) -> None:
        """After a restart, the server does not know of those that have finished and left."""
        patience = self._run_spec.runtime.connect_timeout
        deadline = time.monotonic() + patience

        def all_have_finished() -> bool:
            nonlocal deadline
            self._run_periodic_tasks()
            status = self._heartbeat.status()
            if not status or sum(bool(role["policies"]) for role in explain.alive(status, "train")) > 1:
                deadline = time.monotonic() + patience
            if time.monotonic() > deadline:
                log.warning(
                    f"no other learner has come for {patience:g} s (Runtime.connect_timeout), so this one ends."
                )
                return True
            return bool(status and status["outcome"] == "finished")

        self._heartbeat.wait(Activity.FOR_LEARNERS, "", all_have_finished)

    def _await_final_eval(self) -> None:
        patience = self._run_spec.runtime.final_eval_timeout
        deadline = time.monotonic() + patience

        def evaluated() -> bool:
            nonlocal deadline
            self._run_periodic_tasks()
            if all(trainer.final_eval for trainer in self._trainers.values()):
                return True
            status = self._heartbeat.status()
            # One that waits for the weights of a learner that has left will never play.
            if status and any(role["activity"] != Activity.FOR_WEIGHTS for role in explain.alive(status, "eval")):
                deadline = time.monotonic() + patience
            return time.monotonic() > deadline

        self._heartbeat.wait(Activity.FOR_EVAL, tables.candidates(self._trained[0].name), evaluated)
        if not all(trainer.final_eval for trainer in self._trainers.values()):
            log.warning(f"no eval role came within {patience:g} s, so the run ends without a final eval.")

    def _counters(self) -> dict[str, Any]:
        policies: dict[str, dict[str, float]] = {}
        for state in self._states:
            policies[state.name] = {"version": state.clock.version, "seconds": state.stopwatch.seconds}
            if state.name in self._trainers:
                policies[state.name] |= self._trainers[state.name].counters()
        return {
            "env_steps": min(state.clock.env_steps for state in self._trained),
            "train_steps": min(state.clock.train_steps for state in self._trained),
            "policies": policies,
        }


def _result(trainer: Trainer, status: str) -> dict[str, Any]:
    clock, seconds = trainer.state.clock, trainer.state.stopwatch.seconds
    counters = {"env_steps": clock.env_steps, "train_steps": clock.train_steps, "seconds": seconds}
    returns = {name: (trainer.final_eval or {}).get(name) for name in ("return_mean", "fresh_return_mean")}
    extras = {name: value for name, value in (trainer.final_eval or {}).items() if name in records.OPTIONAL_FIELDS}
    if trainer.ends_before_last_stage:
        extras["before_last_stage"] = True
    if status == "finished" and trainer.state.is_untrained:
        status = "untrained"
    return {"status": status, **counters, **returns, **extras}


def _made_no_update(state: PolicyState) -> ConfigError:
    replay = state.spec.replay
    windows = state.run_spec.experiment.num_envs * len(state.spec.env_agents)  # These fill side by side.
    needed = max(replay.batch if replay.is_queue else replay.limiter.min_size, windows) * replay.steps_per_item
    spent = f"{state.clock.env_steps:,} steps and {state.stopwatch.seconds:,.0f} s"
    return ConfigError(
        f"Policy {state.name!r} made no update in {spent}, so it is untrained. Its first update needs about "
        f"{needed:,} usable steps. Run again with more steps or time, or in a new folder with a lower warmup_steps or "
        "batch_size, or fewer envs."
    )
