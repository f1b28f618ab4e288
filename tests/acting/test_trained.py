"""The policy that `load_policy` returns."""

import numpy as np
import pytest

import distrl
from distrl.saving import checkpoints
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
