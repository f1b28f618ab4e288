import json
import logging

import gymnasium
import numpy as np
import pytest

import distrl
from benchmarks.problem_envs import BitFlip
from distrl.core.types import HINDSIGHT, LAST, steps_of
from distrl.learning import Transitions
from distrl.testing.bench import Bench
from tests.population.helpers import spec_of

DQN = distrl.DQN(hindsight=True, batch_size=256, fused_updates=16, sequence_length=8)
NUMBER = gymnasium.spaces.Box(0, 1e6, ())


class Counter(gymnasium.Env):
    """It achieves 1, 2, 3 and so on up to `steps`, and never its goal. With `falls`, that end is a termination."""

    observation_space = gymnasium.spaces.Dict(achieved_goal=NUMBER, desired_goal=NUMBER)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, steps=5, falls=False, bonus=0):
        self.steps, self.falls, self.bonus = steps, falls, bonus

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"achieved_goal": 0, "desired_goal": 9999}, {}

    def step(self, action):
        self.count += 1
        ends, reward = self.count == self.steps, self.compute_reward(self.count, 9999, {}) + self.bonus
        return {"achieved_goal": self.count, "desired_goal": 9999}, reward, ends and self.falls, ends, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return achieved_goal - desired_goal

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal == desired_goal


@pytest.mark.parametrize(("steps", "falls"), [(5, False), (5, True), (1003, False)])
def test_goals_come_from_the_rest_of_the_episode_with_the_envs_own_verdict(steps, falls):
    items = Bench(DQN, lambda: Counter(steps, falls), num_envs=1).collect()
    valid, other = steps_of(items), items.policy_info[HINDSIGHT]
    reached = items.observation["achieved_goal"][:, 1:][valid][:, None]
    goal, reward, discount = (steps_of(items, other[name])[valid] for name in ("goal", "reward", "discount"))
    assert goal.shape[1] == 4
    assert (other["known"] == (items.step_type != LAST)[..., None]).all()
    assert (reached[:, 0] == steps_of(items, items.observation["achieved_goal"])[valid] + 1).all()
    assert ((reached <= goal) & (goal <= steps)).all()
    assert steps > 5 or set(goal[reached[:, 0] == 2].ravel()) == {2, 3, 4, 5}
    np.testing.assert_array_equal(reward, reached - goal)
    np.testing.assert_array_equal(discount, reached != goal)


def test_a_fall_ends_the_episode_for_any_goal():
    class NeverDone(Counter):
        def compute_terminated(self, *_):
            return False

    items = Bench(DQN, lambda: NeverDone(falls=True)).collect()
    assert (
        steps_of(items, items.policy_info[HINDSIGHT]["discount"] == items.discount[..., None])[steps_of(items)]
    ).all()


def test_four_steps_in_five_are_relabelled_and_the_next_observation_keeps_the_goal():
    items, cutter, rng = Bench(DQN, Counter).collect(), Transitions(DQN), np.random.default_rng(0)
    rows, draws, _ = cutter.cut(cutter.relabelled(items, rng), {"gamma": 1.0}, None, rng)
    batch = cutter.minibatch(rows, {name: draw.ravel() for name, draw in draws.items()})
    goal, after = batch["observation"]["desired_goal"].numpy(), batch["next_observation"]
    assert (goal != 9999).mean() == pytest.approx(0.8, abs=0.03)
    np.testing.assert_array_equal(after["desired_goal"], goal)
    np.testing.assert_array_equal(batch["reward"], after["achieved_goal"] - goal)
    np.testing.assert_array_equal(batch["discount"], after["achieved_goal"] != goal)
    assert (items.observation["desired_goal"] == 9999).all()


def test_a_reward_that_compute_reward_does_not_explain_is_reported_once(caplog):
    with caplog.at_level(logging.WARNING):
        Bench(DQN, Counter).collect()
        assert not caplog.records
        Bench(DQN, lambda: Counter(bonus=500)).collect()
    assert ["two kinds of reward" in record.message for record in caplog.records] == [True]


def test_what_hindsight_cannot_work_with_is_named():
    class NeedsInfo(Counter):
        def compute_terminated(self, achieved_goal, desired_goal, info):
            return info["fell"]

    with pytest.raises(distrl.ConfigError, match=r"compute_terminated failed.*KeyError"):
        Bench(DQN, NeedsInfo).collect()
    with pytest.raises(distrl.ConfigError, match="needs a gymnasium env with compute_reward"):
        Bench(DQN, lambda: gymnasium.make("CartPole-v1"))
    with pytest.raises(distrl.ConfigError, match=r"Set SAC.n_step to 1"):
        distrl.SAC(hindsight=True, n_step=3)
    with pytest.raises(distrl.ConfigError, match=r"SAC.hindsight needs a Dict observation with achieved_goal"):
        spec_of("problems.helpers:Steer", "Experiment.algorithm=@SAC()", "SAC.hindsight=True")


@pytest.mark.slow
def test_a_run_learns_to_flip_bits_and_counts_only_real_steps(tmp_path):
    algorithm = distrl.DQN(
        hindsight=True, gamma=0.9, epsilon=0.3, learning_rate=2e-3, prioritized=0.25, capacity=20_000
    )
    settings = {"root_dir": tmp_path, "env_arguments": {"bits": 6}, "eval_episodes": 50, "held_out_steps": 200}
    distrl.train(BitFlip, algorithm, steps=3000, vectorization="subprocess", **settings)
    summary = distrl.train(BitFlip, algorithm, steps=12_000, **settings)
    assert summary["train_steps"] == pytest.approx((summary["env_steps"] - 1000) * 0.25, rel=0.15)
    assert json.loads((tmp_path / "eval" / "metrics.jsonl").read_text().splitlines()[-1])["success_rate"] > 0.8
    assert "collect/success_rate" in (tmp_path / "train" / "metrics.jsonl").read_text()
