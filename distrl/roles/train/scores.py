"""A policy's scores and its best checkpoint, which stand only for as long as the task stays the same."""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from distrl.acting.episodes import Columns, summarize
from distrl.config.gin.statements import Binding
from distrl.config.history import FlatSettings, flat_settings, setting_differences, stored_bindings
from distrl.config.run_spec import RunSpec
from distrl.core.algorithm import Clock
from distrl.core.curriculum import Encoded
from distrl.core.errors import ConfigError
from distrl.monitoring.metrics import Metrics, read_rows
from distrl.replay.messages import CollectReport, EvalReport
from distrl.roles.train.constraints import keeps_limits
from distrl.saving import checkpoints, migrations
from distrl.saving.checkpoints import Checkpoint, Checkpoints

_EVAL_FIELDS = ("wrappers", "eval_env", "eval_env_arguments", "best_eval_env", "eval_max_episode_steps")
_PLAYER_KEYS = ("Policies.opponents", "Policies.assignment")
_STANDARD_ERRORS = 4  # By which two evals of an env that takes no seed may differ.
_KEPT_CANDIDATES = 3  # Besides the one that eval is playing.
_COLLECTED_RETURN = "collect/return_mean"

log = logging.getLogger(__name__)


class Scores:
    """Keeps one policy's scores and best checkpoint, and is the one place that notices a changed task.

    A change of the task's settings shows when the run resumes. A change of the env's code shows only in eval, so a
    resumed run has eval play the same weights again: the old best is set aside if they get another return than before,
    and a target that they had met counts only once they have met it again.

    Attributes:
        task: The settings that decide what a score is a score on.
        in_eval: This generation's latest return in eval.
        in_training: A population member's latest score.
        at_target: The return with which the weights in hand have met `stop_at_return`, if they have.
        final: The train steps and the return of the last final eval.
        awaits_confirmation: Whether `at_target` is from before a resume, and eval has yet to play again.
    """

    def __init__(self, run_spec: RunSpec, name: str, store: Checkpoints) -> None:
        scored_by = "eval" if run_spec.experiment.has_eval else "training"
        self.task = _task_settings(run_spec, run_spec.full_config().bindings.values()) | {"scored by": scored_by}
        self.in_eval: float | None = None
        self.in_training: float | None = None
        self.at_target: float | None = None
        self.final: Sequence[float] | None = None
        self.awaits_confirmation = False
        self._run_spec = run_spec
        self._name = name
        self._store = store
        self._has_new_task = False
        self._best: Checkpoint | None = None  # Without its arrays.
        self._unsaved_best: Checkpoint | None = None

    @property
    def best(self) -> Checkpoint | None:
        """The best checkpoint for this task, without its arrays. Under constraints, it is one that has kept them."""
        return self._best

    def has_other_task(self, stored: Checkpoint, root: Path) -> bool:
        """Returns whether the scores of a checkpoint in `root` were earned under other task settings."""
        if stored.task is not None:
            return bool(setting_differences(self.task, stored.task, is_strict=True))
        changed = setting_differences(self.task, _task_settings(self._run_spec, stored_bindings(root)))
        return bool(migrations.without_new_defaults(changed))

    def resume(self, stored: Checkpoint, root: Path, last_stage: Encoded) -> None:
        """Takes the scores of the policy's own checkpoint, unless the task has changed. It changes no file."""
        self._has_new_task = self.has_other_task(stored, root)
        if self._has_new_task:
            return
        self.in_eval = stored.score
        self.final = stored.final_score
        with contextlib.suppress(FileNotFoundError, checkpoints.Damaged):
            self._remember_best(checkpoints.read(self._store.best))
        if self._reaches_target(stored.eval_return) and (stored.env_parameters or {}) == last_stage:
            self.at_target = stored.eval_return
            self.awaits_confirmation = self._run_spec.experiment.has_eval and self._name not in self._run_spec.members

    def begin(self) -> None:
        """Sets the best checkpoint aside if `resume` has found another task."""
        if self._has_new_task:
            self._set_best_aside()

    def add_eval(self, report: EvalReport, checkpoint: Checkpoint | None, last_stage: Encoded) -> bool:
        """Records an eval's result, and returns whether it meets `stop_at_return`.

        `checkpoint` has the weights that were played and their return, unless it is no longer kept.
        """
        assert report.result is not None
        self.in_eval = report.result["return_mean"]
        meets_target = False
        if checkpoint:
            self._check_return_repeats(checkpoint, report.result)
        limits = self._run_spec.experiment.constraints
        is_cut = bool(
            checkpoint and checkpoint.cut_at and report.episode_limit
        )  # That spares it the rest of its costs.
        if checkpoint and keeps_limits(limits, report.result) and not (limits and is_cut):
            if self._is_best(report, self.in_eval, last_stage):
                self._save_best(checkpoint)
            is_trained = bool(checkpoint.clock.train_steps or not checkpoint.state)
            is_last_stage = report.env_parameters in (None, last_stage)
            is_too_high = self.in_eval < 0 and is_cut
            meets_target = self._reaches_target(self.in_eval) and is_trained and is_last_stage and not is_too_high
        if self.awaits_confirmation:
            self.awaits_confirmation = False
            self.at_target = self.in_eval if meets_target else None
        return meets_target

    def add_held_out_loss(self, checkpoint: Checkpoint, loss: float) -> None:
        """Picks the best checkpoint of an offline run without eval. Its `score` is minus its loss."""
        best = self._best
        best_score = best.score if best and best.eval_return is None and best.score is not None else -math.inf
        if -loss >= best_score:
            self._save_best(dataclasses.replace(checkpoint, score=-loss))

    def forget_best(self) -> None:
        """Lets the next result be the best, because the returns to come are of another kind."""
        self._best = None

    def write_best(self, must: bool = False) -> None:
        """Writes the best checkpoint, unless it is on disk already. If that fails, the next call tries again."""
        if self._unsaved_best:
            with self._store.saving(must):
                checkpoints.write(self._store.best, self._unsaved_best)
                self._unsaved_best = None

    def _reaches_target(self, mean: float | None) -> bool:
        target = self._run_spec.experiment.stop_at_return
        return target is not None and mean is not None and mean >= target

    def _check_return_repeats(self, checkpoint: Checkpoint, result: dict[str, float]) -> None:
        """Sets the best checkpoint aside if the weights of the last final eval now get another return."""
        if not self.final or self.final[0] != checkpoint.clock.train_steps:
            return
        earlier = self.final[1]
        self.final = None
        error_of_difference = result.get("return_std", 0.0) * math.sqrt(2 / max(1, result.get("episodes", 1)))
        if not math.isclose(
            result["return_mean"], earlier, rel_tol=1e-3, abs_tol=_STANDARD_ERRORS * error_of_difference
        ):
            self._set_best_aside()

    def _set_best_aside(self) -> None:
        self.forget_best()
        if self._store.best.exists():
            folder = self._store.set_aside()
            log.warning(f"the task has changed, so {self._name} needs a new best checkpoint. The old is in {folder}.")

    def _is_best(self, report: EvalReport, mean: float, last_stage: Encoded) -> bool:
        """Compares returns within one stage of a curriculum. A new stage replaces any other but the last."""
        best = self._best
        if not best or best.eval_return is None:
            return True
        if best.cut_at and report.episode_limit > best.cut_at:  # Eval now plays longer episodes.
            return True
        if report.env_parameters in (None, best.env_parameters):
            return mean >= best.eval_return
        return best.env_parameters != last_stage

    def _save_best(self, checkpoint: Checkpoint) -> None:
        self._remember_best(checkpoint)
        self._unsaved_best = checkpoint
        self.write_best()

    def _remember_best(self, checkpoint: Checkpoint) -> None:
        self._best = dataclasses.replace(checkpoint, state={}, weights={})


def _task_settings(run_spec: RunSpec, bindings: Iterable[Binding]) -> FlatSettings:
    """Returns those of `bindings` that decide what eval plays: its env, its limits and its opponents."""
    bindings = list(bindings)
    fields = list(_EVAL_FIELDS)
    eval_envs = [binding.value for binding in bindings if binding.key == "Experiment.eval_env"]
    has_own_env = any(value and not isinstance(value, dict) for value in eval_envs)
    envs = flat_settings(bindings, ["Experiment.env", "Experiment.eval_env"])
    if not has_own_env or envs.get("Experiment.env") == envs.get("Experiment.eval_env"):
        fields += ["env", "env_arguments"]
    if run_spec.experiment.is_offline and not run_spec.experiment.has_eval:
        fields += ["dataset", "dataset_columns"] if run_spec.experiment.dataset_columns else ["dataset"]
    if run_spec.experiment.constraints:
        fields += ["constraints"]
    return flat_settings(bindings, [*(f"Experiment.{field}" for field in fields), *_PLAYER_KEYS], with_helpers=True)


class Candidates:
    """Keeps the checkpoints whose weights eval may play, so that the best one can be saved."""

    def __init__(self) -> None:
        self.latest_report: EvalReport | None = None  # That has a result.
        self._by_version: dict[int, Checkpoint] = {}
        self._playing: int | None = None

    @property
    def latest_result(self) -> dict[str, float]:
        return (self.latest_report and self.latest_report.result) or {}

    def add(self, checkpoint: Checkpoint) -> None:
        self._by_version[checkpoint.clock.version] = checkpoint
        for version in list(self._by_version)[:-_KEPT_CANDIDATES]:
            if version != self._playing:
                del self._by_version[version]

    def take(self, report: EvalReport) -> Checkpoint | None:
        """Returns the checkpoint that the report has a result for, with that result. Without one, eval has begun."""
        self._playing = report.version
        if report.result is None:
            return None
        self.latest_report = report
        checkpoint = self._by_version.pop(report.version, None)
        return checkpoint and dataclasses.replace(
            checkpoint,
            eval_return=report.result["return_mean"],
            cut_at=report.result.get("cut_at"),
            env_parameters=checkpoint.env_parameters if report.env_parameters is None else report.env_parameters,
        )


class CollectedReturns:
    """Makes eval's reports from the collectors' episodes, in a run that has no eval role.

    Once a greedy client has played, a report is of its episodes since the last one. Until then it is of the latest
    `eval_episodes` in training, or of as many more as a collector has sent at once.
    """

    def __init__(
        self, run_spec: RunSpec, root: Path, policy: str, clock: Clock, mean: float | None, stage: Encoded
    ) -> None:
        """`clock`, `mean` and `stage` are where the policy starts."""
        rows = read_rows(root / "eval" / "metrics.jsonl")
        self.is_greedy = bool(rows and rows[-1].get("from_clients"))
        self._policy = policy
        self._episodes = run_spec.experiment.eval_episodes
        self._limits = run_spec.experiment.limit_metrics
        self._names = ["return_mean", *(f"info/{cost}" for cost in run_spec.experiment.constraints or ())]
        self._result = None if mean is None or self._limits else {"return_mean": mean}
        # An episode begins some time before it is reported, so it counts for a curriculum's stage at the last result.
        self._stage = stage
        # Of each report: the sum of each of `_names`, the episodes, and the stage.
        self._sums: collections.deque[tuple[list[float], int, Encoded]] = collections.deque()
        self._greedy: Columns = collections.defaultdict(list)
        self._metrics = Metrics(root / "eval", tag_prefix="eval/")
        if self.is_greedy:
            self._metrics.rewind(policy, clock.env_steps, clock.generation)

    def add(self, report: CollectReport) -> None:
        if report.greedy_returns:
            for name, values in {"return_mean": report.greedy_returns, **(report.greedy_info or {})}.items():
                self._greedy[name] += values
        episodes = (report.counts or {}).get(_COLLECTED_RETURN, report.episodes)
        if _COLLECTED_RETURN not in report.episode_sums or not episodes or self.is_greedy:
            return
        sums = [report.episode_sums.get(f"collect/{name}", 0.0) for name in self._names]
        self._sums.append((sums, episodes, self._stage))
        total = sum(count for _, count, _ in self._sums)
        while total - self._sums[0][1] >= self._episodes:
            total -= self._sums.popleft()[1]
        self._result = {name: sum(one[0][i] for one in self._sums) / total for i, name in enumerate(self._names)}

    def report(self, clock: Clock, final: bool, env_parameters: Encoded) -> EvalReport | None:
        """Returns what eval would report now, if any episode has ended."""
        stage = self._sums[0][2] if self._sums else self._stage
        self._stage = env_parameters
        if self._greedy:
            result = summarize(self._greedy)
            about = {"version": clock.version, "generation": clock.generation, "final": final, "from_clients": True}
            self._metrics.write(self._policy, clock, result | about | self._limits)
            for name in (name.removeprefix("info/") for name in self._names if name not in result):
                raise ConfigError(
                    f"No greedy client has reported info[{name!r}]. Pass it, with 0 where a step is free."
                )
            self._result = {name: result[name] for name in self._names}
            self._greedy.clear()
            self.is_greedy = True
        elif self.is_greedy and not final:
            return None
        return EvalReport(clock.generation, clock.version, self._result, stage) if self._result else None
