"""Trains one policy: updates it, publishes it, and decides when it is done."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from distrl.core.types import Weights, steps_of
from distrl.learning.devices import visible_devices
from distrl.learning.lag import SLOW_METRIC
from distrl.learning.neural import NeuralLearner
from distrl.learning.rewards import UNIT_METRIC
from distrl.monitoring.status import Status
from distrl.networks.staging import stage
from distrl.replay import tables
from distrl.replay.messages import CollectReport, EvalReport, Request
from distrl.replay.readers import Batch, BatchReader, PriorityWriter
from distrl.replay.tables import Tables
from distrl.roles.train.candidates import Candidates
from distrl.roles.train.channel import Channel
from distrl.roles.train.collected_returns import CollectedReturns
from distrl.roles.train.dataset_reader import DatasetReader
from distrl.roles.train.diagnostics import Diagnostics
from distrl.roles.train.guards import LossGuard, StalenessGuard
from distrl.roles.train.held_out_choice import HeldOutChoice
from distrl.roles.train.period import Period
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.round_fit import RoundFit
from distrl.roles.train.train_log import TrainLog
from distrl.roles.train.workers.leader import SharedLearner, SharedReader
from distrl.saving.checkpoints import Checkpoint


def _reader_for(
    state: PolicyState, shards: Sequence[Tables], arrived: threading.Event
) -> BatchReader | SharedReader | DatasetReader:
    spec, learner, devices = state.spec, state.learner, visible_devices()
    source = (shards, tables.pools(state.name, spec.replay), spec.replay, spec.layout, arrived)
    if state.dataset:
        return DatasetReader(state, state.dataset, arrived, None if spec.replay.is_offline else BatchReader(*source))
    if isinstance(learner, SharedLearner):
        return SharedReader(learner, BatchReader(*source, learner.peers.place.share_of), arrived)
    # A queue is not sampled ahead, so there is no update for its copy to overlap.
    if devices.has_gpu and isinstance(learner, NeuralLearner) and not spec.replay.is_queue:
        return BatchReader(*source, prepare=lambda items: stage(items, devices.names[0]))
    return BatchReader(*source)


class Trainer:
    """`arrived` is set whenever `reader` has a batch."""

    def __init__(
        self, state: PolicyState, log: TrainLog, shards: Sequence[Tables], arrived: threading.Event, root: Path
    ) -> None:
        self.state, self.log, self.channel = state, log, Channel(state, shards)
        self.retired = False  # Another policy, or a callback, has ended the run.
        self.concluded = False
        # The env's code may have changed since a resumed run met its target, so eval has to confirm that.
        is_checkable = state.run_spec.experiment.has_eval and state.spec.entry.kind != "member"
        self.awaits_confirmation = is_checkable and state.reached_return is not None
        self.collect_listeners: list[Callable[[CollectReport], None]] = [log.add_collected]
        replay, self._experiment = state.spec.replay, state.run_spec.experiment
        self.reader = _reader_for(state, shards, arrived)
        self._priorities = PriorityWriter(shards, state.name, replay)
        self._losses, self._staleness = LossGuard(state), StalenessGuard(state.name)
        self._candidates = Candidates(state)
        self._diagnostics = Diagnostics(state, log, shards[0])
        self._evals = Period(self._experiment.eval_period, state.clock.env_steps)
        self._saves = Period(self._experiment.save_period, state.clock.env_steps)
        self.collected: CollectedReturns | None = None
        held_out = self.reader.held_out if isinstance(self.reader, DatasetReader) else None
        self._choice = HeldOutChoice(state, log, held_out) if held_out else None
        if not self._experiment.has_eval and not replay.is_offline:
            self.collected = CollectedReturns(state, root / "eval")
            self.collect_listeners.append(self.collected.add)
        self._rounds = RoundFit(state.spec) if replay.is_queue and not replay.limiter.drops else None
        log.totals["train/empty_batches"] = 0.0

    @property
    def is_sound(self) -> bool:
        """Weights whose loss is too high are neither saved nor passed on."""
        return not self._losses.high_losses

    @property
    def done(self) -> bool:
        """Whether training should end. It goes on until too high a loss falls or diverges."""
        state = self.state
        is_told_to = self.retired and not state.is_untrained
        return state.reached_return is not None or is_told_to or (state.has_reached_its_end and self.is_sound)

    @property
    def faces_opponents(self) -> bool:
        """Whether eval's return is against fixed opponents, since that of its own games says nothing."""
        report = self._candidates.latest_result
        return bool(report and report.result and "rating" in report.result)

    @property
    def final_eval(self) -> dict[str, float] | None:
        candidate, report = self.channel.candidates.latest, self._candidates.latest_result
        if candidate and candidate.final and report and report.version == candidate.clock.version:
            return report.result
        return None

    @property
    def ends_before_last_stage(self) -> bool:
        """Whether the final eval played an earlier stage of a curriculum than its last."""
        report = self._candidates.latest_result
        return bool(self.final_eval and report and not self._is_on_last_stage(report))

    def train(self, batch: Batch) -> None:
        state, clock = self.state, self.state.clock
        chances = batch.chances if state.spec.replay.mixture.prioritized else None
        self._diagnostics.before_update(batch.items, chances)
        hyper = state.hyperparameters()
        update = state.learner.update(batch.items, clock, hyper, chances)
        clock.train_steps += len(update.losses)
        if state.spec.counts_rows:
            clock.env_steps += int(steps_of(batch.items).sum())
        elif state.spec.replay.is_offline:
            clock.env_steps += len(update.losses)
        # Absurd rewards would stay in replay. A queue forgets them, and PPO takes returns of any size.
        reward_unit = 0.0 if state.spec.replay.is_queue else update.metrics.get(UNIT_METRIC, 0.0)
        self._losses.check(update.losses, reward_unit)
        self._staleness.check(update.metrics.get("policy/masked_share", 0.0), update.metrics.get(SLOW_METRIC, 0.0))
        self.log.add_update(update, batch.items, hyper)
        if not len(update.losses) or state.spec.replay.is_offline:
            return
        self._priorities.write(batch, update.priorities)
        # Off-policy collectors pull once a round, so publishing more often than they report would be wasted.
        published = self.channel.variables.latest
        is_news = state.spec.replay.is_queue or not published or clock.env_steps != published.clock.env_steps
        is_first = clock.train_steps == len(update.losses)
        if self.is_sound and (is_news or is_first):
            self._publish()

    def follow_collectors(self, status: Status) -> None:
        if self._rounds and not self.done and self._rounds.follow(status):
            assert not isinstance(self.reader, DatasetReader)
            self.reader.resize(self._rounds.fit.batch)
            if self.channel.variables.latest:
                self._publish()

    def greet_server(self) -> None:
        """Publishes to a server that has just started, or that this learner has just met."""
        self.channel.servers += 1
        self._publish()
        if self.channel.candidates.latest:
            self.channel.candidates.publish(self.channel.candidates.latest)
        elif self.awaits_confirmation or not self.done:
            self.publish_candidate()

    def run_periodic_tasks(self) -> None:
        for report in self.channel.take_reports():
            if isinstance(report, CollectReport):
                self._hear_collector(report)
            elif isinstance(report, EvalReport) and report.generation == self.state.clock.generation:
                self._hear_eval(report)
            elif isinstance(report, Request) and not self.done:
                self._hear_callbacks(report)
        if self.done:
            return
        self._diagnostics.report_held_out_loss()
        if self.is_sound and self._evals.is_due(self.state.clock):
            self.publish_candidate()
        if self._saves.is_due(self.state.clock):
            self.save()

    def publish_candidate(self) -> None:
        clock, published = self.state.clock, self.channel.variables.latest
        self._evals.done_at = clock.env_steps
        if self.concluded or not published or clock.train_steps != published.clock.train_steps:
            self._publish()
        checkpoint = self.state.checkpoint()
        self._candidates.add(checkpoint)
        self.channel.publish_candidate(checkpoint.weights, final=self.concluded)
        if self._choice:
            self._choice.judge(checkpoint)
        if self.collected:
            was_greedy = self.collected.is_greedy
            report = self.collected.report(clock, self.concluded, self.state.env_parameters())
            if self.collected.is_greedy != was_greedy:
                self._candidates.forget_best()
            if report:
                self._hear_eval(report)

    def save(self, must: bool = False) -> None:
        if self.is_sound:
            self._saves.done_at = self.state.clock.env_steps
            self.state.save(must)

    def conclude(self) -> None:
        """Marks the weights as final, which also tells collectors to stop writing for this policy."""
        self.concluded = True
        self.state.stopwatch.stop()
        self.publish_candidate()
        self.save(must=True)

    def start_generation(self, learner_state: Weights) -> None:
        """Goes on from another learner's state. What was collected until now is stale."""
        state = self.state
        state.learner.load(learner_state)
        state.clock.generation += 1
        state.resumed_at.env_steps = state.clock.env_steps
        state.has_diverged, state.eval_score = False, None
        self._losses.high_losses, self._staleness.expects_stale = 0, True
        self._publish()

    def counters(self) -> dict[str, float]:
        """For heartbeats."""
        known = {"held": self.reader.held, "lag": self.log.lag, "return_mean": self._candidates.latest_return}
        return {name: value for name, value in known.items() if value is not None}

    def _publish(self) -> None:
        if self.is_sound or not self.channel.variables.latest:
            most_envs = self._rounds.fit.most_envs if self._rounds else 0
            self.channel.publish(final=self.concluded, priority=self._priorities.highest, most_envs=most_envs)
        else:
            self.channel.variables.publish(self.channel.variables.latest)

    def _hear_collector(self, report: CollectReport) -> None:
        # When time runs out during an update, the steps that it has trained on may not have been reported yet.
        is_counting = not self.done or (self.state.is_out_of_time and not self.concluded)
        if not self.state.spec.counts_rows and is_counting:
            self.state.clock.env_steps += report.env_steps
        if self.state.spec.replay.limiter.drops:
            self.log.totals["collect/env_steps"] += report.env_steps
        for listener in self.collect_listeners:
            listener(report)

    def _hear_callbacks(self, request: Request) -> None:
        before = self.state.env_parameters()
        self.retired = request.finish
        self.state.chosen_parameters |= request.env_parameters
        if self.state.env_parameters() != before:
            self._publish()

    def _hear_eval(self, report: EvalReport) -> None:
        state, checkpoint = self.state, self._candidates.hear(report)
        if report.result is None:
            return
        self._diagnostics.ask_for_held_out_items()
        state.eval_score = mean = report.result["return_mean"]
        if self.final_eval and self._experiment.has_eval:
            state.final_score = (state.clock.train_steps, mean)
        meets_target = checkpoint is not None and self._meets_target(checkpoint, report)
        if self.awaits_confirmation:
            self.awaits_confirmation, state.reached_return = False, mean if meets_target else None
        elif checkpoint and meets_target and not self.done:
            # Training has moved on while eval played, and not necessarily for the better.
            state.take_over(checkpoint)
            state.reached_return, self._losses.high_losses = mean, 0

    def _meets_target(self, checkpoint: Checkpoint, report: EvalReport) -> bool:
        target, mean = self._experiment.stop_at_return, checkpoint.eval_return
        if target is None or mean is None or mean < target:
            return False
        is_trained = checkpoint.clock.train_steps or not checkpoint.state
        is_flattered = mean < 0 and checkpoint.cut_at and report.episode_limit  # A cut episode is spared its costs.
        return bool(self._is_on_last_stage(report) and is_trained and not is_flattered)

    def _is_on_last_stage(self, report: EvalReport) -> bool:
        return report.env_parameters in (None, self.state.last_env_parameters())
