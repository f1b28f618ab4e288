"""`Policies.start_from`."""

import dataclasses

import numpy as np
import pytest

from distrl.acting.trained import find_checkpoint
from distrl.core.errors import ConfigError
from distrl.roles.train.policy_state import PolicyState
from distrl.saving import checkpoints
from distrl.testing.bench import assert_same_state
from tests.population.helpers import serving, spec_of


def start(root, *bindings, name="left"):
    run_spec = spec_of("team_envs:team", "Policies.assignment = 'independent'", *bindings)
    trainer = PolicyState(run_spec, run_spec.policies[name], root)
    trainer.save()
    return trainer


def work(trainer):
    trainer.learner.load({name: array + 1 for name, array in trainer.learner.state().items()})
    trainer.clock.env_steps += 100
    trainer.save()
    return trainer.checkpoint().state


def test_fresh_weights_are_drawn_once_for_each_value_and_the_old_ones_are_kept(tmp_path):
    trained = work(start(tmp_path))
    reset = start(tmp_path, "Policies.start_from = {'left': 'fresh'}")
    assert reset.clock.env_steps == 100
    assert not reset.checkpoint().state["adam_mean/actor/0/kernel"].any()
    assert_same_state(checkpoints.Checkpoints.at(reset.checkpoints.folder / "replaced-1").latest().state, trained)
    first, retrained = reset.weights(), work(reset)
    for bindings in (["Policies.start_from = {'left': 'fresh'}"], [], ["Policies.start_from = {'left': 'fresh'}"]):
        assert_same_state(start(tmp_path, *bindings).checkpoint().state, retrained)
    again = start(tmp_path, "Policies.start_from = {'left': 'fresh-2'}")
    assert not again.checkpoint().state["adam_mean/actor/0/kernel"].any()
    assert not np.array_equal(again.weights()["actor/0/kernel"], first["actor/0/kernel"])


@pytest.mark.parametrize("inside", ["", "train/checkpoints/left", "train/checkpoints/left/000000000100.npz"])
def test_another_runs_checkpoint_is_taken_once_and_not_needed_again(tmp_path, inside):
    source, binding = work(start(tmp_path / "a")), f"Policies.start_from = {{'*': '{tmp_path / 'a' / inside}'}}"
    taker = start(tmp_path / "b", binding, name="right")
    assert taker.clock.env_steps == 0
    assert_same_state(taker.checkpoint().state, source)
    own = work(taker)
    (tmp_path / "a").rename(tmp_path / "gone")
    assert_same_state(start(tmp_path / "b", binding, name="right").checkpoint().state, own)


def test_a_source_that_is_missing_or_does_not_fit_changes_nothing(tmp_path):
    start(tmp_path / "wide", "PPO.hidden_sizes = [32]")
    own = work(start(tmp_path / "b"))
    for folder, words in {"nowhere": "finds none there", "wide": r"does not fit.*\(1, 16\) here and \(1, 32\)"}.items():
        with pytest.raises(ConfigError, match=words):
            start(tmp_path / "b", f"Policies.start_from = {{'left': '{tmp_path / folder}'}}")
    assert_same_state(start(tmp_path / "b").checkpoint().state, own)


def test_a_policy_that_is_frozen_where_it_trained_keeps_its_place(tmp_path):
    trained = work(start(tmp_path))
    run_spec = spec_of("team_envs:team", "Policies.assignment = 'independent'", "Policies.frozen = ['left']")
    start(tmp_path, name="right")
    PolicyState(run_spec, run_spec.policies["left"], tmp_path).save()
    newest = checkpoints.Checkpoints(tmp_path, "left").latest()
    assert (newest.frozen, newest.clock.env_steps, checkpoints.default_policy(tmp_path)) == (True, 100, "right")
    assert_same_state(newest.state, trained)


def test_the_best_checkpoint_is_that_of_the_member_that_peaked_highest(tmp_path):
    checkpoint = start(tmp_path / "source").checkpoint()
    for name, (peak, latest) in {"main_0": (300, 300), "main_1": (500, 200)}.items():
        store = checkpoints.Checkpoints(tmp_path, name)
        store.save(dataclasses.replace(checkpoint, score=latest), keep=1)
        checkpoints.write(store.best, dataclasses.replace(checkpoint, eval_return=peak))
    (tmp_path / "config.gin").touch()
    assert [find_checkpoint(tmp_path, which=which)[0] for which in ("latest", "best")] == ["main_0", "main_1"]


def test_a_source_with_fixed_statistics_does_not_fit_a_policy_without_them(tmp_path):
    unmeasured = "PPO.normalize_observations = 'off'"
    start(tmp_path / "a", unmeasured, "PPO.observation_statistics = {'observation': (1, 2)}")
    with pytest.raises(ConfigError, match=r"does not fit.*observation/mean"):
        start(tmp_path / "b", unmeasured, f"Policies.start_from = {{'left': '{tmp_path / 'a'}'}}")


def test_a_member_resumes_within_the_current_settings(tmp_path):
    def resume(highest):
        ranges, initial = {"learning_rate": (0, highest)}, {"learning_rate": [highest / 2] * 4}
        bindings = ("Policies.population = @PBT()", f"PBT.ranges = {ranges}", f"PBT.initial = {initial}")
        run_spec = spec_of("team_envs:team", *bindings)
        with serving(run_spec, tmp_path) as start_member:
            return start_member(PolicyState(run_spec, run_spec.policies["main_0"], tmp_path))

    def rate(member):
        return member.log.take_values()["hyperparameters/learning_rate"]

    member = resume(0.8)
    member._add_to_lineage("start", generation=1)
    member.save()
    assert rate(resume(0.2)) == 0.1
    member._add_to_lineage("clone", generation=2)
    member.save()
    assert (rate(resume(1.0)), rate(resume(0.2))) == (0.4, 0.2)
