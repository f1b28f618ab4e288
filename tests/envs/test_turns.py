import functools

import gymnasium
import numpy as np
import pytest

from distrl.acting.episodes import Episode
from distrl.core.errors import ConfigError
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.make import make_envs
from distrl.envs.spaces import EnvError
from distrl.envs.wrappers.apply import wrap
from distrl.envs.wrappers.builtin import MaskFromInfo
from tests.acting.stored import Stored
from tests.envs.test_workers import in_fresh_interpreter
from tests.envs.toys import experiment
from tests.turn_envs import Nim


def games(env, for_eval=False, **settings):
    """An episode, and each player's item of it. Each move takes one stone."""
    envs = make_envs(experiment(env, **settings), 1, for_eval=for_eval, tries_first=True)
    stored = Stored(envs, "episode", 3)
    episode, _ = stored.driver.run(max_episodes=2)
    return episode, [next(item for item in stored.items if item.policy_info["agent"][0] == agent) for agent in (0, 1)]


def check_five_stones(episode, first, second):
    assert episode == Episode(5, {"first": 0.75, "second": -0.75}, {"first": 3, "second": 2})
    assert first.observation["observation"].tolist() == [5, 3, 1, 0]
    assert first.step_type.tolist() == [FIRST, MID, MID, LAST]
    assert (first.reward.tolist(), first.discount.tolist()) == ([0, 0, 0.75, 0], [1, 1, 0, 1])
    assert first.policy_info["calls"][:3].tolist() == [0, 1, 2]
    # Its first step also has the toll from before its first turn, and its last has the loss.
    assert second.observation["observation"].tolist() == [4, 2, 0, 0]
    assert (second.reward.tolist(), second.discount.tolist()) == ([0.25, -1, 0, 0], [1, 0, 1, 1])


def test_a_step_runs_from_a_move_to_the_next_turn_and_the_loser_gets_its_loss():
    episode, items = games(lambda: Nim(5, toll=0.25))
    check_five_stones(episode, *items)


@in_fresh_interpreter
def test_a_game_in_a_worker_gives_the_same():
    episode, items = games(lambda: Nim(5, toll=0.25), vectorization="subprocess")
    check_five_stones(episode, *items)


def test_masks_in_infos_apply_through_the_wrapper():
    episode, items = games(lambda: Nim(5, toll=0.25, masks_in_info=True), wrappers=[MaskFromInfo], check_spaces=True)
    check_five_stones(episode, *items)
    assert items[0].observation["action_mask"][2].tolist() == [1, 0]


def test_a_limit_on_moves_truncates_everyone():
    limit = {"wrappers": [functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=3)]}
    episode, (first, second) = games(Nim, True, **limit)
    assert episode.length == 3
    assert (first.observation["observation"].tolist(), first.discount.min()) == ([7, 5, 4, 4], 1)
    assert (second.observation["observation"].tolist(), second.discount.min()) == ([6, 4, 4, 4], 1)


def test_shaped_rewards_are_trained_on_and_the_games_own_are_reported():
    episode, (first, _) = games(
        lambda: Nim(5), wrappers=[functools.partial(gymnasium.wrappers.ClipReward, max_reward=0.5)]
    )
    assert (episode.returns["first"], episode.shaped_returns["first"], first.reward.sum()) == (1, 0.5, 0.5)


def test_a_wrapped_game_can_be_played_in_pettingzoos_way():
    env, seen = wrap([MaskFromInfo], Nim(2, masks_in_info=True)), []
    env.reset()
    for agent in env.agent_iter():
        observation, reward, terminated, _, _ = env.last()
        seen.append((agent, observation["observation"], reward))
        env.step(None if terminated else 0)
    assert seen == [("first", 2, 0), ("second", 1, 0), ("first", 0, -1), ("second", 0, 1)]


def test_a_player_that_never_moved_still_loses():
    envs = make_envs(experiment(lambda: Nim(1)), 1)
    assert Stored(envs).driver.run(max_episodes=1)[0].returns == {"first": 1, "second": -1}


def test_what_cannot_work_is_named():
    class Lingering(Nim):
        def step(self, action):
            return None if action is None else super().step(action)

    with pytest.raises(EnvError, match=r"still in env\.agents after step\(None\)"):
        games(lambda: Lingering(3))
    with pytest.raises(ConfigError, match="RepeatAction cannot apply"):
        games(Nim, wrappers=[functools.partial(gymnasium.wrappers.RepeatAction, num_repeats=2)])


def test_tic_tac_toe_goes_by_its_name():
    pytest.importorskip("pettingzoo")
    stored = Stored(make_envs(experiment("pettingzoo.classic.tictactoe_v3"), 2), "episode", 5)
    assert {tuple(episode.returns.values()) for episode in stored.driver.run(max_episodes=4)} == {(1, -1)}
    assert {(item.policy_info["agent"][0], np.sum(item.reward)) for item in stored.items} == {(0, 1), (1, -1)}
