"""Watches updates for signs that training has gone wrong."""

import logging

import numpy as np

from distrl.roles.train.policy_state import PolicyState

_MASKED_BATCHES, _MOST_MASKED = 30, 0.3

log = logging.getLogger(__name__)


class LossGuard:
    def __init__(self, state: PolicyState) -> None:
        self.high_losses = 0  # In a row.
        self._state = state

    def check(self, losses: np.ndarray, reward_unit: float = 0.0) -> None:
        """Raises `Diverged`. Losses count in `reward_unit`, which hides absurd rewards, so it has the same limit."""
        if not np.isfinite(losses).all():
            raise self._state.diverged("the loss is NaN or infinite")
        experiment = self._state.run_spec.experiment
        limit, patience = experiment.max_loss, experiment.max_loss_patience
        is_absurd = reward_unit > (limit or np.inf)
        for is_high in (is_absurd | (np.abs(losses) > (limit or np.inf))).tolist():
            self.high_losses = self.high_losses + 1 if is_high else 0
            if self.high_losses >= patience:
                what = f"the size of the rewards, {reward_unit:.2g}," if is_absurd else "the loss"
                cause = f"{what} was above Experiment.max_loss, {limit:g}, for {patience} updates running"
                raise self._state.diverged(cause)


class StalenessGuard:
    """Warns once if steps keep arriving too old. A few stale batches are normal after a restart or a clone."""

    def __init__(self, policy: str) -> None:
        self.expects_stale = False  # Until the first batch that is not.
        self._policy, self._masked, self._warned = policy, 0.0, False
        self._warned_of_slow = False

    def check(self, masked_share: float, slow_share: float = 0.0) -> None:
        if slow_share and not self._warned_of_slow:
            self._warned_of_slow = True
            log.warning(
                f"some envs of {self._policy} are so slow that a window's first steps are older than max_policy_lag "
                "when it is full, and are not trained on. Lower sequence_length, or raise max_policy_lag or batch_size."
            )
        self.expects_stale &= masked_share > _MOST_MASKED
        if self.expects_stale:
            return
        self._masked += (masked_share - self._masked) / _MASKED_BATCHES
        if self._masked > _MOST_MASKED and not self._warned:
            self._warned = True
            log.warning(
                f"{self._masked:.0%} of the steps of {self._policy} are older than max_policy_lag, and not trained on. "
                "Raise the batch size, or use fewer envs or collectors."
            )
