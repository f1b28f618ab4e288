import pytest

from distrl.core.errors import ConfigError
from tests.population.helpers import spec_of

CONTINUOUS = "Experiment.env_arguments = {'continuous': True}"
PBT = ("Policies.population = @PBT()", "PBT.ranges = {'learning_rate': (1e-4, 1e-2)}")


@pytest.mark.parametrize(
    ("env", "bindings", "lineups"),
    [
        ("toy_envs:Sign-v0", [], [{"agent": "main"}]),
        ("team_envs:team", [], [{"left": "main", "right": "main"}]),
        ("team_envs:mixed", [], [{"early": "early", "late": "late"}]),
        ("team_envs:team", ["Policies.assignment = 'independent'"], [{"left": "left", "right": "right"}]),
        ("team_envs:team", ["Policies.assignment = {'*': 'a', 'r*': 'b'}"], [{"left": "a", "right": "b"}]),
        ("toy_envs:Sign-v0", [*PBT, "PBT.size = 2"], [{"agent": "main_0"}, {"agent": "main_1"}]),
        (
            "team_envs:team",
            [*PBT, "PBT.size = 2", "Policies.assignment = 'independent'", "Policies.frozen = ['left']"],
            [{"left": "left", "right": "right_0"}, {"left": "left", "right": "right_1"}],
        ),
        (
            "team_envs:duel",
            ["Policies.population = @SelfPlay()"],
            [
                {"red": "main", "blue": "main"},
                {"red": "main", "blue": "main_past_0"},
                {"red": "main_past_1", "blue": "main"},
            ],
        ),
    ],
)
def test_agents_are_assigned_to_policies(env, bindings, lineups):
    assert spec_of(env, *bindings).lineups == lineups


@pytest.mark.parametrize(
    ("env", "bindings", "words"),
    [
        ("team_envs:mixed", ["Policies.assignment = 'shared'"], "'early' and 'late', whose spaces differ"),
        ("team_envs:team", ["Policies.assignment = {'left': 'a'}"], "gives 'right' no policy"),
        ("team_envs:team", ["Policies.assignment = {'lfet': 'a'}"], "Did you mean 'left'"),
        ("team_envs:team", ["Policies.assignment = {'*': '../a'}"], "Use letters"),
        ("team_envs:team", ["Policies.frozen = ['main']"], "nothing to train"),
        ("team_envs:team", ["Policies.frozen = ['left']"], "no policy: there is main"),
        ("team_envs:team", ["Policies.start_from = {'x': 'fresh'}"], "start_from names 'x'"),
        ("team_envs:duel", [CONTINUOUS, "Policies.algorithms = {'main': @DQN()}"], "policy 'main': DQN needs a"),
        ("team_envs:mixed", PBT, "evolves one policy"),
        ("toy_envs:Sign-v0", ["Policies.population = @SelfPlay()"], "needs two sides"),
        ("toy_envs:Sign-v0", ["PBT.size = 3"], "has no effect"),
        ("toy_envs:Sign-v0", PBT[:1], "PBT.ranges is not set"),
        ("toy_envs:Sign-v0", [PBT[0], "PBT.ranges = {'epochs': (1, 4)}"], "It can change gamma"),
        ("toy_envs:Sign-v0", [PBT[0], "PBT.ranges = {'gamma': (0.9, 2)}"], "goes too far: PPO.gamma is 2"),
        ("toy_envs:Sign-v0", [*PBT, "PBT.initial = {'learning_rate': [0.1]}"], "one for each member"),
    ],
)
def test_a_mistake_is_named(env, bindings, words):
    with pytest.raises(ConfigError, match=words):
        spec_of(env, *bindings)


def test_learners_share_the_trained_policies():
    run_spec = spec_of("team_envs:team", *PBT, "Policies.assignment = 'independent'", "Policies.frozen = ['left']")
    assert run_spec.share(None) == ("train", ["right_0", "right_1", "right_2", "right_3"])
    assert run_spec.share("2/3") == ("train-2", ["right_1"])
    assert sorted(name for i in (1, 2, 3) for name in run_spec.share(f"{i}/3")[1]) == list(run_spec.trained)
    assert run_spec.share("right_3, right_1") == ("train-right_3", ["right_1", "right_3"])
    for choice, words in {
        "1/5": "only 4",
        "0/2": "from 1/N",
        "left": "goes with 'right_0'",
        "x": "trains right_0",
    }.items():
        with pytest.raises(ConfigError, match=words):
            run_spec.share(choice)


def test_roles_with_other_lineups_have_other_fingerprints():
    choices = [[], ["Policies.assignment = 'independent'"], ["Policies.population = @SelfPlay()"], PBT]
    prints = [str(spec_of("team_envs:duel", *bindings).fingerprint()) for bindings in choices]
    assert len(set(prints)) == len(choices)
