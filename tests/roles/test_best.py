"""The best checkpoint and `stop_at_return` go by the task that the run ends with."""

from pathlib import Path

import pytest

import distrl
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.errors import ConfigError, NotSaved
from distrl.core.experiment import Experiment
from distrl.launch.callbacks import Callbacks
from distrl.replay.messages import CollectReport, EvalReport
from distrl.roles.train.scores import Scores
from distrl.saving import checkpoints
from tests.population.helpers import serving
from tests.research.envs import Paid
from tests.saving.storage import full_disk
from tests.saving.test_checkpoints import state_in

TARGET = "Experiment.stop_at_return = 5"
# Any attribute of the env will do for a stage.
STAGES = "Experiment.env_parameters = {'render_mode': [(0, 'easy'), (200, 'hard'), (300, 'easy'), (400, 'hard')]}"


@pytest.fixture
def start(tmp_path):
    with serving(state_in(tmp_path).run_spec, tmp_path) as start_trainer:
        yield lambda *bindings: start_trainer(state_in(tmp_path, *bindings))


def judge(trainer, steps, score, limit=0, follows=True, **result):
    state = trainer.state
    state.clock.env_steps = state.clock.train_steps = steps
    trainer.publish_candidate()
    clock, parameters = state.clock, (follows and state.env_parameters()) or None
    trainer.on_eval_report(
        EvalReport(clock.generation, clock.version, {"return_mean": score} | result, parameters, limit)
    )
    trainer.save()


def best_of(trainer):
    best = checkpoints.read(trainer.state.checkpoints.best)
    return best.clock.env_steps, best.eval_return


def test_an_easy_stage_neither_ends_the_run_nor_replaces_the_last_stages_best(start):
    trainer = start(TARGET, STAGES)
    for steps, score, best in [(100, 9, (100, 9)), (200, 2, (200, 2)), (300, 9, (200, 2)), (400, 1, (200, 2))]:
        judge(trainer, steps, score)
        assert (best_of(trainer), trainer.done) == (best, False)
    judge(trainer, 500, 5)
    assert (best_of(trainer), trainer.done) == ((500, 5), True)
    assert start(TARGET, STAGES).done
    assert not start(TARGET, "Experiment.env_parameters = {'render_mode': [(0, 'hard'), (900, 'harder')]}").done


def test_without_eval_the_episodes_of_an_easy_stage_do_not_end_the_run(start):
    trainer = start(TARGET, STAGES, "Experiment.num_eval_envs = 0", "Experiment.eval_episodes = 2")
    for steps, mean, is_done in [(100, 9, False), (400, 9, False), (500, 1, False), (600, 6, True)]:
        trainer.state.clock.env_steps = trainer.state.clock.train_steps = steps
        trainer.collected.add(CollectReport(0, 2, {"collect/return_mean": 2 * mean}, {}))
        trainer.publish_candidate()
        assert trainer.done == is_done


@pytest.mark.parametrize(
    ("binding", "is_same_task"),
    [
        ("DQN.learning_rate = 0.5", True),
        ("Experiment.eval_episodes = 3", True),
        ("Experiment.env_arguments = {'max_episode_steps': 7}", False),
        ("Experiment.eval_env_arguments = {'max_episode_steps': 7}", False),
        ("Experiment.eval_max_episode_steps = 2", False),
    ],
)
def test_scores_from_before_a_resume_stand_only_on_the_same_task(start, binding, is_same_task):
    judge(start(TARGET), 100, 9)
    resumed = start(TARGET, binding)
    assert resumed.done == is_same_task
    judge(resumed, 200, 1)
    assert best_of(resumed) == ((100, 9) if is_same_task else (200, 1))
    kept = [checkpoints.read(path).eval_return for path in resumed.state.checkpoints.folder.glob("replaced-*/*")]
    assert kept == ([] if is_same_task else [9])


def test_an_eval_with_its_own_task_ends_the_run_for_good_at_any_stage(start):
    judge(start(TARGET, STAGES), 100, 9, follows=False)
    assert start(TARGET, STAGES).done


def test_cut_episodes_neither_meet_a_negative_target_nor_outrank_whole_ones(start):
    target = "Experiment.stop_at_return = -700"
    judge(start(target), 100, -500, limit=500, cut_at=500)
    resumed = start(target)
    assert not resumed.done
    judge(resumed, 200, -800, limit=1600)
    assert best_of(resumed) == (200, -800)


def test_a_run_from_before_format_3_has_the_same_task_under_the_new_defaults(tmp_path):
    sample, root = Path(__file__).parents[1] / "formats" / "v2" / "whole", tmp_path
    stored, config = checkpoints.Checkpoints(sample, "main").latest(), (sample / "config.gin").read_text()
    (root / "config.gin").write_text(config.replace("eval_max_episode_steps = 20", "eval_max_episode_steps = 30000"))
    for binding, has_changed in (("eval_max_episode_steps = None", False), ("eval_max_episode_steps = 9", True)):
        with own_gin_state():
            run_spec = make_run_spec(read_config([root / "config.gin"], [f"Experiment.{binding}"]))
            assert (
                Scores(run_spec, "main", checkpoints.Checkpoints(root, "main")).has_other_task(stored, root)
                == has_changed
            )


@pytest.mark.parametrize("score", [9, 4])
def test_a_resumed_run_has_met_its_target_only_if_eval_says_so_again(start, score):
    first = start(TARGET)
    judge(first, 100, 9)
    first.conclude()
    clock = first.state.clock
    first.on_eval_report(EvalReport(clock.generation, clock.version, {"return_mean": 9}))
    first.save()
    resumed = start(TARGET)
    assert resumed.state.scores.awaits_confirmation
    clock = resumed.state.clock
    resumed.on_eval_report(EvalReport(clock.generation, clock.version, {"return_mean": score}))
    assert (resumed.state.scores.awaits_confirmation, resumed.done, best_of(resumed)) == (
        False,
        score == 9,
        (100, score),
    )


def test_untrained_weights_do_not_meet_the_target(start):
    trainer = start(TARGET)
    judge(trainer, 0, 9)
    assert not trainer.done


def test_a_best_checkpoint_that_met_a_full_disk_is_written_with_the_next_save(start):
    trainer = start()
    judge(trainer, 100, 1)
    with full_disk():
        judge(trainer, 200, 2)
        with pytest.raises(NotSaved):
            trainer.save(must=True)
    judge(trainer, 300, 0)
    assert best_of(trainer) == (200, 2)


class Promoting(distrl.Callback):
    def on_eval(self, row):
        self.set_env_parameters(pay=2)


def callbacks(callback, tmp_path, **fields):
    return Callbacks([callback], Experiment(env=Paid, algorithm=distrl.PPO(), **fields), tmp_path)


def test_a_target_is_refused_where_a_callback_decides_the_last_stage(tmp_path):
    with pytest.raises(ConfigError, match="could be met by an easy stage"):
        callbacks(Promoting(), tmp_path, stop_at_return=5, env_parameters={"pay": 1})
    scheduled = callbacks(Promoting(), tmp_path, stop_at_return=5, env_parameters={"pay": [(0, 1), (500, 3)]})
    with pytest.raises(ConfigError, match="could be met by an easy stage"):
        scheduled.set_env_parameters({"pay": 2})
    real = callbacks(Promoting(), tmp_path, stop_at_return=5, env_parameters={"pay": 1}, eval_env_arguments={"pay": 3})
    real.set_env_parameters({"pay": 2})
    assert real._request.env_parameters == {"pay": 2}


@pytest.mark.parametrize("name", ["on_evaluation", "_on_step", "on_episode_end"])
def test_a_callback_that_would_never_be_called_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match=f"has {name}, but distrl calls only on_train"):
        callbacks(type("Mine", (distrl.Callback,), {name: print})(), tmp_path)
    callbacks(type("Mine", (Promoting,), {"on_eval_row": print, "_on_event": print, "on_track": True})(), tmp_path)
