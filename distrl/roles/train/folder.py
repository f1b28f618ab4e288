"""What a learner checks and tidies in a run's folder, before it trains there."""

import logging
from collections.abc import Sequence
from pathlib import Path

from distrl.config import history
from distrl.config.run_spec import RunSpec
from distrl.core.compare import Difference, in_words
from distrl.core.errors import ConfigError, RunError
from distrl.roles.train.policy_state import PolicyState
from distrl.saving import records
from distrl.saving.checkpoints import Checkpoints, saved_policies
from distrl.saving.records import record_start
from distrl.system import files

log = logging.getLogger(__name__)


def refuse_strangers(run_spec: RunSpec, root: Path) -> None:
    strangers = [name for name in saved_policies(root) if name not in run_spec.policies]
    if strangers:
        raise ConfigError(
            f"{root} holds checkpoints of {', '.join(strangers)}, but this run has {', '.join(run_spec.policies)}. "
            "Nothing was changed. Choose another --root_dir; Policies.start_from can begin from these."
        )


def take_over(run_spec: RunSpec, root: Path, states: Sequence[PolicyState]) -> str:
    """Makes the folder this start's, and returns the text of its config."""
    config, trained = run_spec.full_config(), [state for state in states if state.spec.entry.trains]
    try:
        with files.in_turn(root / "train"):
            changed = history.changed_since(root, config) if any(state.has_resumed for state in states) else []
            _refuse_if_nothing_is_left(root, trained, history.bearing_on_training(changed))
            kept = history.replace_config(root, config.text())
            run_spec.env.save(root)
            records.withdraw_results(root, (state.name for state in trained))
            for state in states:
                files.clear_partial(Checkpoints(root, state.name).folder)
            for folder in (root, root / "configs"):
                files.clear_partial(folder)
    except OSError as error:
        raise RunError(f"Cannot write to {root}: {error.strerror}.") from None
    record_start(root, "train")
    if changed:
        level = logging.INFO if [one.key for one in changed] == ["Experiment.max_env_steps"] else logging.WARNING
        words = in_words(changed, "in the run so far", most=30)
        log.log(level, f"resuming with other settings: {words}. The earlier config is {kept}.")
    return config.text()


def _refuse_if_nothing_is_left(root: Path, trained: Sequence[PolicyState], changed: list[Difference]) -> None:
    """The old result would pass for that of the new settings. One member that has reached its target ends them all."""
    is_solved = any(state.reached_return is not None and state.spec.entry.kind == "member" for state in trained)
    is_over = is_solved or all(state.reached_return is not None or state.has_reached_its_end for state in trained)
    if changed and is_over:
        raise ConfigError(
            f"{root} holds a finished run, so these settings would train nothing: {in_words(changed, 'there')}. "
            "Nothing was changed. Choose another --root_dir, or train on from there with more --steps."
        )
