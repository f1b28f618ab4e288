import contextlib
import pickle

import numpy as np
import pytest

from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.algorithm import Clock
from distrl.core.errors import ConfigError, RunError
from distrl.replay.messages import EvalReport
from distrl.roles.train.policy_state import PolicyState
from distrl.saving import checkpoints
from distrl.saving.checkpoints import Checkpoint, Checkpoints, Damaged
from tests.cluster import SMALL_DQN
from tests.population.helpers import serving
from tests.saving.storage import DAMAGE, damage, files_in, flip, full_disk


def checkpoint_at(steps):
    weights = {"kernel": np.full((2, 3), steps, np.float32)}
    return Checkpoint(Clock(steps, 2, 3, 4), 1.5, weights | {"adam/step": np.array(7)}, weights, {"a": [1]}, "DQN")


@pytest.fixture
def store(tmp_path):
    store = Checkpoints(tmp_path, "main")
    for steps in (900, 1000):
        store.save(checkpoint_at(steps), keep=3)
    return store


def test_a_checkpoint_comes_back_whole(store):
    np.testing.assert_equal(vars(store.latest()), vars(checkpoint_at(1000)))


def test_the_newest_few_and_the_best_are_kept(store):
    checkpoints.write(store.best, checkpoint_at(900))
    for steps in (1100, 1200):
        store.save(checkpoint_at(steps), keep=2)
    assert sorted(path.stem.lstrip("0") for path in store.folder.iterdir()) == ["1100", "1200", "best"]


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(store, caplog, how):
    damage(newest := store.paths()[0], how)
    skipped = []
    assert store.latest(skipped.append).clock.env_steps == 900
    assert skipped == [newest]
    assert f"{newest} is damaged" in caplog.text


def test_older_weights_do_not_pass_for_the_newest_when_a_policy_is_loaded(store):
    damage(newest := store.paths()[0])
    with pytest.raises(Damaged, match="move it away to use the one before it"):
        store.latest()
    newest.unlink()
    assert store.latest().clock.env_steps == 900


def test_a_flipped_bit_anywhere_is_noticed_or_harmless(store):
    path = store.paths()[0]
    data = path.read_bytes()
    for bit in range(0, 8 * len(data), 7):
        path.write_bytes(flip(data, bit))
        with contextlib.suppress(Damaged):
            np.testing.assert_equal(vars(checkpoints.read(path)), vars(checkpoint_at(1000)))


def test_the_best_checkpoint_is_the_last_resort(store):
    checkpoints.write(store.best, checkpoint_at(500))
    for path in store.paths():
        damage(path)
    assert store.latest(lambda path: None).clock.env_steps == 500


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over_in_silence(store):
    for path in store.paths():
        damage(path)
    with pytest.raises(Damaged, match="Every checkpoint"):
        store.latest(on_damaged=pytest.fail)


def test_a_checkpoint_of_a_newer_format_is_refused_and_not_taken_for_damaged(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
        store.save(checkpoint_at(1100), keep=3)
    with pytest.raises(ConfigError, match="Upgrade distrl"):
        store.latest(on_damaged=pytest.fail)


def test_a_pickle_in_a_checkpoint_is_never_loaded(store, monkeypatch):
    with np.load(path := store.paths()[0]) as arrays:
        parts = dict(arrays)
    np.savez(path, **parts | {"kernel": np.array([{}], object)})
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("It was unpickled."))
    with pytest.raises(Damaged):
        checkpoints.read(path)


def state_in(root, *bindings):
    with own_gin_state():
        run_spec = make_run_spec(read_config([], [*SMALL_DQN, *bindings]))
    return PolicyState(run_spec, run_spec.policies["main"], root)


@pytest.fixture
def state(tmp_path):
    state = state_in(tmp_path)
    for steps in (900, 1000):
        state.clock.env_steps = steps
        state.save()
    return state


def test_a_learner_sets_a_damaged_checkpoint_aside_and_takes_new_settings(state, tmp_path):
    damage(newest := Checkpoints(tmp_path, "main").paths()[0])
    resumed = state_in(tmp_path, "Experiment.seed = 8", "DQN.learning_rate = 0.5", "DQN.capacity = 500")
    assert resumed.clock.env_steps == 900
    np.testing.assert_equal(resumed.weights(), state.weights())
    assert resumed.hyperparameters()["learning_rate"] == 0.5
    assert not newest.exists()
    assert newest.with_suffix(".damaged").exists()


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("Experiment.env = 'CartPole-v1'", r"observation.*4.* here and .*1.* in the checkpoint"),
        ("DQN.hidden_sizes = [8]", "the shape of"),
        ("Experiment.env = 'tests.faults.envs:Faulty-v0'", "Faulty-v0' here and .*Sign-v0' in the checkpoint"),
        ("Experiment.algorithm = @PPO()", "PPO here and DQN in the checkpoint"),
    ],
)
def test_a_learner_refuses_the_checkpoints_of_another_setup_and_changes_nothing(state, tmp_path, binding, words):
    damage(Checkpoints(tmp_path, "main").paths()[0])
    before = files_in(tmp_path)
    with pytest.raises(ConfigError, match=words):
        state_in(tmp_path, binding)
    assert files_in(tmp_path) == before


def test_a_full_disk_keeps_the_earlier_checkpoints_and_fails_only_the_last_save(state, tmp_path, caplog):
    before = files_in(tmp_path)
    with full_disk():
        state.save()
        state.clock.env_steps = 1100
        with pytest.raises(RunError, match="earlier checkpoints are intact"):
            state.save(must=True)
    assert "Training goes on" in caplog.text
    assert files_in(tmp_path) == before


def test_the_best_checkpoint_is_the_one_that_eval_scored_highest_across_restarts(tmp_path):
    with serving(state_in(tmp_path).run_spec, tmp_path) as start_trainer:
        for steps, score in [(10, 1.0), (20, 3.0), (30, 2.0)]:
            policy = start_trainer(state_in(tmp_path))
            clock = policy.state.clock
            clock.env_steps = steps
            policy.publish_candidate()
            policy.on_eval_report(EvalReport(clock.generation, clock.version, {"return_mean": score}))
            policy.save()
    best = checkpoints.read(Checkpoints(tmp_path, "main").best)
    assert (best.clock.env_steps, best.eval_return) == (20, 3.0)
