"""Vector envs of one's own, which may not say when they reset, or say it wrongly."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from distrl.core.errors import ConfigError
from distrl.core.types import FIRST, LAST
from distrl.envs.batch import TIMED_OUT, PlainEnvs
from distrl.envs.make import make_envs
from tests.acting.stored import Stored
from tests.envs.test_vectors import evaluate
from tests.envs.toys import experiment

SIZE = 4
INFOS = {
    "none": lambda final, ended: {},
    "array": lambda final, ended: {"final_obs": final.copy(), "_final_obs": ended},
    "old": lambda final, ended: {"final_observation": [x.copy() if on else None for x, on in zip(final, ended)]},  # noqa: B905
    "ended only": lambda final, ended: {"terminal_observation": final[ended]},
    "list": lambda final, ended: [{"terminal_observation": x.copy()} if on else {} for x, on in zip(final, ended)],  # noqa: B905
    "reused": lambda final, ended: {"final_obs": final},
}


class Batch(gymnasium.vector.VectorEnv):
    """Observes the step's number and noise, and pays `pay(step)`. Each episode is truncated after one of `lengths`."""

    num_envs, single_observation_space, single_action_space = SIZE, spaces.Box(0, 99, (2,)), spaces.Discrete(2)

    def __init__(self, resets, declared=None, info="none", lengths=(3,), pay=lambda step: step, shows_step=True):
        self.metadata = {"autoreset_mode": AutoresetMode(declared)} if declared else {}
        self._resets, self._info, self._lengths, self._pay, self._shows_step = resets, info, lengths, pay, shows_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, self._ends = np.zeros(SIZE, int), np.zeros(SIZE, int)
        self._observation, self._ended = np.zeros((SIZE, 2), np.float32), np.zeros(SIZE, bool)
        self._begin(~self._ended)
        return self._observation, {}

    def step(self, actions):
        self._steps += 1
        self._observation[:] = np.c_[self._steps * self._shows_step, self.np_random.random(SIZE)]
        if self._resets == "NextStep":
            self._begin(self._ended)
        reward, self._ended = self._pay(self._steps.astype(float)), self._steps >= self._ends
        info = INFOS[self._info](self._observation, self._ended)
        if self._resets == "SameStep":
            self._begin(self._ended)
        return self._observation, reward, np.zeros(SIZE, bool), self._ended, info

    def _begin(self, envs):
        self._steps[envs], self._observation[envs, 0] = 0, 0
        self._observation[envs, 1] = self.np_random.random(envs.sum())
        self._ends[envs] = self.np_random.choice(self._lengths, envs.sum())


def collected(*arguments, **keywords):
    """The pairs of length and return, and the items of whole episodes, after the mode has been found."""
    stored = Stored(make_envs(experiment(lambda: Batch(*arguments, **keywords)), SIZE), "episode", 9)
    episodes = stored.driver.run(max_episodes=SIZE)
    stored.cut.clear()
    episodes += stored.driver.run(max_episodes=160)
    return {(one.length, one.returns["agent"]) for one in episodes}, stored.items


@pytest.mark.parametrize("declared", [None, "SameStep"])
@pytest.mark.parametrize("info", INFOS)
def test_a_reset_on_the_same_step_keeps_episodes_apart(declared, info):
    results, items = collected("SameStep", declared, info, lengths=(2, 4))
    assert results == {(2, 3), (4, 10)}
    for item in items:
        length = item.step_type.tolist().index(LAST)
        final = length - (info in ("none", "reused"))  # Without a final observation, the one before stands in.
        assert item.observation[: length + 1, 0].tolist() == [*range(length), final]
        assert item.reward[:length].tolist() == [*range(1, length + 1)]
        assert (item.step_type[0], item.discount[:length].min()) == (FIRST, 1)


@pytest.mark.parametrize("resets", ["SameStep", "NextStep"])
@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"lengths": (2, 4), "pay": lambda step: 1.0 * (step == 2)}, {(2, 1), (4, 1)}),
        ({"lengths": (2, 4), "pay": np.ones_like}, {(2, 2), (4, 4)}),  # It pays for a reset too.
        ({"shows_step": False, "pay": lambda step: 1.0 * (step == 3)}, {(3, 1)}),
        ({"shows_step": False, "lengths": (2, 4)}, {(2, 3), (4, 10)}),
        ({"lengths": (1,)}, {(1, 1)}),
    ],
    ids=["by observations", "against rewards", "by lengths", "by rewards", "one step"],
)
def test_an_undeclared_mode_is_found(resets, task, expected):
    assert collected(resets, **task)[0] == expected


@pytest.mark.parametrize("task", [{"lengths": (2, 4)}, {"shows_step": False}])
@pytest.mark.parametrize(
    ("resets", "declared"), [*itertools.permutations(["SameStep", "NextStep"]), ("Disabled", None)]
)
def test_a_mode_that_is_not_the_declared_one_is_refused(resets, declared, task):
    with pytest.raises(ConfigError, match=rf"AutoresetMode\.{AutoresetMode(resets).name}"):
        collected(resets, declared, **task)


def test_a_reset_that_ignores_its_mask_is_refused():
    class Noiseless(gymnasium.vector.VectorObservationWrapper):
        def observations(self, observations):
            return observations * [1, 0]

    def make():
        return Noiseless(Batch("Disabled", "Disabled", lengths=range(2, 9)))

    with pytest.raises(ConfigError, match="reset_mask"):
        Stored(make_envs(experiment(make), SIZE)).driver.run(max_episodes=40)


def test_the_first_eval_of_an_undeclared_mode_plays_the_episodes_of_the_declared_one():
    found = [
        evaluate(experiment(lambda x=x: Batch("SameStep", x, lengths=(2, 5, 7))), SIZE) for x in (None, "SameStep")
    ]
    assert found[0] == found[1]
    assert set(found[0]) == {2, 5, 7}


def test_eval_makes_an_env_again_that_is_seeded_only_when_it_is_made():
    class Sealed(Batch):
        def __init__(self, distrl_seed):
            super().__init__("NextStep", "NextStep", lengths=range(2, 30))
            self._seeds = itertools.count(distrl_seed)

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(self._seeds))

    assert len(set(evaluate(experiment(Sealed, wrappers=[gymnasium.vector.VectorWrapper]), SIZE))) > 3


@pytest.mark.parametrize("resets", ["SameStep", "NextStep"])
@pytest.mark.parametrize(
    "info",
    [
        lambda flags, ended: {TIMED_OUT: flags},
        lambda flags, ended: {TIMED_OUT: flags[ended]},
        lambda flags, ended: {"final_info": {TIMED_OUT: flags}},
        lambda flags, ended: [{TIMED_OUT: True} if flag else {} for flag in flags],
    ],
)
def test_an_end_that_info_calls_a_time_limit_is_a_truncation(resets, info):
    class Done(Batch):
        def step(self, actions):
            observation, reward, never, ended, _ = super().step(actions)
            return observation, reward, ended, never, info(reward == 4, ended)

    stored = Stored(make_envs(experiment(lambda: Done(resets, resets, lengths=(2, 4))), SIZE), "episode", 9)
    stored.driver.run(max_episodes=40)
    lengths = [item.step_type.tolist().index(LAST) for item in stored.items]
    assert {(n, item.discount[n - 1]) for n, item in zip(lengths, stored.items, strict=True)} == {(2, 0), (4, 1)}


def test_a_plain_envs_time_limit_in_info_is_a_truncation():
    class Done(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:2], True, False, {TIMED_OUT: action == 1}

    envs = PlainEnvs([Done(gymnasium.make("CartPole-v1")) for _ in range(2)])
    envs.reset([0, 1])
    assert envs.step({"agent": np.arange(2)}).agents["agent"].discount.tolist() == [0, 1]
