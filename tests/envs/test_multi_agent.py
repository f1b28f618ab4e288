import functools

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.core.errors import ConfigError
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.make import make_envs
from distrl.envs.multi_agent.batch import MultiAgentEnvs
from distrl.envs.spaces import EnvError
from tests import team_envs
from tests.envs.test_workers import in_fresh_interpreter
from tests.envs.toys import Scripted, experiment, roll


def types(step, env=0):
    return "".join("FML"[kind] for kind in step.step_type[env])


@pytest.mark.parametrize(
    ("marks", "kinds", "observations", "rewards", "discounts"),
    [
        ("++x..", "FMLLLF", [10, 11, 12, 12, 12, 10], [0, 1, 2, 0, 0, 0], [1, 1, 0, 1, 1, 1]),
        ("++t..", "FMLLLF", [10, 11, 12, 12, 12, 10], [0, 1, 2, 0, 0, 0], [1, 1, 1, 1, 1, 1]),
        ("++...", "FMLLLF", [10, 11, 11, 11, 11, 10], [0, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1]),
        ("..++x", "LLFMLL", [1, 1, 12, 13, 14, 14], [0, 0, 0, 3, 4, 0], [1, 1, 1, 1, 0, 1]),
        ("+x++t", "FLFMLF", [10, 11, 12, 13, 14, 10], [0, 1, 0, 3, 4, 0], [1, 0, 1, 1, 1, 1]),
        ("+xxxx", "FLLLLF", [10, 11, 11, 11, 11, 10], [0, 1, 0, 0, 0, 0], [1, 0, 1, 1, 1, 1]),
        ("..x..", "LLLLLL", [1] * 6, [0] * 6, [1] * 6),
    ],
)
def test_an_agent_has_boundary_rows_while_it_is_absent(marks, kinds, observations, rewards, discounts):
    ticks = roll(MultiAgentEnvs([Scripted(*zip(marks, "++++x", strict=True))]), 5)
    step = ticks.agents["a"]
    assert (types(step), step.observation[0, :, 0].tolist()) == (kinds, observations)
    assert (step.reward[0].tolist(), step.discount[0].tolist()) == (rewards, discounts)
    assert [field.dtype for field in step] == [np.int32, np.float32, np.float32, np.float32]
    assert ticks.ended[0].nonzero()[0].tolist() == [4]


@st.composite
def scripts(draw, agents):
    peopled = st.text("+.xt", min_size=agents, max_size=agents).filter(lambda marks: "+" in marks)
    return [*draw(st.lists(peopled, min_size=1, max_size=6)), draw(st.text(".xt", min_size=agents, max_size=agents))]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 3).flatmap(lambda agents: st.lists(scripts(agents), min_size=1, max_size=3)))
def test_rows_keep_the_contract_however_agents_come_and_go(batch):
    ticks = roll(MultiAgentEnvs([Scripted(*script) for script in batch]), 16)
    for env, script in enumerate(batch):
        clock = np.arange(17) % len(script)
        assert (ticks.ended[env] == (clock == len(script) - 1)).all()
        for index, step in enumerate(ticks.agents.values()):
            kinds, rewards, discounts, seen = (field[env].reshape(-1) for field in step)
            marks = np.array([script[time][index] for time in clock])
            acted = np.append(False, kinds[:-1] != LAST)
            assert (kinds == np.where(marks == "+", np.where(acted, MID, FIRST), LAST)).all()
            assert (rewards == np.where(acted & (marks != "."), clock, 0)).all()
            assert (discounts == ~(acted & (marks == "x"))).all()
            is_news = (marks == "+") | (acted & (marks != "."))
            assert (seen == np.where(is_news, 10 + clock, np.append(1, seen[:-1]))).all()


def test_each_env_gets_the_actions_of_its_own_present_agents():
    own = [Scripted("+.", "xx"), Scripted("++", "xx")]
    envs = MultiAgentEnvs(own)
    envs.reset([0, 1])
    envs.step({"a": np.array([0, 1]), "b": np.array([1, 0])})
    assert [env.actions for env in own] == [[{"a": 0}], [{"a": 1, "b": 0}]]


def test_a_seeded_reset_forgets_all_that_came_before():
    envs = make_envs(experiment(team_envs.mixed), 3)
    np.testing.assert_equal(roll(envs, 17), roll(envs, 17))


def test_agents_keep_their_order_and_are_named_by_strings():
    envs = MultiAgentEnvs([team_envs.Signs([7, ("z", 1), 2])])
    assert list(envs.spaces) == ["7", "('z', 1)", "2"]
    assert types(roll(envs, 1).agents["7"]) == "FM"


def test_the_filler_is_in_its_space_and_allows_every_action():
    class Masked(Scripted):
        def observation_space(self, agent):
            mask = spaces.Box(0, 1, (2,), np.int8)
            return spaces.Dict(observation=spaces.Discrete(5, start=-7), action_mask=mask, say=spaces.Text(3))

        def _report(self):
            observations, *rest = super()._report()
            return dict.fromkeys(observations, {"observation": -5, "action_mask": [1, 0], "say": "go"}), *rest  # noqa: RUF024

    seen = roll(MultiAgentEnvs([Masked("+.", "++", "..")]), 2).agents["b"].observation
    np.testing.assert_equal(seen, {"observation": [[-3, -5, -5]], "action_mask": [[[1, 1], [1, 0], [1, 0]]]})


def with_part(index, value):
    return lambda *result: (*result[:index], value, *result[index + 1 :])


def test_missing_rewards_and_flags_count_as_nothing():
    step = roll(MultiAgentEnvs([Scripted("+", "+", "x", alter=lambda seen, *_: (seen, {}, {}, {}, None))]), 2).agents[
        "a"
    ]
    assert (types(step), step.reward.tolist(), step.discount.tolist()) == ("FML", [[0, 0, 0]], [[1, 1, 1]])


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (with_part(0, {"a": [1], "b": [np.nan]}), "Agent 'b': The env's observation holds NaN"),
        (with_part(0, {"a": [1, 2], "b": [1]}), r"Agent 'a': .* shape \(2,\), but should have \(1,\)"),
        (with_part(0, {"a": [1]}), "Agent 'b': The env returned no observation"),
        (with_part(1, {"b": "much"}), "Agent 'b': The env's reward is 'much'"),
        (with_part(2, {"b": [True, False]}), "Agent 'b': The env's terminated has shape"),
        (with_part(1, 1.0), r"step\(\) must return"),
        (lambda *result: result[:4], r"step\(\) must return"),
    ],
)
def test_a_faulty_step_is_named(alter, message):
    with pytest.raises(EnvError, match=message):
        roll(MultiAgentEnvs([Scripted("++", "++"), Scripted("++", "++", alter=alter)]), 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"possible_agents": []}, ConfigError, r"possible_agents is \[\]"),
        ({"possible_agents": [1, "1"]}, ConfigError, "a name of its own"),
        ({"action_space": lambda _: spaces.Text(3)}, ConfigError, "Agent 'a': The env's action is Text"),
        ({"reset": lambda seed: {"a": [1]}}, EnvError, r"reset\(\) must return"),
        ({"reset": lambda seed: ({}, {})}, EnvError, "must list the agents"),
        ({"reset": lambda seed: ({}, {}), "agents": []}, EnvError, "no agents after reset"),
        ({"reset": lambda seed: ({}, {}), "agents": ["z"]}, EnvError, "'z'. Add it to possible_agents"),
    ],
)
def test_a_faulty_env_is_named(changes, error, message):
    env = Scripted("+", "x")
    vars(env).update(changes)
    with pytest.raises(error, match=message):
        MultiAgentEnvs([env]).reset([0])


def test_the_space_check_names_the_agent():
    make = functools.partial(Scripted, "++", "++", alter=with_part(0, {"a": np.float32([5]), "b": np.float32([500])}))
    roll(make_envs(experiment(make), 1), 1)
    envs = make_envs(experiment(make, check_spaces=True), 1)
    with pytest.raises(EnvError, match=r"Agent 'b': The env's observation .* not in its space"):
        roll(envs, 1)
    with pytest.raises(EnvError, match="Agent 'a': The env's action is 2"):
        envs.step({"a": np.array([2]), "b": np.array([0])})


def test_a_wrapper_of_parallel_envs_applies():
    def shortened(env):
        env.possible_agents.pop()
        return env

    assert list(make_envs(experiment(team_envs.team, wrappers=(shortened,)), 1).spaces) == ["left"]


@pytest.mark.parametrize("env", [team_envs.team, "tests.team_envs:team"])
def test_there_is_no_vector_version(env):
    with pytest.raises(ConfigError, match=r"with one agent.*'plain' or 'subprocess'"):
        make_envs(experiment(env, vectorization="native"), 2)


@in_fresh_interpreter
def test_workers_give_the_stream_of_plain_envs():
    for env in (team_envs.mixed, team_envs.duel, "tests.envs.toys:Pair"):
        plain, spread = (
            make_envs(experiment(env, vectorization=way, info_metrics=("hit",)), 3, for_eval=True)
            for way in ("plain", "subprocess")
        )
        assert list(plain.spaces) == list(spread.spaces)
        np.testing.assert_equal(roll(plain, 25), roll(spread, 25))
        spread.close()


def test_the_toy_envs_pay_what_they_promise():
    team, duel, mixed = (
        roll(make_envs(experiment(env), 4), 10).agents for env in (team_envs.team, team_envs.duel, team_envs.mixed)
    )
    hits = [step.observation[:, :-1, 0] < 0 for step in team.values()]
    assert (team["left"].reward[:, 1:] == hits[0]).all()
    assert (duel["red"].reward[:, 1:] == 1 * hits[0] - hits[1]).all()
    assert (duel["red"].reward == -duel["blue"].reward).all()
    assert [types(step) for step in mixed.values()] == ["FMMMLLLLLLL", "LLLFMMMMMML"]
    assert (mixed["late"].reward[:, 4:] == (mixed["late"].observation[:, 3:-1] == 0)).all()


def test_a_real_env_gives_the_episode_that_it_gives_alone():
    module = pytest.importorskip("mpe2.simple_speaker_listener_v4")
    envs = make_envs(experiment(module.__name__, env_arguments={"max_cycles": 3}, check_spaces=True), 1)
    ticks = roll(envs, 4)
    alone = module.parallel_env(max_cycles=3)
    alone.reset(seed=0)
    for time in (1, 2, 3):
        observations, rewards, *_ = alone.step(dict.fromkeys(alone.agents, 0))
        for agent, step in ticks.agents.items():
            np.testing.assert_array_equal(step.observation[0, time], observations[agent])
            assert step.reward[0, time] == pytest.approx(rewards[agent])
    assert list(envs.spaces) == ["speaker_0", "listener_0"]
    assert all(types(step) == "FMMLF" and step.discount.all() for step in ticks.agents.values())


def test_a_turn_based_env_takes_turns_unless_a_wrapper_converts_it():
    pytest.importorskip("mpe2")
    name, convert = "mpe2.simple_adversary_v3:env", pytest.importorskip("pettingzoo.utils").aec_to_parallel
    assert make_envs(experiment(name), 1).takes_turns
    assert types(roll(make_envs(experiment(name, wrappers=(convert,)), 1), 1).agents["agent_0"]) == "FM"
