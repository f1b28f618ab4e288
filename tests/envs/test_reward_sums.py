"""Turn-based envs whose `last()` disagrees with their `rewards`."""

import functools

import gymnasium
import pytest

from distrl.core.errors import ConfigError
from distrl.envs.make import make_envs
from tests.acting.stored import Stored
from tests.envs.toys import experiment

pettingzoo = pytest.importorskip("pettingzoo")


class Rally(pettingzoo.AECEnv):
    """Six moves. Each pays the mover 2, and the other player `share`. The flags turn off a part of the protocol."""

    possible_agents = ("a", "b")

    def __init__(self, share=0.0, zeroes=True, adds=lambda move: True, clears=True, fills=True):
        self.share, self.zeroes, self.adds, self.clears, self.fills = share, zeroes, adds, clears, fills

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(7)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def observe(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = ["a", "b"], "a", 0
        for name in ("rewards", "_cumulative_rewards", "terminations", "truncations"):
            setattr(self, name, dict.fromkeys(self.agents, 0))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.moves += 1
        self.agent_selection = other = "b" if mover == "a" else "a"
        self._cumulative_rewards[mover] *= not self.zeroes
        if self.clears:
            self.rewards = {other: self.share}
        self.rewards[mover] = 2.0
        if self.adds(self.moves):
            self._accumulate_rewards()
        if not self.fills:
            self._clear_rewards()
        self.terminations = dict.fromkeys(self.agents, self.moves == 6)


def never(move):
    return False


def play(wrappers=(), **flags):
    envs = make_envs(experiment(functools.partial(Rally, **flags), wrappers=wrappers), 1, tries_first=True)
    stored = Stored(envs, "episode", 3)
    episodes = stored.driver.run(max_episodes=2)
    assert episodes[0] == episodes[1]
    return episodes[0].returns, next(x for x in stored.items if x.policy_info["agent"][0] == 0).reward[:3].tolist()


@pytest.mark.parametrize("share", [0.0, 0.5, 2.0])
@pytest.mark.parametrize(
    "flags", [{}, {"zeroes": False}, {"adds": never}, {"adds": never, "zeroes": False}, {"fills": False}]
)
def test_an_omission_gives_the_rewards_of_a_clean_env(flags, share):
    assert play(share=share, **flags) == (dict.fromkeys("ab", 6 + 3 * share), [2 + share] * 3)


def test_a_wrapper_gets_the_mended_rewards():
    doubled = functools.partial(gymnasium.wrappers.TransformReward, func=lambda reward: 2 * reward)
    assert play([doubled], adds=never) == ({"a": 6, "b": 6}, [4, 4, 4])


@pytest.mark.parametrize(
    "flags", [{"adds": never, "clears": False}, {"adds": lambda move: move == 1}, {"adds": lambda move: move == 6}]
)
def test_rewards_that_cannot_be_known_are_refused(flags):
    with pytest.raises(ConfigError, match=r"_accumulate_rewards\(\)"):
        play(share=0.5, **flags)
