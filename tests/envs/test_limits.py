"""Eval plays episodes whole, and says so where it has to cut them."""

import functools

import gymnasium
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from distrl.acting import evaluation
from distrl.acting.driver import Seat
from distrl.acting.episodes import columns, summarize
from distrl.acting.evaluation import EvalPlayer
from distrl.envs.make import make_envs
from distrl.networks.actor import Actor
from tests import team_envs
from tests.acting.stored import Counting
from tests.envs.test_workers import in_fresh_interpreter
from tests.envs.toys import Counter, Pair, Scripted, experiment
from tests.turn_envs import Nim

NEVER = 10**9
LIMIT = functools.partial(TimeLimit, max_episode_steps=70)


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    """Episodes are cut at 10 steps, unless one ends within 50."""
    monkeypatch.setattr(evaluation, "_LEAST_LIMIT", 10)
    monkeypatch.setattr(evaluation, "_FOLLOWED_CHEAP_STEPS", 50)


def player_of(env, size=1, cut_at=0, eval_episodes=2, **settings):
    """The player, and a function that returns the row of one more eval."""
    settings = experiment(env, eval_episodes=eval_episodes, **settings)
    envs = make_envs(settings, size, for_eval=True)
    player = EvalPlayer(settings, envs, cut_at)
    seats = [Seat(Actor(Counting(spaces), greedy=True), [agent]) for agent, spaces in envs.spaces.items()]
    return player, lambda fresh=False: summarize(columns(player.play(seats, fresh=fresh), [*envs.spaces]))


def with_attribute(env, **attributes):
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    ("env", "added"),
    [
        (lambda: LIMIT(Counter(NEVER)), []),
        (lambda: Counter(NEVER), [LIMIT]),
        (lambda: with_attribute(Counter(70), max_steps=70), []),
        (lambda: SyncVectorEnv([lambda: LIMIT(Counter(NEVER))]), []),
        (lambda: with_attribute(Scripted(*["+"] * 70, "t"), max_cycles=70), []),
        (lambda: Scripted(*["+"] * 80), [LIMIT]),
    ],
)
def test_a_declared_limit_is_played_whole(env, added):
    row = player_of(env, wrappers=added)[1]()
    assert (row["length_mean"], row["return_mean"], "cut_share" in row) == (70, 70 * 71 / 2, False)


def test_registered_limits_are_known():
    makers = ["CartPole-v1", lambda: gymnasium.make_vec("CartPole-v1", 2), lambda: Nim(9)]
    assert [make_envs(experiment(env), 1, for_eval=True).declared_limit for env in makers] == [500, 500, 0]


@in_fresh_interpreter
def test_a_declared_limit_is_known_from_other_processes():
    in_vector = experiment(lambda: gymnasium.vector.AsyncVectorEnv([lambda: LIMIT(Counter(NEVER))]))
    for settings in (in_vector, experiment(lambda: LIMIT(Counter(NEVER)), vectorization="subprocess")):
        envs = make_envs(settings, 1, for_eval=True)
        assert envs.declared_limit == 70
        envs.close()


@pytest.mark.parametrize("env", [lambda: Counter(45), lambda: SyncVectorEnv([lambda: Counter(45)] * 2)])
def test_an_env_that_ends_without_saying_when_is_played_whole(env):
    row = player_of(env)[1]()
    assert (row["length_mean"], row["return_mean"], "cut_share" in row) == (45, 45 * 46 / 2, False)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_an_endless_env_is_cut_alike_in_every_eval_and_followed_once(mode):
    def make():
        return SyncVectorEnv([lambda: Counter(NEVER)] * 3, autoreset_mode=mode) if mode else Counter(NEVER)

    player, row = player_of(make, 3, eval_episodes=30)
    first, steps = row(), player.env_steps
    assert [first[key] for key in ("episodes", "return_min", "return_max", "cut_at", "cut_share")] == [
        30,
        55,
        55,
        10,
        1,
    ]
    assert row() == first
    assert player.env_steps - steps <= 400


def test_the_limit_is_above_every_episode_that_has_ended_and_then_stays():
    lengths = [30]
    player, row = player_of(lambda: with_attribute(Counter(), _lengths=iter(lambda: lengths[0], None)))
    assert row()["length_mean"] == 30
    for length, expected in ((NEVER, 60), (30, 30), (100, 60)):
        lengths[0] = length
        assert (row()["length_mean"], player.limit) == (expected, 60)


@pytest.mark.parametrize("final", [True, False])
def test_episodes_are_whole_again_once_later_weights_reach_an_end(final, monkeypatch):
    monkeypatch.setattr(evaluation, "_PAUSE_FACTOR", 10**6 if final else 0)
    lengths = [NEVER]
    player, row = player_of(lambda: with_attribute(Counter(), _lengths=iter(lambda: lengths[0], None)))
    assert row()["cut_at"] == 10
    lengths[0] = 45
    player.reconsider_limit(final)
    assert (row()["length_mean"], row(fresh=True)["length_mean"]) == (45, 45)


def test_an_eval_without_a_success_has_a_rate_of_zero():
    row = player_of(lambda: Counter(3), info_metrics=["is_success"])[1]()
    assert (row["success_rate"], row["info_share/is_success"]) == (0, 0)


def test_a_restarted_eval_cuts_where_the_last_did():
    assert player_of(lambda: Counter(45), cut_at=20)[1]()["cut_at"] == 20


@pytest.mark.parametrize(("length", "share"), [(4, None), (5, 1)])
@pytest.mark.parametrize("vectorization", ["plain", "vector"])
def test_an_episode_that_ends_at_the_limit_is_not_cut(length, share, vectorization):
    def make():
        plain = Counter(length)
        return plain if vectorization == "plain" else SyncVectorEnv([lambda: plain], autoreset_mode="SameStep")

    row = player_of(make, eval_max_episode_steps=4)[1]()
    assert (row["return_mean"], row["length_mean"], row.get("cut_share")) == (10, 4, share)


@pytest.mark.parametrize(
    ("env", "limit", "lengths"),
    [
        (lambda: Pair(9), 2, {"agent_0": 2, "agent_1": 2}),
        (team_envs.mixed, 3, {"early": 3, "late": None}),
        (team_envs.mixed, 4, {"early": 4, "late": 1}),
        (Nim, 3, {"first": 2, "second": 1}),
    ],
)
def test_the_users_limit_cuts_every_agent(env, limit, lengths):
    row = player_of(env, eval_max_episode_steps=limit)[1]()
    assert {agent: row.get(f"agents/{agent}/length_mean") for agent in lengths} == lengths
    assert (row["cut_at"], row["cut_share"]) == (limit, 1)
