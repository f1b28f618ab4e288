import gymnasium
import numpy as np
import pytest

from distrl.core.errors import ConfigError
from distrl.envs.batch import AGENT
from distrl.envs.make import make_envs
from distrl.envs.multi_agent.teams import pays_each_agent
from distrl.envs.spaces import EnvError
from tests.envs.test_multi_agent import types, with_part
from tests.envs.toys import Altered, Pair, experiment, roll

FORAGING = "lbforaging:Foraging-8x8-2p-2f-v3"


@pytest.mark.parametrize(("ends", "kinds"), [(2, ["FMLFM", "FMLFM"]), ([1, 3], ["FLLLF", "FMMLF"])])
def test_flags_are_shared_or_one_for_each_agent(ends, kinds):
    ticks = roll(make_envs(experiment(Pair, env_arguments={"ends": ends}, check_spaces=True), 2), 4)
    assert {agent: types(step) for agent, step in ticks.agents.items()} == {"agent_0": kinds[0], "agent_1": kinds[1]}
    assert [step.reward[0, 1] for step in ticks.agents.values()] == [1, 2]
    assert [(step.discount[0] == 0).sum() for step in ticks.agents.values()] == [1, 1]


@pytest.mark.parametrize(
    ("reward", "agents"),
    [(np.ones(2), ["agent_0", "agent_1"]), ([1, 2], ["agent_0", "agent_1"]), (1.0, [AGENT]), (np.ones(1), [AGENT])],
)
def test_the_reward_tells_how_many_agents_there_are_and_no_spare_env_is_made(reward, agents):
    made = []
    envs = make_envs(experiment(lambda: made.append(Pair(reward=reward)) or made[-1]), 2)
    roll(envs, 1)
    assert list(envs.spaces) == agents
    assert [env.calls[-2:] for env in made] == [[0, (0, 0)], [1, (0, 0)]]


def test_an_env_that_refuses_the_probe_has_one_agent():
    assert list(make_envs(experiment(lambda: Altered(Pair(), lambda *_: 1 / 0)), 1).spaces) == [AGENT]


def test_a_wrapper_can_make_one_agent_of_them():
    summed = experiment(Pair, wrappers=(lambda env: gymnasium.wrappers.TransformReward(env, sum),))
    assert roll(make_envs(summed, 1), 1).agents[AGENT].reward.tolist() == [[0, 3]]


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (with_part(0, (1,)), r"observation is \(1,\), but should have an entry for each of 2 agents"),
        (with_part(1, [0, np.nan]), "Agent 'agent_1': The env's reward holds NaN"),
        (with_part(3, [False] * 3), "truncated is .* each of 2 agents"),
        (with_part(0, (1, np.float32([-1]))), "Agent 'agent_1': .* not in its space"),
        (lambda *result: result[:4], r"step\(\) must return"),
    ],
)
def test_a_faulty_step_is_named(alter, message):
    with pytest.raises(EnvError, match=message):
        roll(make_envs(experiment(lambda: Altered(Pair(), alter), check_spaces=True), 1), 1)


@pytest.mark.parametrize("vector", [None, lambda num_envs: gymnasium.vector.SyncVectorEnv([Pair] * num_envs)])
def test_there_is_no_vector_version(vector, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Pair-v0", Pair, vector_entry_point=vector)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(ConfigError, match="'plain' or 'subprocess'"):
        make_envs(experiment(spec.id, vectorization="native"), 2)


def test_a_real_env_gives_the_episode_that_it_gives_alone():
    pytest.importorskip("lbforaging")
    ticks = roll(make_envs(experiment(FORAGING, check_spaces=True), 2), 51)
    for seed in range(2):
        alone = gymnasium.make(FORAGING, disable_env_checker=True)
        assert pays_each_agent(alone)  # This env carries state across a seeded reset.
        observations, _ = alone.reset(seed=seed)
        np.testing.assert_equal([step.observation[seed, 0] for step in ticks.agents.values()], list(observations))
    assert types(ticks.agents["agent_1"]) == "F" + "M" * 49 + "LF"
