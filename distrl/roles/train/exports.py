"""The SavedModels that a learner keeps up to date under `policies/`."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

from distrl.core.errors import NotSaved
from distrl.roles.train.policy_state import PolicyState
from distrl.saving.saved_model import SavedModelWriter

log = logging.getLogger(__name__)


class Exports:
    def __init__(self, states: Sequence[PolicyState], root: Path, seconds: float | None) -> None:
        self._states = [state for state in states if state.spec.entry.kind != "past"]
        self._root, self._seconds = root, seconds or math.inf
        self._writers = {
            state.name: {
                "greedy": SavedModelWriter(state.spec.policy, greedy=True),
                "collect": SavedModelWriter(state.spec.policy, greedy=False, with_info=state.spec.by_field),
            }
            for state in self._states
        }
        self._written_at = dict.fromkeys(self._writers, time.monotonic())
        self._train_steps = {state.name: state.clock.train_steps for state in self._states}

    def next_due(self, sound: Sequence[PolicyState]) -> PolicyState | None:
        """One policy at a time, so that a population's learner trains between their first exports."""
        long_ago = time.monotonic() - self._seconds
        changed = [state for state in sound if state.clock.train_steps != self._train_steps[state.name]]
        due = [state for state in changed if self._written_at[state.name] <= long_ago]
        return min(due, key=lambda state: self._written_at[state.name]) if due else None

    def write(self, state: PolicyState, must: bool = False) -> None:
        """Exports one policy. With `must`, a failed write raises, or an older export would pass for this one."""
        weights = state.weights()
        for kind, writer in list(self._writers[state.name].items()):
            folder = self._root / "policies" / state.name / kind
            try:
                writer.write(weights, state.clock, folder)
            except OSError as error:
                message = f"Could not export {folder}: {error.strerror}. Any earlier export is intact."
                if must:
                    raise NotSaved(f"{message} Free some space, and run again to export.") from None
                log.warning(message)
            except Exception as error:  # A user's own layer or agent can raise anything, and the run is worth more.
                del self._writers[state.name][kind]
                log.warning(f"TensorFlow cannot save {folder}, so this run goes on without it: {error}")
        self._written_at[state.name], self._train_steps[state.name] = time.monotonic(), state.clock.train_steps

    def write_all(self, must: bool = False) -> None:
        for state in self._states:
            self.write(state, must)
