"""The settings that decide what a score is a score on. Scores from before and after a change cannot be compared."""

from collections.abc import Iterable
from pathlib import Path

from distrl.config.gin.statements import Binding
from distrl.config.history import FlatSettings, flat_settings, setting_differences, stored_bindings
from distrl.config.run_spec import RunSpec
from distrl.core.compare import Difference
from distrl.saving.checkpoints import Checkpoint

_OF_EVAL = ("wrappers", "eval_env", "eval_env_arguments", "best_eval_env", "eval_max_episode_steps")
_OF_PLAYERS = ("Policies.opponents", "Policies.assignment")
_SCORED_BY = "scored by"
_NEW_DEFAULT = Difference("Experiment.eval_max_episode_steps", "None", "30000")  # Since format 3, and before it.


def task_of(run_spec: RunSpec) -> FlatSettings:
    """Returns this run's task, as a checkpoint stores it."""
    scored_by = "eval" if run_spec.experiment.has_eval else "training"
    return _settings(run_spec, run_spec.full_config().bindings.values()) | {_SCORED_BY: scored_by}


def has_changed(run_spec: RunSpec, stored: Checkpoint, root: Path) -> bool:
    """Whether the checkpoint's scores are on another task. Before format 3, only the run's config can tell."""
    ours = task_of(run_spec)
    if stored.task is not None:
        return bool(setting_differences(ours, stored.task, is_strict=True))
    changed = setting_differences(ours, _settings(run_spec, stored_bindings(root)))
    return any(one != _NEW_DEFAULT for one in changed)


def _settings(run_spec: RunSpec, bindings: Iterable[Binding]) -> FlatSettings:
    bindings, fields = list(bindings), [*_OF_EVAL]
    has_own_env = any(x.key == "Experiment.eval_env" and x.value and not isinstance(x.value, dict) for x in bindings)
    envs = flat_settings(bindings, ["Experiment.env", "Experiment.eval_env"])
    if not has_own_env or envs.get("Experiment.env") == envs.get("Experiment.eval_env"):
        fields += ["env", "env_arguments"]
    if run_spec.experiment.is_offline and not run_spec.experiment.has_eval:
        fields += ["dataset"]
    return flat_settings(bindings, [*(f"Experiment.{field}" for field in fields), *_OF_PLAYERS], with_helpers=True)
