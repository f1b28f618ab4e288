"""A member of a population. Each one ranks the population for itself, so that there is no coordinator to lose."""

import dataclasses
import json
import logging
import math
import time
from pathlib import Path
from typing import Any

import numpy as np

from distrl.acting.driver import draw_seeds
from distrl.core.errors import Diverged
from distrl.core.types import Weights
from distrl.population.pbt import PBT, Hyperparameters, Scorecard
from distrl.replay.messages import CollectReport, Publication, Standing
from distrl.replay.readers import Batch
from distrl.replay.tables import Tables
from distrl.replay.variables import Exchange
from distrl.roles.train.trainer import Trainer
from distrl.system import files

LINEAGE_FORMAT = 1
_SEED_BRANCH = 3
_FIRST_VALUES, _DONORS, _MUTATIONS = range(3)
_LOOK_SECONDS = 0.5
_MOST_RESCUES = 10  # With no sound update between them. Beyond that, the hyperparameters are not the cause.
_PREFIX = "hyperparameters/"

log = logging.getLogger(__name__)


class Member:
    """At the end of each period it posts its score and state. It decides once all have, or half a period later."""

    def __init__(self, trainer: Trainer, connection: Tables, root: Path) -> None:
        self.trainer, self._state = trainer, trainer.state
        state, pbt = trainer.state, trainer.state.run_spec.policy_settings.population
        assert isinstance(pbt, PBT)
        self._pbt, self._exchange = pbt, Exchange(connection, state.name, state.run_spec.members)
        self._lineage_path = root / "train" / "lineage" / f"{state.name}.jsonl"
        self._scorecard = Scorecard(pbt.min_episodes)
        self._period = self._decided = state.clock.env_steps // pbt.period
        self._looked = (0.0, -1)  # At the standings: when, and at which env step.
        self._ranked: dict[str, Standing] = {}  # As they were at the latest decision.
        self._rescues = 0
        trainer.collect_listeners.append(self._hear_collector)
        values = pbt.first_values(state.spec.entry.number, self._seed(_FIRST_VALUES))
        if self._clones():
            values = pbt.resumed_values(values, state.lineage[-1]["hyperparameters"])
        self._use(values)
        if not (state.has_resumed and state.lineage and state.lineage[-1]["hyperparameters"] == values):
            self._note("start")
        self.save()

    def greet_server(self) -> None:
        self.trainer.greet_server()
        self._post()

    def train(self, batch: Batch) -> None:
        """A member that diverges is only the worst of its population."""
        before = self._state.clock.train_steps
        try:
            self.trainer.train(batch)
            self._state.weights()  # Raises if they are not finite, so that nothing later can come across that.
        except Diverged:
            self._rescues += 1
            if not self._pbt.replaced_share or self._rescues > _MOST_RESCUES or not self._clone_best():
                raise
        else:
            if self.trainer.is_sound and self._state.clock.train_steps > before:
                self._rescues = 0

    def run_periodic_tasks(self) -> None:
        self.trainer.run_periodic_tasks()
        self._exchange.flush()
        if self.trainer.done:
            return
        steps = self._state.clock.env_steps
        if steps // self._pbt.period > self._period and self.trainer.is_sound:
            self._period = steps // self._pbt.period
            own_games = self._scorecard.close_period()
            self._set_score(self._state.eval_score if self.trainer.faces_opponents else own_games)
            self._post()
        deciding = self._decided < self._period and steps != self._looked[1]
        has_target = self._state.run_spec.experiment.stop_at_return is not None
        if deciding or (has_target and time.monotonic() > self._looked[0] + _LOOK_SECONDS):
            self._looked = (time.monotonic(), steps)
            self._decide(self._exchange.standings())

    def conclude(self) -> None:
        self.trainer.conclude()
        self._post()

    def save(self, must: bool = False) -> None:
        """Writes a checkpoint, and then its lineage, so that the file never has a clone that a restart undoes."""
        self.trainer.save(must)
        self.trainer.log.totals["population/clones"] = self._clones()
        rows = (json.dumps(event | {"format": LINEAGE_FORMAT}) + "\n" for event in self._state.lineage)
        with self._state.saving(must):
            files.write_text(self._lineage_path, "".join(rows))

    def _hear_collector(self, report: CollectReport) -> None:
        if report.generation == self._state.clock.generation:
            self._scorecard.add(report.own_episodes, report.own_returns)

    def _clones(self) -> int:
        return sum(event["event"] != "start" for event in self._state.lineage)

    def _set_score(self, score: float | None) -> None:
        self._state.training_score = score
        self.trainer.log.totals.pop("population/score", None)
        if score is not None:
            self.trainer.log.totals["population/score"] = score

    def _seed(self, *path: int) -> int:
        return draw_seeds(1, self._state.run_spec.experiment.seed, _SEED_BRANCH, *path)[0]

    def _use(self, values: Hyperparameters) -> None:
        self._state.algorithm, self._values = self._state.spec.algorithm.with_values(values), values

    def _learner_state(self) -> Weights:
        return self._state.learner.state() | {_PREFIX + name: np.array(value) for name, value in self._values.items()}

    def _post(self) -> None:
        standing = Standing(
            self._period, self._state.training_score, self.trainer.done, self._state.reached_return is not None
        )
        state = (
            Publication(dataclasses.replace(self._state.clock), self._learner_state())
            if self.trainer.is_sound
            else None
        )
        self._exchange.post(standing, state)

    def _decide(self, standings: dict[str, Standing]) -> None:
        if any(standing.solved for standing in standings.values()):
            self.trainer.retired = self.trainer.is_sound
            return
        posted = sum(standing.period >= self._period or standing.done for standing in standings.values())
        overdue = self._state.clock.env_steps % self._pbt.period >= self._pbt.period / 2
        if self._decided < self._period and (posted == len(self._state.run_spec.members) or overdue):
            # A standing counts once, or a member that is down would be the worst for ever. One that is only behind,
            # as after a restart, goes on posting and so takes part.
            scores = {
                name: standing.score
                for name, standing in standings.items()
                if standing.done or standing != self._ranked.get(name)
            }
            self._decided, self._ranked = self._period, standings
            if donor := self._pbt.choose_donors(scores, self._seed(_DONORS, self._period)).get(self._state.name):
                self._clone(donor, "clone", scores[donor])

    def _clone_best(self) -> bool:
        scores = {
            name: standing.score for name, standing in self._exchange.standings().items() if name != self._state.name
        }
        ranked = sorted(scores, key=lambda name: -math.inf if (score := scores[name]) is None else score, reverse=True)
        if rescued := any(self._clone(donor, "diverged", scores[donor]) for donor in ranked):
            log.warning(
                f"{self._state.name} diverged, and goes on from the state of {self._state.lineage[-1]['parent']}."
            )
        return rescued

    def _clone(self, donor: str, event: str, donor_score: float | None) -> bool:
        if not (gift := self._exchange.fetch(donor, self._learner_state())):
            log.warning(f"{self._state.name} could not fetch the state of {donor}, and keeps its own.")
            return False
        inherited = {name: float(gift.weights[_PREFIX + name]) for name in self._values}
        self._use(
            self._pbt.mutate(inherited, self._seed(_MUTATIONS, self._state.spec.entry.number, len(self._state.lineage)))
        )
        self.trainer.start_generation(gift.weights)
        parent = {"parent": donor, "parent_generation": gift.clock.generation, "parent_env_steps": gift.clock.env_steps}
        self._note(event, score=self._state.training_score, parent_score=donor_score, **parent)
        # The old score stands until the next period, so that members that decide later see the same ranking.
        self._scorecard = Scorecard(self._pbt.min_episodes)
        self._set_score(None)
        self.save()
        log.info(f"{self._state.name} took the state of {donor}, with {self._values}.")
        return True

    def _note(self, event: str, **details: Any) -> None:
        row = {
            "time": time.time(),
            "policy": self._state.name,
            "env_steps": self._state.clock.env_steps,
            "generation": self._state.clock.generation,
        }
        self._state.lineage.append(row | {"event": event, **details, "hyperparameters": self._values})
