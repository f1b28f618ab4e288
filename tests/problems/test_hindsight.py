import contextlib
import dataclasses
import json
import threading

import gymnasium
import numpy as np
import pytest

import distrl
from benchmarks.problem_envs import BitFlip
from distrl.acting.driver import Driver, Seat
from distrl.core.types import HINDSIGHT, LAST, steps_of
from distrl.envs.batch import PlainEnvs
from distrl.envs.goals import Goals
from distrl.envs.workers import SubprocessEnvs
from distrl.learning import Transitions
from distrl.replay.observers import observer_for
from distrl.testing.bench import Bench
from tests.population.helpers import spec_of

DQN = distrl.DQN(hindsight=True, batch_size=256, fused_updates=16, sequence_length=8)
SHORT = dataclasses.replace(DQN, batch_size=32, fused_updates=4)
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


def judged(items):
    """For each step: what it reached, and its other goals with their rewards and discounts."""
    valid, other = steps_of(items), items.policy_info[HINDSIGHT]
    reached = items.observation["achieved_goal"][:, 1:][valid][:, None]
    return reached, *(steps_of(items, other[name])[valid] for name in ("goal", "reward", "discount"))


class Costly(Counter):
    """Its third step costs 7, by an info that it reuses. Each reward is scaled by an attribute that changes."""

    def __init__(self):
        super().__init__()
        self.info, self.lock = {"unpicklable": lambda: 0}, threading.Lock()

    def step(self, action):
        self.info["cost"], self.scale = 7 * (self.count == 2), self.count + 1
        self.count += 1
        reward = self.compute_reward(self.count, 9999, self.info)
        return {"achieved_goal": self.count, "desired_goal": 9999}, reward, False, self.count == 5, self.info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.scale * (achieved_goal - desired_goal) - info["cost"]


def test_compute_reward_sees_the_info_and_the_attributes_of_its_own_step():
    reached, goal, reward, _ = judged(Bench(SHORT, Costly).collect())
    np.testing.assert_array_equal(reward, reached * (reached - goal) - 7 * (reached == 3))


def test_notes_come_from_workers_and_from_one_that_was_made_again(tmp_path):
    class Crashes(Costly):
        def step(self, action):
            if self.count == 3 and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                raise RuntimeError
            return super().step(action)

    bench = Bench(SHORT, Costly)
    with contextlib.closing(SubprocessEnvs(lambda share: PlainEnvs([Crashes()]), 1, distrl.Runtime())) as envs:
        envs.take_notes()
        observer = observer_for(bench.replay, bench.cut, Goals([Costly()]))
        bench.driver = Driver(envs, [Seat(bench.actor, observers=[observer])], [0])
        reached, goal, reward, _ = judged(bench.collect())
        assert envs.rebuilds == 1
    np.testing.assert_array_equal(reward, reached * (reached - goal) - 7 * (reached == 3))


def test_an_inherited_compute_terminated_that_only_raises_counts_as_absent():
    class Inherits(Counter):
        def compute_terminated(self, *_):
            raise NotImplementedError

    reached, _, _, discount = judged(Bench(SHORT, lambda: Inherits(falls=True)).collect())
    assert (discount == (reached != 5)).all()


class Restless(Counter):
    """As AntMaze-v3: compute_terminated draws a new goal when one is reached, and the step is paid by the new one."""

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.count, self.goal = 0, np.array(self.np_random.integers(1, 6))
        return {"achieved_goal": 0, "desired_goal": self.goal.copy()}, {}

    def step(self, action):
        self.count += 1
        observation = {"achieved_goal": self.count, "desired_goal": self.goal.copy()}
        ended = self.compute_terminated(self.count, self.goal, {})
        return observation, self.compute_reward(self.count, self.goal, {}), ended, self.count == 5, {}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        if achieved_goal == desired_goal:
            self.goal += self.np_random.integers(1, 4)
        return False


def test_asking_does_not_change_the_env_that_is_played():
    goals = []
    for hindsight in (True, False):
        items = Bench(dataclasses.replace(SHORT, hindsight=hindsight), Restless, num_envs=1).collect()
        goals.append(items.observation["desired_goal"])
    np.testing.assert_array_equal(*goals)


def test_a_step_that_rounding_tips_over_a_threshold_is_no_disagreement():
    class Edge(Counter):
        def step(self, action):
            return {"achieved_goal": 1 + 1e-9, "desired_goal": 0}, -1, False, True, {}

        def reset(self, *, seed=None, options=None):
            return {"achieved_goal": 5, "desired_goal": 0}, {}

        def compute_reward(self, achieved_goal, desired_goal, info):
            return -float(abs(achieved_goal - desired_goal) > 1)

    assert (judged(Bench(SHORT, Edge).collect())[2] == 0).all()


class LateCost(Counter):
    total = 0

    def step(self, action):
        self.total += 1
        self.bonus = -500 * (self.total == 2100)
        return super().step(action)


class NeverStops(Counter):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal >= 3


class OwnGoal(Counter):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return achieved_goal - 9999


class BySuccess(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": False}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return info["is_success"]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (LateCost, "paid -10494 after a step for which its compute_reward.* returns -9994"),
        (lambda: gymnasium.wrappers.ClipReward(Counter(), -1, 0), "paid -1 "),
        (NeverStops, "went on after a step for which its compute_terminated"),
        (OwnGoal, "ignores desired_goal"),
        (BySuccess, "about the real goal"),
    ],
)
def test_an_env_whose_verdict_on_other_goals_would_be_wrong_is_refused(env, words):
    with pytest.raises(distrl.ConfigError, match=words):
        play(env, 2200)


class Point(gymnasium.Env):
    """Walks in a plane. Its reward is `pay(self, distance, info)`, less the cost of the action and of the place."""

    observation_space = gymnasium.spaces.Dict(
        {name: gymnasium.spaces.Box(-9, 9, (2,)) for name in ("achieved_goal", "desired_goal")}
    )
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, pay, goal=None):
        self.pay, self.fixed = pay, goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self.goal, self.count = self.goal if self.fixed is None else np.array(self.fixed), 0
        return {"achieved_goal": self.at, "desired_goal": self.goal}, {}

    def step(self, action):
        before = np.linalg.norm(self.at - self.goal)
        self.at, self.count = self.at + 0.2 * np.array([[0, 1], [1, 0], [0, -1], [-1, 0]][action]), self.count + 1
        distance = np.linalg.norm(self.at - self.goal)
        info = {"distance": distance, "before": before, "near": distance < 0.8, "offset": self.goal - self.at}
        info |= {"effort": 0.1 * action, "wind": np.linalg.norm(self.at), "name": "point", "nothing": None}
        reward = self.compute_reward(self.at, self.goal, info)
        return {"achieved_goal": self.at, "desired_goal": self.goal}, reward, False, self.count == 10, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.pay(self, np.linalg.norm(achieved_goal - desired_goal), info) - info["effort"] - info["wind"]


def play(env, steps):
    bench = Bench(SHORT, env, num_envs=1)
    bench.actor.load(bench.weights())
    bench.driver.run(max_steps=steps)
    return bench


@pytest.mark.parametrize(
    ("pay", "goal", "entry"),
    [
        (lambda env, distance, info: -np.linalg.norm(env.at - env.goal), None, "self.goal"),
        (lambda env, distance, info: float(np.linalg.norm(env.at - env.goal) < 0.01) - distance, None, "self.goal"),
        (lambda env, distance, info: 10 * (distance < 0.1) - info["distance"], None, "distance"),
        (lambda env, distance, info: 10 * (distance < 0.1) - info["distance"], (0.5, 0.5), "distance"),
        (lambda env, distance, info: info["before"] - distance, None, "before"),
        (lambda env, distance, info: info["near"] - distance, None, "near"),
        (lambda env, distance, info: -abs(info["offset"]).sum() - distance, None, "offset"),
    ],
)
def test_a_reward_that_reads_the_real_goal_is_refused(pay, goal, entry):
    with pytest.raises(distrl.ConfigError, match=f"reads .*{entry}.*depends on the real goal"):
        play(lambda: Point(pay, goal), 1100)


@pytest.mark.parametrize("goal", [None, (0.0, 0.0), (0.5, 0.5)])
def test_costs_that_do_not_depend_on_the_goal_are_kept(goal):
    items = play(lambda: Point(lambda env, distance, info: -distance - env.count, goal), 300).collect()
    reached, goals, reward, _ = judged(items)
    real = steps_of(items, items.observation["desired_goal"])[steps_of(items)][:, None]
    change = np.linalg.norm(reached - real, axis=-1) - np.linalg.norm(reached - goals, axis=-1)
    np.testing.assert_allclose(reward, steps_of(items, items.reward)[steps_of(items)][:, None] + change, atol=1e-4)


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
