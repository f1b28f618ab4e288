"""Trains one policy: updates it from batches, publishes its weights, and decides when it is done."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.core.algorithm import acting_weights
from distrl.core.types import Weights, steps_of
from distrl.learning.rewards import UNIT_METRIC
from distrl.monitoring.status import Status
from distrl.replay import messages, tables
from distrl.replay.messages import CollectReport, EvalReport, Publication, Request
from distrl.replay.readers import Batch, Mailbox
from distrl.replay.tables import Tables
from distrl.replay.variables import FrozenWeightsPublisher, Publisher, ShardedPublisher, as_stock_variables
from distrl.roles.train.batches import BatchSource
from distrl.roles.train.diagnostics import Diagnostics, TrainLog
from distrl.roles.train.policy_state import Period, PolicyState
from distrl.roles.train.scores import Candidates, CollectedReturns


class Trainer:
    """Trains one policy.

    Attributes:
        state: The policy's weights, clock and checkpoints.
        log: Its rows of metrics.
        batches: Where its batches come from. That sets `arrived` whenever it has one.
        channel: Where its weights go, and where reports about it come from.
        candidates: The checkpoints that eval may play, and eval's latest result.
        collected: What takes the place of eval's results, in a run without eval.
        is_told_to_finish: Whether another policy, or a callback, has ended the run.
        has_concluded: Whether the final weights are published and saved.
    """

    def __init__(self, state: PolicyState, log: TrainLog, shards: Sequence[Tables], arrived: threading.Event) -> None:
        experiment = state.run_spec.experiment
        self.state = state
        self.log = log
        self.batches = BatchSource(state, shards, arrived)
        self.channel = Channel(state, shards)
        self.candidates = Candidates()
        self.collected: CollectedReturns | None = None
        if not experiment.has_eval and not state.spec.replay.is_offline:
            start = (state.clock, state.scores.in_eval, state.env_parameters())
            self.collected = CollectedReturns(state.run_spec, state.root, state.name, *start)
        self.is_told_to_finish = False
        self.has_concluded = False
        self._loss_guard = LossGuard(state)
        self._diagnostics = Diagnostics(state, log, shards[0])
        self._evals = Period(experiment.eval_period, state.clock.env_steps)
        self._saves = Period(experiment.save_period, state.clock.env_steps)
        log.totals["train/empty_batches"] = 0.0

    @property
    def is_sound(self) -> bool:
        """Whether the latest loss was within `max_loss`. Other weights are neither saved nor published."""
        return not self._loss_guard.high_losses

    @property
    def done(self) -> bool:
        """Whether training should end. At the limit of steps or time, it goes on until the weights are sound."""
        state = self.state
        may_finish = self.is_told_to_finish and not state.is_untrained
        return state.has_met_target or may_finish or (state.has_reached_its_end and self.is_sound)

    @property
    def final_eval(self) -> EvalReport | None:
        """Eval's report on the final weights, once that has come."""
        candidate = self.channel.candidates.latest
        report = self.candidates.latest_report
        is_final = candidate and candidate.final and report and report.version == candidate.clock.version
        return report if is_final else None

    def train(self, batch: Batch) -> None:
        """Updates the policy from one batch, moves the clock, checks the loss, and publishes the new weights."""
        state = self.state
        clock = state.clock
        replay = state.spec.replay
        chances = batch.chances if replay.mixture.prioritized else None
        self._diagnostics.before_update(batch.items, chances)
        hyper = state.hyperparameters()
        update = state.learner.update(batch.items, clock, hyper, chances)

        num_updates = len(update.losses)
        clock.train_steps += num_updates
        if state.spec.counts_rows:
            clock.env_steps += int(steps_of(batch.items).sum())
        elif replay.is_offline:
            clock.env_steps += num_updates
        if state.multipliers and clock.env_steps >= getattr(state.algorithm, "actor_delay", 0):
            progress = clock.env_steps / (state.run_spec.experiment.max_env_steps or math.inf)
            state.multipliers.add_updates(num_updates, progress)
            if progress >= 0.5:
                state.multipliers.check_reported()

        # Absurd rewards would stay in replay. A queue forgets them, and PPO takes returns of any size.
        reward_unit = 0.0 if replay.is_queue else update.metrics.get(UNIT_METRIC, 0.0)
        self._loss_guard.check(update.losses, reward_unit)
        self.batches.staleness.check(update.metrics)
        self.log.add_update(update, batch.items, hyper)
        if not num_updates or replay.is_offline:
            return

        self.batches.priorities.write(batch, update.priorities)
        # Off-policy collectors pull once a round, so publishing more often than they report would be wasted.
        published = self.channel.variables.latest
        is_wanted = replay.is_queue or not published or clock.env_steps != published.clock.env_steps
        is_first = clock.train_steps == num_updates
        if self.is_sound and (is_wanted or is_first):
            self._publish()

    def run_periodic_tasks(self) -> None:
        """Handles the reports that have come, and publishes a candidate or saves if that is due."""
        for report in self.channel.take_reports():
            if isinstance(report, CollectReport):
                self.on_collect_report(report)
            elif isinstance(report, EvalReport) and report.generation == self.state.clock.generation:
                self.on_eval_report(report)
            elif isinstance(report, Request) and not self.done:
                self._on_callback_request(report)
        if self.done:
            return
        self._diagnostics.report_held_out_loss()
        if self.is_sound and self._evals.is_due(self.state.clock):
            self.publish_candidate()
        if self._saves.is_due(self.state.clock):
            self.save()

    def on_new_server(self) -> None:
        """Publishes to a server that has just started, or that this learner has just met."""
        self.channel.on_new_server()
        self._publish()
        if self.channel.candidates.latest:
            self.channel.candidates.publish(self.channel.candidates.latest)
        elif self.state.scores.awaits_confirmation or not self.done:
            self.publish_candidate()

    def on_status(self, status: Status) -> None:
        """Fits rounds and batches to the collectors that the run has now, and tells those."""
        if not self.done and self.batches.fit_to_collectors(status) and self.channel.variables.latest:
            self._publish()

    def on_collect_report(self, report: CollectReport) -> None:
        """Counts a collector's steps and episodes."""
        state = self.state
        # When time runs out during an update, the steps that it has trained on may not have been reported yet.
        is_counting = not self.done or (state.is_out_of_time and not self.has_concluded)
        if is_counting and not state.spec.counts_rows:
            state.clock.env_steps += report.env_steps
        if state.spec.replay.limiter.drops:
            self.log.totals["collect/env_steps"] += report.env_steps
        self.log.add_collected(report)
        if state.multipliers:
            state.multipliers.add_episodes(report)
        if self.collected:
            self.collected.add(report)

    def on_eval_report(self, report: EvalReport) -> None:
        """Records eval's result. If that meets the target, training ends with the weights that eval has played."""
        state = self.state
        checkpoint = self.candidates.take(report)
        if report.result is None:
            return
        self._diagnostics.ask_for_held_out_items()
        if checkpoint and state.multipliers and (not self.collected or self.collected.is_greedy):
            state.multipliers.add_eval(report.result, checkpoint.state)
        meets_target = state.scores.add_eval(report, checkpoint, state.last_env_parameters())
        if self.final_eval and state.run_spec.experiment.has_eval:
            state.scores.final = (state.clock.train_steps, report.result["return_mean"])
        if checkpoint and meets_target and not self.done:
            # Training has moved on while eval played, and not necessarily for the better.
            state.load(checkpoint)
            state.scores.at_target = checkpoint.eval_return
            self._loss_guard.high_losses = 0

    def publish_candidate(self) -> None:
        """Gives eval the weights as they stand. In a run without eval, it scores them in another way."""
        state = self.state
        self._evals.done_at = state.clock.env_steps
        published = self.channel.variables.latest
        if self.has_concluded or not published or state.clock.train_steps != published.clock.train_steps:
            self._publish()
        checkpoint = state.checkpoint()
        self.candidates.add(checkpoint)
        self.channel.publish_candidate(checkpoint.weights, final=self.has_concluded)
        if self.batches.held_out:
            self._diagnostics.score_by_held_out_loss(checkpoint, self.batches.held_out)
        if self.collected:
            was_greedy = self.collected.is_greedy
            report = self.collected.report(state.clock, self.has_concluded, state.env_parameters())
            if self.collected.is_greedy != was_greedy:
                state.scores.forget_best()
            if report:
                self.on_eval_report(report)

    def save(self, must: bool = False) -> None:
        """Writes a checkpoint, if the weights are sound."""
        if self.is_sound:
            self._saves.done_at = self.state.clock.env_steps
            self.state.save(must)

    def conclude(self) -> None:
        """Publishes and saves the weights as final, which also tells collectors to stop writing for this policy."""
        if self.state.multipliers and self.state.clock.train_steps:
            self.state.multipliers.check_reported()
        self.has_concluded = True
        self.state.stopwatch.stop()
        self.publish_candidate()
        self.save(must=True)

    def start_generation(self, learner_state: Weights) -> None:
        """Goes on from another learner's state. What has been collected until now is stale."""
        state = self.state
        state.learner.load(learner_state)
        state.clock.generation += 1
        state.resumed_at.env_steps = state.clock.env_steps
        state.has_diverged = False
        state.scores.in_eval = None
        self._loss_guard.high_losses = 0
        self.batches.staleness.expects_stale = True
        self._publish()

    def counters(self) -> dict[str, float]:
        """Returns what heartbeats say about this policy."""
        latest_return = self.candidates.latest_result.get("return_mean")
        counters = {"held": self.batches.reader.held, "lag": self.log.lag, "return_mean": latest_return}
        return {name: value for name, value in counters.items() if value is not None}

    def close(self) -> None:
        """Ends the threads that read and log for this policy."""
        self.batches.reader.close()
        self.channel.close()
        self.log.close()

    def _publish(self) -> None:
        """Gives collectors the weights as they stand, or the last sound ones again."""
        published = self.channel.variables.latest
        if published and not self.is_sound:
            self.channel.variables.publish(published)
        else:
            priority = self.batches.priorities.highest
            self.channel.publish(final=self.has_concluded, priority=priority, most_envs=self.batches.fit.most_envs)

    def _on_callback_request(self, request: Request) -> None:
        before = self.state.env_parameters()
        self.is_told_to_finish = request.finish
        self.state.chosen_parameters |= request.env_parameters
        if self.state.env_parameters() != before:
            self._publish()


class Channel:
    """A policy's tables, from the learner's side: weights go out, and reports come in."""

    def __init__(self, state: PolicyState, shards: Sequence[Tables]) -> None:
        self.variables = ShardedPublisher(shards, tables.variables(state.name))
        self.candidates = Publisher(shards[0], tables.candidates(state.name))
        self.servers = 0  # How many it has published to.
        self._state = state
        self._frozen_weights = FrozenWeightsPublisher(shards, state.name)
        self._stock: Publisher | None = None  # For TF-Agents programs.
        if state.spec.by_field:
            self._stock = Publisher(shards[0], tables.variable_container(state.name), as_stock_variables)
        self._reports = [Mailbox(shard, tables.reports(state.name), messages.decode) for shard in shards]

    def on_new_server(self) -> None:
        self.servers += 1
        self._frozen_weights.send_again()

    def publish(self, **fields: Any) -> None:
        """Gives collectors the weights as they stand, as a new version. `fields` are those of `Publication`."""
        weights = self._state.weights()
        self._state.clock.version += 1
        publication = self._publication(weights, **fields)
        self.variables.publish(publication._replace(weights=acting_weights(publication.weights)))
        if self._stock:
            self._stock.publish(publication._replace(weights=acting_weights(weights)))

    def publish_candidate(self, weights: Weights, final: bool = False) -> None:
        self.candidates.publish(self._publication(weights, final=final))

    def take_reports(self) -> list[Any]:
        """Returns the reports that have come. It also sends any weights that were waiting for the server."""
        self._frozen_weights.flush(0)
        self.variables.flush(0)
        self.candidates.flush(0)
        if self._stock:
            self._stock.flush(0)
        return [report for mailbox in self._reports for report in mailbox.take()]

    def close(self) -> None:
        """Stops reading reports. Weights that are on their way still arrive."""
        for mailbox in self._reports:
            mailbox.close()

    def _publication(self, weights: Weights, **fields: Any) -> Publication:
        state = self._state
        whole = Publication(
            dataclasses.replace(state.clock),
            weights,
            resumed_at=state.resumed_at.env_steps,
            servers=self.servers,
            env_parameters=state.env_parameters(),
            **fields,
        )
        return self._frozen_weights.split_off(whole)


class LossGuard:
    """Notices that training has diverged."""

    def __init__(self, state: PolicyState) -> None:
        self.high_losses = 0  # In a row.
        self._state = state

    def check(self, losses: np.ndarray, reward_unit: float = 0.0) -> None:
        """Raises `Diverged` if a loss is not finite, or if losses stay above `max_loss`.

        Losses count in `reward_unit`, which would hide absurd rewards, so that has the same limit.
        """
        if not np.isfinite(losses).all():
            raise self._state.diverged("the loss is NaN or infinite")
        experiment = self._state.run_spec.experiment
        limit = experiment.max_loss or np.inf
        patience = experiment.max_loss_patience
        is_absurd = reward_unit > limit
        for is_high in (is_absurd | (np.abs(losses) > limit)).tolist():
            self.high_losses = self.high_losses + 1 if is_high else 0
            if self.high_losses >= patience:
                what = f"the size of the rewards, {reward_unit:.2g}," if is_absurd else "the loss"
                cause = f"{what} was above Experiment.max_loss, {limit:g}, for {patience} updates running"
                raise self._state.diverged(cause)
