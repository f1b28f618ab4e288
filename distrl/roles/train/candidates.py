"""Keeps the states behind the weights that eval judges, so that the best one can become a checkpoint."""

import contextlib
import dataclasses
import math

from distrl.core.curriculum import Encoded
from distrl.replay.messages import EvalReport
from distrl.roles.train.policy_state import PolicyState
from distrl.saving import checkpoints
from distrl.saving.checkpoints import Checkpoint

_KEPT = 3  # Besides the one that eval is playing.
_STANDARD_ERRORS = 4  # By which two evals of an env that takes no seed may differ.


class Candidates:
    def __init__(self, state: PolicyState) -> None:
        self.latest_result: EvalReport | None = None
        self._state = state
        self._best_return: float | None = None
        self._best_parameters: Encoded | None = None
        self._best_cut_at: float | None = None
        self._by_version: dict[int, Checkpoint] = {}
        self._playing: int | None = None
        if state.has_resumed:
            with contextlib.suppress(FileNotFoundError, checkpoints.Damaged):
                stored = checkpoints.read(state.checkpoints.best)
                self._best_return, self._best_parameters = stored.eval_return, stored.env_parameters
                self._best_cut_at = stored.cut_at

    @property
    def latest_return(self) -> float | None:
        report = self.latest_result
        return report.result["return_mean"] if report and report.result else None

    def forget_best(self) -> None:
        """Lets the next result be the best, because the returns to come are of another kind."""
        self._best_return = None

    def add(self, checkpoint: Checkpoint) -> None:
        self._by_version[checkpoint.clock.version] = checkpoint
        for version in list(self._by_version)[:-_KEPT]:
            if version != self._playing:
                del self._by_version[version]

    def hear(self, report: EvalReport) -> Checkpoint | None:
        """Returns the checkpoint that the report has a result for, if any, and saves it if it is the best."""
        self._playing = report.version
        if report.result is None:
            return None
        self.latest_result, mean = report, report.result["return_mean"]
        if report.version not in self._by_version:
            return None
        self._check_same_task(self._by_version[report.version], report.result)
        if self._best_cut_at and report.episode_limit > self._best_cut_at:
            self.forget_best()
        cut_at = report.result.get("cut_at")
        checkpoint = dataclasses.replace(self._by_version.pop(report.version), eval_return=mean, cut_at=cut_at)
        if report.env_parameters is not None:
            checkpoint = dataclasses.replace(checkpoint, env_parameters=report.env_parameters)
        if self._is_best(mean, report.env_parameters):
            self._best_return, self._best_parameters = mean, checkpoint.env_parameters
            self._best_cut_at = cut_at
            self._state.save_best(checkpoint)
        return checkpoint

    def _check_same_task(self, checkpoint: Checkpoint, result: dict[str, float]) -> None:
        """Notices a change to the env's code, by another score than the same weights had before a resume."""
        state = self._state
        if not state.final_score or state.final_score[0] != checkpoint.clock.train_steps:
            return
        score, state.final_score = state.final_score[1], None
        error = result.get("return_std", 0.0) * math.sqrt(
            2 / max(1, result.get("episodes", 1))
        )  # Of a difference of two.
        if not math.isclose(result["return_mean"], score, rel_tol=1e-3, abs_tol=_STANDARD_ERRORS * error):
            state.set_best_aside()
            self.forget_best()

    def _is_best(self, mean: float, parameters: Encoded | None) -> bool:
        """Returns compare within one stage of a curriculum. A new stage replaces any other but the last."""
        if self._best_return is None:
            return True
        if parameters in (None, self._best_parameters):
            return mean >= self._best_return
        return self._best_parameters != self._state.last_env_parameters()
