"""The learner's stages, and what it leaves behind at each kind of end."""

import pytest

from distrl.core.errors import ConfigError, Diverged
from distrl.roles.train.learner import Stage
from distrl.saving.checkpoints import Checkpoints
from tests.cluster import SMALL_DQN, Results
from tests.in_process import run_in_process

SHORT = (*SMALL_DQN, "Experiment.max_env_steps = 800")


@pytest.mark.slow
def test_it_steps_through_its_stages_and_resumes_where_it_was_closed(tmp_path):
    first = run_in_process(tmp_path, *SHORT, until=lambda run: run.learner.counters()["train_steps"])
    saved = Checkpoints(tmp_path, "main").latest().clock
    assert (first.summary["status"], first.summary["train_steps"]) == ("interrupted", saved.train_steps)
    assert saved.train_steps > 0
    stages = []
    run = run_in_process(tmp_path, *SHORT, until=lambda run: stages.append(run.learner.stage))
    assert list(dict.fromkeys(stages)) == [Stage.OPENING, Stage.TRAINING, Stage.AWAITING_EVAL]
    assert f"resuming main from {saved.env_steps} steps" in run.output
    assert (run.summary["status"], run.summary["return_mean"]) == ("finished", run.eval_rows[-1]["return_mean"])
    assert Checkpoints(tmp_path, "main").latest().final_score == [
        run.summary["train_steps"],
        run.summary["return_mean"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("binding", "error", "status"),
    [("DQN.warmup_steps = 5000", ConfigError, "untrained"), ("Experiment.max_loss = 1e-12", Diverged, "diverged")],
)
def test_a_run_without_a_sound_update_does_not_pass_for_finished(tmp_path, binding, error, status):
    with pytest.raises(error):
        run_in_process(tmp_path, *SHORT, "Experiment.max_loss_patience = 1", binding)
    assert Results(tmp_path).summary["status"] == status
    assert Checkpoints(tmp_path, "main").latest().clock.train_steps == 0


@pytest.mark.slow
def test_a_stop_during_the_last_save_leaves_a_run_without_eval_exported_and_finished(tmp_path):
    def has_saved(run):
        return any(trainer.has_concluded for trainer in run.learner.trainers.values())

    run = run_in_process(tmp_path, *SHORT, "Experiment.num_eval_envs = 0", until=has_saved)
    assert run.summary["status"] == "finished"
    assert (tmp_path / "policies" / "main" / "greedy" / "saved_model.pb").is_file()
