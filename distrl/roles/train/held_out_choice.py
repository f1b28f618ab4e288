"""What picks the best checkpoint of an offline run that has no eval."""

import contextlib
import dataclasses
import logging
import math

from distrl.core.algorithm import Clock
from distrl.core.types import Trajectory
from distrl.roles.train.diagnostics import dry_update
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.train_log import TrainLog
from distrl.saving import checkpoints
from distrl.saving.checkpoints import Checkpoint

log = logging.getLogger(__name__)


class HeldOutChoice:
    """The best checkpoint's `score` is minus its loss."""

    def __init__(self, state: PolicyState, train_log: TrainLog, items: Trajectory) -> None:
        self._state, self._log, self._items, self._lowest = state, train_log, items, math.inf
        with contextlib.suppress(FileNotFoundError, checkpoints.Damaged):
            best = checkpoints.read(state.checkpoints.best)
            if state.has_resumed and best.eval_return is None and best.score is not None:
                self._lowest = -best.score

    def judge(self, checkpoint: Checkpoint) -> None:
        """It must be of the learner as it stands."""
        state = self._state
        update = dry_update(state.learner, self._items, Clock(), state.hyperparameters())
        if not len(update.losses):
            return
        loss = float(update.losses.mean())
        self._log.add_held_out(update._replace(metrics=update.metrics | {"loss": loss}))
        self._log.write()
        log.info(f"{state.name} at {state.clock.train_steps:,} updates: held-out loss {loss:.4g}.")
        if loss <= self._lowest:
            self._lowest = loss
            state.save_best(dataclasses.replace(checkpoint, score=-loss))
