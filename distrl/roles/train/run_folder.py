"""What a learner checks and writes in a run's folder, besides checkpoints: the config, exports and results."""

import contextlib
import logging
import math
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.backends.tensorflow.exports import SavedModelWriter
from distrl.config import history
from distrl.config.run_spec import RunSpec
from distrl.core.compare import in_words
from distrl.core.errors import ConfigError, NotSaved, RunError
from distrl.roles.train.constraints import keeps_limits
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.trainer import Trainer
from distrl.saving import records
from distrl.saving.checkpoints import saved_policies
from distrl.system import files

log = logging.getLogger(__name__)


def refuse_other_policies(run_spec: RunSpec, root: Path) -> None:
    """Raises `ConfigError` if the folder has checkpoints of a policy that this run does not have."""
    if others := [name for name in saved_policies(root) if name not in run_spec.policies]:
        raise ConfigError(
            f"{root} holds checkpoints of {', '.join(others)}, but this run has {', '.join(run_spec.policies)}. "
            "Nothing was changed. Choose another --root_dir; Policies.start_from can begin from these."
        )


def prepare(run_spec: RunSpec, root: Path, states: Sequence[PolicyState]) -> str:
    """Stores this start's config and spaces, and removes earlier results and partial files. Returns the config."""
    config = run_spec.full_config()
    trained = [state for state in states if state.spec.entry.trains]
    try:
        with files.briefly_locked(root / "train"):
            changed = history.changed_since(root, config) if any(state.has_resumed for state in states) else []
            # The old result would pass for that of the new settings.
            if _is_finished(trained) and (unused := history.bearing_on_training(changed)):
                raise ConfigError(
                    f"{root} holds a finished run, so these settings would train nothing: {in_words(unused, 'there')}. "
                    "Nothing was changed. Choose another --root_dir, or train on from there with more --steps."
                )
            earlier_config = history.replace_config(root, config.text())
            run_spec.env.save(root)
            records.withdraw_results(root, (state.name for state in trained))
            for folder in (*(state.checkpoints.folder for state in states), root, root / "configs"):
                files.clear_partial(folder)
    except OSError as error:
        raise RunError(f"Cannot write to {root}: {error.strerror}.") from None
    records.record_start(root, "train")
    if changed:
        level = logging.INFO if [one.key for one in changed] == ["Experiment.max_env_steps"] else logging.WARNING
        words = in_words(changed, "in the run so far", most=30)
        log.log(level, f"resuming with other settings: {words}. The earlier config is {earlier_config}.")
    return config.text()


def _is_finished(trained: Sequence[PolicyState]) -> bool:
    """Returns whether nothing is left to train. One member that has met the target ends its whole population."""
    is_solved = any(state.has_met_target and state.spec.entry.kind == "member" for state in trained)
    return is_solved or all(state.has_met_target or state.has_reached_its_end for state in trained)


def write_results(run_spec: RunSpec, root: Path, trainers: Sequence[Trainer], status: str) -> None:
    """Adds these policies' results to the summary."""
    results = {trainer.state.name: _result_of(trainer, status) for trainer in trainers}
    has_eval = all(not trainer.collected or trainer.collected.is_greedy for trainer in trainers)
    try:
        records.add_results(root, results, run_spec.trained, has_eval)
    except OSError as error:
        if status == "finished":  # Otherwise there is an error to tell already.
            raise NotSaved(f"Could not write the summary in {root}: {error.strerror}.") from None


def _result_of(trainer: Trainer, status: str) -> dict[str, Any]:
    state = trainer.state
    report = trainer.final_eval
    final = (report and report.result) or {}
    result = {
        "status": "untrained" if status == "finished" and state.is_untrained else status,
        "env_steps": state.clock.env_steps,
        "train_steps": state.clock.train_steps,
        "seconds": state.stopwatch.seconds,
        "return_mean": final.get("return_mean"),
        "fresh_return_mean": final.get("fresh_return_mean"),
    }
    result |= {name: value for name, value in final.items() if name in records.OPTIONAL_FIELDS}
    if report and report.env_parameters not in (None, state.last_env_parameters()):
        result["before_last_stage"] = True
    if limits := state.run_spec.experiment.constraints:
        best = state.scores.best
        result |= {"limits": limits, "any_kept_limits": bool(best)}
        result |= {"best": {"env_steps": best.clock.env_steps, "return_mean": best.eval_return}} if best else {}
    if limits and final:
        result["costs"] = {name: final.get(f"info/{name}", 0.0) for name in limits}
        result["keeps_limits"] = keeps_limits(limits, final)
    return result


class Exports:
    """Keeps the SavedModels under `policies/` up to date, at most once in so many `seconds` each.

    A learner on torch has no TensorFlow to write them with. It removes any earlier ones, which would pass for its own.
    """

    def __init__(self, states: Sequence[PolicyState], root: Path, seconds: float | None) -> None:
        self._states = [state for state in states if state.spec.entry.kind != "past"]
        self._root = root
        self._seconds = seconds or math.inf
        self._writers = {
            state.name: {
                "greedy": SavedModelWriter(state.spec.policy, greedy=True),
                "collect": SavedModelWriter(state.spec.policy, greedy=False, with_info=state.spec.by_field),
            }
            for state in self._states
        }
        self._written_at = dict.fromkeys(self._writers, time.monotonic())
        self._train_steps = {state.name: state.clock.train_steps for state in self._states}  # In the last export.

    def next_due(self, states: Sequence[PolicyState]) -> PolicyState | None:
        """Returns the most overdue of `states`. Only one, so that a population trains between its exports."""
        long_ago = time.monotonic() - self._seconds
        changed = [state for state in states if state.clock.train_steps != self._train_steps[state.name]]
        due = [state for state in changed if self._written_at[state.name] <= long_ago]
        return min(due, key=lambda state: self._written_at[state.name]) if due else None

    def write(self, state: PolicyState, must: bool = False) -> None:
        """Exports one policy. With `must`, a failed write raises, since an older export would pass for this one."""
        weights = state.weights()
        for kind, writer in list(self._writers[state.name].items()):
            folder = self._root / "policies" / state.name / kind
            try:
                if state.run_spec.backend == "tensorflow":
                    writer.write(weights, state.clock, folder)
                elif folder.exists():
                    shutil.rmtree(folder)
            except OSError as error:
                message = f"Could not export {folder}: {error.strerror}. Any earlier export is intact."
                if must:
                    raise NotSaved(f"{message} Free some space, and run again to export.") from None
                log.warning(message)
            except Exception as error:  # A user's own layer or agent can raise anything, and the run is worth more.
                del self._writers[state.name][kind]
                log.warning(f"TensorFlow cannot save {folder}, so this run goes on without it: {error}")
        self._written_at[state.name] = time.monotonic()
        self._train_steps[state.name] = state.clock.train_steps

    def write_all(self, must: bool = False) -> None:
        for state in self._states:
            self.write(state, must)


@contextlib.contextmanager
def locking_policies(root: Path, policies: Iterable[str]) -> Iterator[None]:
    """Keeps any other learner from training these policies in the run's folder."""
    with contextlib.ExitStack() as locks:
        for policy in policies:
            locks.enter_context(files.exclusive(root / "train", "learner", f".lock-{policy}"))
        yield
