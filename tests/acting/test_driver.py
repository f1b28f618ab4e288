import numpy as np
import pytest

from distrl.acting.driver import Driver, Seat
from distrl.acting.episodes import Episode
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.seeds import draw_seeds
from distrl.core.types import FIRST, LAST, MID, PolicyStep, steps_of
from distrl.envs.batch import AGENT, PlainEnvs
from distrl.envs.spaces import to_spaces
from distrl.networks.actor import Actor
from distrl.replay.observers import Observer
from distrl.replay.windows import EpisodeCutter, PackedCutter, PaddedCutter
from tests.envs.toys import Counter


class CountingPolicy:
    """Its state is how often it has acted, which it also reports."""

    spaces = to_spaces(Counter.observation_space, Counter.action_space)
    needs_tensorflow = False

    def initial_state(self, batch):
        return {"calls": np.zeros((batch, 2))}

    def act(self, ops, weights, observation, state, greedy):
        calls = state["calls"]
        return PolicyStep(np.zeros(len(calls), np.int64), {"calls": calls + 1}, {"calls": calls[:, 0]})


def drive(*envs, **observers):
    actor = Actor(CountingPolicy(), greedy=True)
    actor.load({}, version=3, generation=2)
    return Driver(PlainEnvs(envs), [Seat(actor, **observers)], range(len(envs)))


def lengths(episodes):
    return sorted(episode.length for episode in episodes)


@pytest.mark.parametrize(
    "budget", [{}, {"max_steps": 0}, {"max_episodes": -1}, {"until": bool}, {"max_steps": -1, "max_episodes": 1}]
)
def test_running_without_a_budget_is_an_error(budget):
    with pytest.raises(ConfigError, match="needs a budget"):
        drive(Counter(2)).run(**budget)


def test_a_step_budget_does_not_count_boundary_rows():
    env, rows = Counter(2), []
    driver = drive(env, observers=[rows.append])
    assert driver.run(max_steps=5) == [Episode(2, {AGENT: 3.0})] * 2
    assert (driver.env_steps, env.steps, len(rows)) == (5, 5, 7)
    driver.run(max_steps=3)
    assert driver.env_steps == env.steps == 8


def test_a_batch_overshoots_its_step_budget_by_less_than_a_tick():
    envs = [Counter(1), Counter(2), Counter(7)]
    driver = drive(*envs)
    driver.run(max_steps=20)
    assert 20 <= driver.env_steps == sum(env.steps for env in envs) < 23


@pytest.mark.parametrize(("budget", "expected"), [(1, [9]), (2, [1, 9]), (4, [1, 2, 9, 9]), (6, [1, 1, 2, 2, 9, 9])])
def test_an_episode_budget_gives_each_env_a_fixed_share(budget, expected):
    assert lengths(drive(Counter(9), Counter(1), Counter(2)).run(max_episodes=budget)) == expected


def test_the_first_limit_to_be_reached_ends_a_run():
    assert lengths(drive(Counter(3)).run(max_steps=100, max_episodes=2)) == [3, 3]
    assert lengths(drive(Counter(3)).run(max_steps=4, max_episodes=2)) == [3]
    driver = drive(Counter(3))
    driver.run(max_steps=100, until=lambda: driver.env_steps == 2)
    assert driver.env_steps == 2


def test_an_episode_spans_calls_and_is_reported_once():
    driver = drive(Counter(4, 1))
    episodes = [episode for _ in range(6) for episode in driver.run(max_steps=1)]
    assert episodes == [Episode(4, {AGENT: 10.0}), Episode(1, {AGENT: 1.0})]


def test_a_row_holds_an_observation_and_what_followed_it():
    rows = []
    drive(Counter(2), observers=[rows.append]).run(max_steps=3)
    seen = nests.concatenate(rows)
    assert seen.step_type.tolist() == [FIRST, MID, LAST, FIRST]
    assert seen.next_step_type.tolist() == [MID, LAST, FIRST, MID]
    assert seen.observation[:, 2].tolist() == [0, 1, 2, 0]
    assert (seen.reward.tolist(), seen.discount.tolist()) == ([1, 2, 0, 1], [1, 0, 1, 1])
    assert (set(seen.policy_info["version"]), set(seen.policy_info["generation"])) == ({3}, {2})


def test_policy_state_carries_across_calls_and_restarts_with_each_envs_episode():
    rows = []
    driver = drive(Counter(2), Counter(5), observers=[rows.append])
    for _ in range(9):
        driver.run(max_steps=1)
    assert lengths(driver.run(max_episodes=2)) == [2, 5]
    seen = nests.concatenate(rows)
    np.testing.assert_equal(seen.policy_info["calls"], seen.observation[:, 2])


@pytest.mark.parametrize("cutter", [PackedCutter(4), PaddedCutter(4), EpisodeCutter(9, "error")], ids=type)
@pytest.mark.parametrize(("terminated", "truncated", "discount"), [(True, False, 0), (False, True, 1), (True, True, 0)])
def test_every_step_of_uneven_envs_is_stored_once_with_its_successor(cutter, terminated, truncated, discount):
    envs = [Counter(length, name=length, terminated=terminated, truncated=truncated) for length in (2, 5, 9)]
    parts = []
    driver = drive(*envs, observers=[Observer(cutter, parts.append)])
    driver.run(max_steps=70)
    driver.end_episodes()
    items = nests.concatenate(parts)
    valid = steps_of(items)
    steps, successors = items.observation[:, :-1][valid], items.observation[:, 1:][valid]
    assert (items.observation[:, :, 0] == items.observation[:, :1, 0]).all()
    assert len(np.unique(steps, axis=0)) == len(steps) == driver.env_steps == sum(env.steps for env in envs)
    np.testing.assert_equal(successors, np.add(steps, [0, 0, 1]))
    is_final = successors[:, 2] == successors[:, 0]
    np.testing.assert_equal(steps_of(items, items.discount)[valid], np.where(is_final, discount, 1))


def test_seeds_repeat_for_one_path_and_differ_between_paths():
    paths = [(7,), (7, 0), (7, 0, 0), (7, 1), (7, 1, 0), (7, 0, 1), (8,)]
    seeds = [seed for path in paths for seed in draw_seeds(2, *path)]
    assert seeds == [seed for path in paths for seed in draw_seeds(2, *path)]
    assert len(set(seeds)) == len(seeds)
    assert all(0 <= seed < 2**31 for seed in seeds)
