"""The policy that `load_policy` returns."""

import copy
import pickle
import shutil
import sys

import numpy as np
import pytest

import distrl
from distrl.saving import checkpoints, records
from tests.library.helpers import command
from tests.tools.filmable import LAMP, Lamp, make_run


def test_a_checkpoint_is_chosen_by_name_or_by_its_steps(tmp_path):
    state = make_run(tmp_path, LAMP)[1]["main"]
    for steps, bias in ((1000, [9, 0]), (2000, [0, 9])):
        state.learner.load(state.learner.state() | {"weights/actor/output/bias": np.float32(bias)})
        state.clock.env_steps = steps
        state.save()
    checkpoints.write(state.checkpoints.best, checkpoints.read(state.checkpoints.paths()[1]))
    choices = ("latest", "best", 1000, "2,000")
    assert [distrl.load_policy(tmp_path, checkpoint=which).act([0]) for which in choices] == [1, 0, 0, 1]
    with pytest.raises(distrl.ConfigError, match="Choose from: latest, 2000, 1000, 0, best"):
        distrl.load_policy(tmp_path, checkpoint=5)


def test_actions_are_drawn_unless_greedy(tmp_path):
    make_run(tmp_path, LAMP)
    policy = distrl.load_policy(tmp_path)
    assert len({policy.act([0.5]) for _ in range(50)}) == 1
    assert {policy.act([0.5], greedy=False) for _ in range(50)} == {0, 1}
    assert 400 < policy.act_batch(np.ones((1000, 1)), greedy=False).sum() < 600
    with pytest.raises(ValueError, match="needs a batch axis"):
        policy.act_batch(0.5)
    for wrong in ([0.5, 0.5], ["a"], None, ([0.5], {})):
        with pytest.raises(ValueError, match=r"^The observation") as caught:
            policy.act(wrong)
        assert "stor" not in str(caught.value)


def test_each_row_of_a_batch_has_a_memory_of_its_own(tmp_path):
    make_run(tmp_path, "toy_envs:Dial-v0", "PPO.recurrent_core = @GRU()", "GRU.size = 4")
    together, *alone = (distrl.load_policy(tmp_path) for _ in range(4))
    for step, observations in enumerate(np.random.default_rng(0).uniform(-1, 1, (4, 3, 1))):
        if step == 2:
            together.reset(np.array([False, True, False]))
            alone[1].reset()
        expected = [policy.act(observation) for policy, observation in zip(alone, observations, strict=True)]
        np.testing.assert_allclose(together.act_batch(observations) - 15, np.array(expected) - 15, atol=2e-6)
    with pytest.raises(ValueError, match=r"remembers a batch of 3, and got 1. Call reset\(\)"):
        together.act([0])
    for rows in ([3], [True, False]):
        with pytest.raises(IndexError, match=r"remembers a batch of 3, and reset\(\) got"):
            together.reset(rows)


def test_it_wraps_an_env_as_its_run_did(tmp_path):
    wrappers = ("Experiment.wrappers = [@FrameStackObservation]", "FrameStackObservation.stack_size = 4")
    make_run(tmp_path, LAMP, *wrappers)
    policy = distrl.load_policy(tmp_path)
    observation, _ = policy.wrap(Lamp()).reset()
    assert (observation.shape, policy.act(observation) in (0, 1)) == ((4, 1), True)


def test_indices_clear_their_rows_and_a_mask_of_numbers_is_refused(tmp_path):
    make_run(tmp_path, "toy_envs:Dial-v0", "PPO.recurrent_core = @GRU()", "GRU.size = 4")
    policy, observations = distrl.load_policy(tmp_path), np.ones((3, 1))
    first = policy.act_batch(observations)
    for rows, cleared in (([1], [1]), (2, [2]), ({0, 2}, [0, 2]), ((-1,), [2]), ([], [])):
        policy.reset(rows)
        assert np.flatnonzero(policy.act_batch(observations) == first).tolist() == cleared
    for rows in ([0, 1, 0], [0.0, 1.0, 0.0], [[1]]):
        with pytest.raises(IndexError, match="booleans, or distinct indices from 0 to 2"):
            policy.reset(rows)


def test_a_copy_goes_on_from_the_same_memory_without_the_folder(tmp_path):
    make_run(tmp_path / "run", "toy_envs:Dial-v0", "PPO.recurrent_core = @GRU()", "GRU.size = 4")
    policy = distrl.load_policy(tmp_path / "run")
    first = policy.act([1])
    shutil.rmtree(tmp_path / "run")
    copies = [copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))]  # noqa: S301
    second = policy.act([1])
    assert [one.act([1]) for one in copies] == [second, second] != [first, first]


@pytest.mark.slow
def test_a_keras_policy_acts_in_a_fork_and_in_a_spawned_process(tmp_path):
    encoder = ("PPO.encoders = {'observation': @KerasEncoder()}", "KerasEncoder.layer = @layers")
    (tmp_path / "nets.py").write_text(
        "import gin\nfrom distrl.networks import tf\n@gin.configurable\ndef layers(): return tf.keras.layers.Dense(3)"
    )
    text = f"""
import multiprocessing, pathlib, distrl
from tests.tools.filmable import make_run
make_run(pathlib.Path("run"), "toy_envs:Dial-v0", "import nets", *{encoder})
policy = distrl.load_policy("run")
for method in ("fork", "spawn"):
    with multiprocessing.get_context(method).Pool(1) as pool:
        print(pool.map(policy.act, [[0.5]]) == [policy.act([0.5])])
"""
    assert command(tmp_path, sys.executable, "-c", text).stdout == "True\nTrue\n"


def test_a_run_that_has_saved_only_its_first_weights_gives_them_only_on_request(tmp_path):
    make_run(tmp_path, LAMP)
    records.record_start(tmp_path, "train")
    with pytest.raises(distrl.ConfigError, match="before the first step"):
        distrl.load_policy(tmp_path)
    assert distrl.load_policy(tmp_path, checkpoint=0).act([0]) in (0, 1)
