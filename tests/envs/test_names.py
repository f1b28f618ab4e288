import sys

import gymnasium
import pytest

from distrl.core.errors import ConfigError
from distrl.envs.batch import AGENT
from distrl.envs.make import make_envs
from tests.envs.toys import Counter, experiment


@pytest.mark.parametrize("name", ["tests.team_envs:team", "tests.team_envs.team", "tests:team_envs.team"])
def test_a_name_may_be_a_factory_that_takes_arguments(name):
    envs = make_envs(experiment(name, env_arguments={"continuous": True}), 1)
    assert not envs.spaces["left"].action.categorical


@pytest.mark.parametrize(
    "name", ["mpe2.simple_spread_v4", "mpe2:simple_spread_v4", "mpe2.simple_spread_v4:parallel_env"]
)
def test_a_pettingzoo_module_stands_for_its_parallel_env(name):
    pytest.importorskip("mpe2.simple_spread_v4")
    assert list(make_envs(experiment(name, env_arguments={"N": 2}), 1).spaces) == ["agent_0", "agent_1"]


@pytest.mark.filterwarnings("ignore:.*latest versioned environment")
@pytest.mark.parametrize("env_id", ["Pair", "Pair-v3"])
def test_a_registered_id_comes_before_a_factory_of_that_name(env_id, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, env_id, gymnasium.envs.registration.EnvSpec(env_id, lambda: Counter(1)))
    assert list(make_envs(experiment("tests.envs.toys:Pair"), 1).spaces) == [AGENT]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tests.team_envs:teams", "Did you mean 'team'"),
        ("tests.team_env", "Did you mean 'team_envs'"),
        ("tests.team_envs", "neither a function nor a module with a parallel_env"),
        ("tests.team_envs:STEPS", "neither a function"),
        ("tests.team_envs:Signs", "could not be made.*agents"),
        ("absent_module.env_v0", "not installed or not on PYTHONPATH"),
        (".relative:env", "could not be made"),
        ("Cartpole", "Did you mean 'CartPole-v"),
    ],
)
def test_a_name_that_gives_no_env_is_a_config_error(name, message):
    with pytest.raises(ConfigError, match=message):
        make_envs(experiment(name), 1)


@pytest.mark.parametrize("name", ["mpe2.simple_spread_v4", "pettingzoo.sisl:pursuit_v4", "Foraging-8x8-2p-2f-v3"])
def test_a_missing_package_names_the_extra(name, monkeypatch):
    for module in ("mpe2", "pettingzoo", "pettingzoo.sisl", "lbforaging"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=r"\.\[multiagent\]"):
        make_envs(experiment(name), 1)
