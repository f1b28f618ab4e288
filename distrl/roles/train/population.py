"""The learner's side of a population: members that clone each other, and policies that only act."""

import dataclasses
import json
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.core.errors import Diverged
from distrl.core.seeds import draw_seeds
from distrl.core.types import Weights
from distrl.population.pbt import PBT, Hyperparameters, Scorecard
from distrl.population.policies import SelfPlay
from distrl.replay.messages import CollectReport, Publication, Standing
from distrl.replay.readers import Batch
from distrl.replay.tables import Tables
from distrl.replay.variables import Exchange
from distrl.roles.train.diagnostics import TrainLog
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.trainer import Channel, Trainer
from distrl.system import files

LINEAGE_FORMAT = 1
_SEED_BRANCH = 3
_FIRST_VALUES, _DONORS, _MUTATIONS = range(3)  # Branches below that.
_STANDINGS_SECONDS = 0.5  # Between two checks of whether another member has met the target.
_MOST_RESCUES = 10  # With no sound update between them. Beyond that, the hyperparameters are not the cause.
_PREFIX = "hyperparameters/"

log = logging.getLogger(__name__)


class Member(Trainer):
    """Trains one member of a PBT population.

    At the end of each period it posts its score and state. Once all members have, or half a period later, it decides
    whether to clone a better one. Each ranks the population for itself, so that there is no coordinator to lose.
    """

    def __init__(self, state: PolicyState, log: TrainLog, shards: Sequence[Tables], arrived: threading.Event) -> None:
        super().__init__(state, log, shards, arrived)
        pbt = state.run_spec.policy_settings.population
        assert isinstance(pbt, PBT)
        self._pbt = pbt
        self._exchange = Exchange(shards[0], state.name, state.run_spec.members)
        self._scorecard = Scorecard(pbt.min_episodes)
        self._period = state.clock.env_steps // pbt.period  # The latest that it has posted a score for.
        self._decided = self._period  # The latest period that it has made its decision for.
        self._read_at = 0.0  # When it last read the standings.
        self._read_at_step = -1
        self._ranked: dict[str, Standing] = {}  # The standings at the latest decision.
        self._rescues = 0
        values = pbt.first_values(state.spec.entry.number, self._seed(_FIRST_VALUES))
        if self._num_clones():
            values = pbt.resumed_values(values, state.lineage[-1]["hyperparameters"])
        self._use(values)
        if not (state.has_resumed and state.lineage and state.lineage[-1]["hyperparameters"] == values):
            self._add_to_lineage("start")
        self.save()

    def train(self, batch: Batch) -> None:
        """Trains on one batch. If that diverges, it goes on from the best other member's state."""
        before = self.state.clock.train_steps
        try:
            super().train(batch)
            self.state.weights()  # Raises here if they are not finite, so that nothing later does.
        except Diverged:
            self._rescues += 1
            if not self._pbt.replaced_share or self._rescues > _MOST_RESCUES or not self._clone_best():
                raise
        else:
            if self.is_sound and self.state.clock.train_steps > before:
                self._rescues = 0

    def run_periodic_tasks(self) -> None:
        super().run_periodic_tasks()
        self._exchange.flush()
        if self.done:
            return
        steps = self.state.clock.env_steps
        if steps // self._pbt.period > self._period and self.is_sound:
            self._period = steps // self._pbt.period
            own_games = self._scorecard.close_period()
            # The return of a game against itself says nothing, so eval's against fixed opponents counts.
            has_opponents = "rating" in self.candidates.latest_result
            self._set_score(self.state.scores.in_eval if has_opponents else own_games)
            self._post()
        is_deciding = self._decided < self._period and steps != self._read_at_step
        has_target = self.state.run_spec.experiment.stop_at_return is not None
        is_due = self.state.run_spec.runtime.is_deterministic or time.monotonic() > self._read_at + _STANDINGS_SECONDS
        if is_deciding or (has_target and is_due):
            self._read_at = time.monotonic()
            self._read_at_step = steps
            self._decide(self._exchange.standings())

    def on_new_server(self) -> None:
        super().on_new_server()
        self._post()

    def on_collect_report(self, report: CollectReport) -> None:
        super().on_collect_report(report)
        if report.generation == self.state.clock.generation:
            self._scorecard.add(report.own_episodes, report.own_returns)

    def conclude(self) -> None:
        super().conclude()
        self._post()

    def save(self, must: bool = False) -> None:
        """Writes a checkpoint, and then the lineage, so that its file never has a clone that a restart undoes."""
        super().save(must)
        state = self.state
        self.log.totals["population/clones"] = self._num_clones()
        rows = (json.dumps(event | {"format": LINEAGE_FORMAT}) + "\n" for event in state.lineage)
        with state.checkpoints.saving(must):
            files.write_text(state.root / "train" / "lineage" / f"{state.name}.jsonl", "".join(rows))

    def _num_clones(self) -> int:
        return sum(event["event"] != "start" for event in self.state.lineage)

    def _set_score(self, score: float | None) -> None:
        self.state.scores.in_training = score
        self.log.totals.pop("population/score", None)
        if score is not None:
            self.log.totals["population/score"] = score

    def _seed(self, *branch: int) -> int:
        return draw_seeds(1, self.state.run_spec.experiment.seed, _SEED_BRANCH, *branch)[0]

    def _use(self, values: Hyperparameters) -> None:
        self._values = values
        self.state.algorithm = self.state.spec.algorithm.with_values(values)

    def _cloneable_state(self) -> Weights:
        """Returns the learner's state, with the hyperparameters as further arrays."""
        return self.state.learner.state() | {_PREFIX + name: np.array(value) for name, value in self._values.items()}

    def _post(self) -> None:
        """Tells the other members its standing, and offers them its state if that is sound."""
        state = self.state
        standing = Standing(self._period, state.scores.in_training, self.done, state.has_met_target)
        offer = Publication(dataclasses.replace(state.clock), self._cloneable_state()) if self.is_sound else None
        self._exchange.post(standing, offer)

    def _decide(self, standings: dict[str, Standing]) -> None:
        """Finishes if any member has met the target. Otherwise it clones a better one, if it is time and it is bad."""
        if any(standing.solved for standing in standings.values()):
            self.is_told_to_finish = self.is_sound
            return
        num_posted = sum(standing.period >= self._period or standing.done for standing in standings.values())
        is_overdue = self.state.clock.env_steps % self._pbt.period >= self._pbt.period / 2
        if self._decided < self._period and (num_posted == len(self.state.run_spec.members) or is_overdue):
            # A standing counts once, or a member that is down would be the worst for ever. One that is only behind,
            # as after a restart, goes on posting and so takes part.
            scores = {
                name: standing.score
                for name, standing in standings.items()
                if standing.done or standing != self._ranked.get(name)
            }
            self._decided = self._period
            self._ranked = standings
            donors = self._pbt.choose_donors(scores, self._seed(_DONORS, self._period))
            if donor := donors.get(self.state.name):
                self._clone(donor, "clone", scores[donor])

    def _clone_best(self) -> bool:
        """Clones the best other member whose state can be had, and returns whether there was one."""
        name = self.state.name
        scores = {other: standing.score for other, standing in self._exchange.standings().items() if other != name}
        for donor in sorted(scores, key=lambda other: math.inf if (score := scores[other]) is None else -score):
            if self._clone(donor, "diverged", scores[donor]):
                log.warning(f"{name} diverged, and goes on from the state of {donor}.")
                return True
        return False

    def _clone(self, donor: str, event: str, donor_score: float | None) -> bool:
        """Takes a donor's state and mutates its hyperparameters. Returns whether that state could be fetched."""
        state = self.state
        fetched = self._exchange.fetch(donor, self._cloneable_state())
        if not fetched:
            log.warning(f"{state.name} could not fetch the state of {donor}, and keeps its own.")
            return False
        inherited = {name: float(fetched.weights[_PREFIX + name]) for name in self._values}
        seed = self._seed(_MUTATIONS, state.spec.entry.number, len(state.lineage))
        self._use(self._pbt.mutate(inherited, seed))
        self.start_generation(fetched.weights)
        self._add_to_lineage(
            event,
            score=state.scores.in_training,
            parent_score=donor_score,
            parent=donor,
            parent_generation=fetched.clock.generation,
            parent_env_steps=fetched.clock.env_steps,
        )
        # The posted score stands until the next period, so that members that decide later see the same ranking.
        self._scorecard = Scorecard(self._pbt.min_episodes)
        self._set_score(None)
        self.save()
        log.info(f"{state.name} took the state of {donor}, with {self._values}.")
        return True

    def _add_to_lineage(self, event: str, **details: Any) -> None:
        state = self.state
        row = {
            "time": time.time(),
            "policy": state.name,
            "env_steps": state.clock.env_steps,
            "generation": state.clock.generation,
        }
        state.lineage.append(row | {"event": event, **details, "hyperparameters": self._values})


def follow_clock(frozen: PolicyState, host: PolicyState) -> None:
    """Gives a frozen policy, which has no steps of its own, the env steps of its host."""
    # Never backwards: it may have trained in this folder before, and its newest checkpoint must stay the newest.
    frozen.clock.env_steps = max(frozen.clock.env_steps, host.clock.env_steps)


class FrozenPolicy:
    """Serves a policy that acts and never trains: a frozen one, or a past version in self-play.

    It logs by the env steps of its `host`, a trained policy. Past versions take the host's weights in turn, one each
    period.
    """

    def __init__(self, state: PolicyState, log: TrainLog, shards: Sequence[Tables], host: Trainer) -> None:
        self.state = state
        self.log = log
        self._host = host
        self._channel = Channel(state, shards)
        state.resumed_at.env_steps = state.clock.env_steps
        self._turns = self._turns_due()
        if state.spec.entry.kind == "past" and not state.has_resumed:
            state.load(host.state.checkpoint())

    def on_new_server(self) -> None:
        self._channel.on_new_server()
        self._publish()

    def run_periodic_tasks(self) -> None:
        """Logs the collectors' reports, and takes the host's weights if it is this past version's turn."""
        follow_clock(self.state, self._host.state)
        for report in self._channel.take_reports():
            if isinstance(report, CollectReport):
                self.log.add_collected(report)
        if self._turns_due() > self._turns and self._host.is_sound:
            self._turns = self._turns_due()
            self.state.load(self._host.state.checkpoint())
            self._publish()
            self.state.save()

    def close(self) -> None:
        self._channel.close()
        self.log.close()

    def _publish(self) -> None:
        self._channel.publish()
        self._channel.publish_candidate(self.state.weights())

    def _turns_due(self) -> int:
        """Returns how often this past version should have taken the host's weights by now."""
        entry = self.state.spec.entry
        if entry.kind != "past":
            return 0
        self_play = self.state.run_spec.policy_settings.population
        assert isinstance(self_play, SelfPlay)
        entries = [spec.entry for spec in self.state.run_spec.policies.values()]
        versions = [other for other in entries if (other.base, other.kind) == (entry.base, "past")]
        periods = self.state.clock.env_steps // self_play.period
        return len(range(versions.index(entry), periods, len(versions)))
