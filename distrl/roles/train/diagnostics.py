"""What the learner can report about items without training on them."""

import copy

import numpy as np

from distrl.core.algorithm import AlgorithmLearner, Clock, ShowsGradients, ShowsRollouts, Update
from distrl.core.types import Trajectory, Weights
from distrl.replay.readers import HeldOutReader
from distrl.replay.tables import Tables
from distrl.roles.train.period import Period
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.train_log import TrainLog


class Diagnostics:
    """Histograms, a model's rollouts, and the loss on held-out items."""

    def __init__(self, state: PolicyState, log: TrainLog, connection: Tables) -> None:
        self._state, self._log = state, log
        self._histograms = Period(state.run_spec.runtime.histogram_period)
        self._rollouts = Period(state.run_spec.experiment.eval_period, state.clock.env_steps)
        self._held_out = HeldOutReader(connection, state.name, state.spec.replay, state.spec.layout)

    def before_update(self, items: Trajectory, chances: np.ndarray | None) -> None:
        state = self._state
        if self._histograms.is_due(state.clock):
            arrays = weights_and_gradients(state.learner, items, state.clock, state.hyperparameters(), chances)
            if arrays:
                self._histograms.done_at = state.clock.env_steps
                self._log.write_histograms(arrays)
        if isinstance(state.learner, ShowsRollouts) and self._rollouts.is_due(state.clock):
            self._rollouts.done_at = state.clock.env_steps
            self._log.add_rollouts(state.learner.rollouts(items))

    def ask_for_held_out_items(self) -> None:
        if self._state.run_spec.experiment.held_out_steps:
            self._held_out.ask()

    def report_held_out_loss(self) -> None:
        """Not before the first update, which is when the learner says that it compiles."""
        state = self._state
        items = self._held_out.poll() if state.clock.train_steps > state.resumed_at.train_steps else None
        if items:
            self._log.add_held_out(dry_update(state.learner, items, state.clock, state.hyperparameters()))


def dry_update(learner: AlgorithmLearner, items: Trajectory, clock: Clock, hyper: dict[str, float]) -> Update:
    """An update that changes nothing, for its losses."""
    # An on-policy learner would mask what older weights did.
    stamps = {name: np.full_like(items.policy_info[name], getattr(clock, name)) for name in ("version", "generation")}
    items, state = items._replace(policy_info=items.policy_info | stamps), copy.deepcopy(learner.state())
    try:
        return learner.update(items, clock, hyper | {"learning_rate": 0.0})
    finally:
        # Optimizer slots, target networks and statistics move at any learning rate.
        learner.load(state)


def weights_and_gradients(
    learner: AlgorithmLearner, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None
) -> Weights:
    """By tag, the arrays to draw histograms of. Empty if the learner shows gradients, and these items give none."""
    weights = {name: array for name, array in learner.weights(clock, hyper).items() if array.ndim}
    gradients: Weights = {}
    if isinstance(learner, ShowsGradients):
        gradients = learner.gradients(items, clock, hyper, chances)
        weights = {name: array for name, array in weights.items() if name in gradients}  # The rest are statistics.
    groups = {"weights": weights, "gradients": gradients}
    return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}
