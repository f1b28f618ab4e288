"""Critics that see more than the actor, and SAC's memory."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import distrl
from benchmarks.problem_envs import Lucky, LuckyTeam
from distrl import testing
from distrl.acting.trained import TrainedPolicy
from distrl.envs.multi_agent.batch import MultiAgentEnvs
from distrl.envs.spaces import to_spaces
from distrl.networks import GRU, LSTM
from distrl.testing.bench import Bench
from tests.problems.helpers import SMALL, actions_of, assert_exports_agree, lively
from tests.team_envs import Mixed

LUCK = ["observation/luck"]
ON_POLICY = {"batch_size": 64, "sequence_length": 8, "critic_only": LUCK}
ALGORITHMS = {
    "ppo": distrl.PPO(**ON_POLICY, epochs=1, minibatches=2),
    "impala_gru": distrl.IMPALA(**ON_POLICY, recurrent_core=GRU(4)),
    "sac": distrl.SAC(**SMALL, critic_only=LUCK, normalize_observations="running"),
}
RECURRENT = distrl.SAC(
    **SMALL,
    recurrent_core=LSTM(8),
    sequence_length=6,
    burn_in=2,
    learning_rate=0.01,
    tau=0.2,
    initial_temperature=1e-6,
    target_entropy=-30,
)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_actor_never_depends_on_the_critics_fields_and_the_value_does(name):
    bench = Bench(ALGORITHMS[name], Lucky)
    bench.train(3)
    cue, weights = np.float32([[0.3, -0.2]]), bench.weights()
    expected = actions_of(bench.policy, weights, {"cue": cue})
    for luck in (-1, 1, np.nan):
        assert (actions_of(bench.policy, weights, {"cue": cue, "luck": np.float32([luck])}) == expected).all()
    policy = TrainedPolicy(bench.policy, weights)
    assert policy.value({"cue": cue[0], "luck": -1}) != policy.value({"cue": cue[0], "luck": 1})
    assert (policy.act({"cue": cue[0]}) == expected[0]).all()


@pytest.mark.parametrize(
    "algorithm", [ALGORITHMS["ppo"], distrl.SAC(critic_only=LUCK, recurrent_core=GRU(4))], ids=["ppo", "sac_gru"]
)
def test_the_exports_do_without_those_fields(algorithm, tmp_path):
    policy = algorithm.policy(to_spaces(Lucky.observation_space, Lucky.action_space))
    names = assert_exports_agree(policy, lively(policy), {"cue": np.float32([[0.3, -0.2], [1, 0]])}, tmp_path)
    assert [name for name in names if name != "state"] == ["observation/cue"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["observation/lick"], "PPO.critic_only names 'observation/lick'.*Did you mean 'observation/luck'"),
        (["observation/*"], "needs some field"),
        (["observation/action_mask"], "and any action_mask"),
    ],
)
def test_fields_that_cannot_be_the_critics_alone_are_refused(names, words):
    space = spaces.Dict(luck=spaces.Discrete(2), action_mask=spaces.MultiBinary(2))
    with pytest.raises(distrl.ConfigError, match=words):
        distrl.PPO(critic_only=names).policy(to_spaces(space, spaces.Discrete(2)))


def test_a_team_state_follows_agents_that_die_and_join():
    envs = MultiAgentEnvs([distrl.TeamState(Mixed())], check_spaces=True)
    ticks = [envs.reset([0])] + [envs.step({"early": np.zeros(1, int), "late": np.zeros(1, int)}) for _ in range(5)]
    seen = [tick.agents["early" if step < 4 else "late"].observation for step, tick in enumerate(ticks)]
    assert [one["team"]["present"][0].tolist() for one in seen] == [[1, 0]] * 3 + [[1, 1]] + [[0, 1]] * 2
    assert seen[3]["team"]["observations"]["late"] == ticks[3].agents["late"].observation["observation"]
    assert seen[3]["team"]["observations"]["early"] == seen[3]["observation"] != 0
    assert seen[4]["team"]["observations"]["early"] == 0


def test_the_envs_state_comes_first_and_a_truncated_agent_is_still_present():
    make = pytest.importorskip("mpe2.simple_spread_v4").parallel_env
    env = distrl.TeamState(make())
    np.testing.assert_array_equal(env.reset(seed=0)[0]["agent_1"]["team"], env.state())
    env = distrl.TeamState(make(max_cycles=1), use_state=False)
    observations, _, _, truncations, _ = env.step(dict.fromkeys(env.reset(seed=0)[0], 0))
    assert all(truncations.values())
    assert observations["agent_1"]["team"]["present"].tolist() == [1, 1, 1]


def test_a_team_state_needs_a_team():
    with pytest.raises(distrl.ConfigError, match="name that field in critic_only"):
        distrl.TeamState(gymnasium.make("CartPole-v1"))


@pytest.mark.slow
def test_recurrent_sac_masks_and_resumes():
    testing.check_masks(RECURRENT)
    testing.check_resumption(RECURRENT)


@pytest.mark.slow
def test_recurrent_sac_remembers_what_only_the_first_step_showed():
    class Recall(gymnasium.Env):
        observation_space = action_space = spaces.Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.steps, self.cue = 0, self.np_random.choice([-0.7, 0.7])
            return [self.cue], {}

        def step(self, action):
            self.steps += 1
            return [0.0], -abs(action[0] - self.cue) * (self.steps == 2), self.steps == 2, False, {}

    bench = Bench(
        RECURRENT.with_values({"initial_temperature": 0.1, "target_entropy": None, "fused_updates": 8}), Recall
    )
    bench.train(60)
    policy = TrainedPolicy(bench.policy, bench.weights())
    policy.act_batch([[-0.7], [0.7]])
    np.testing.assert_allclose(policy.act_batch([[0], [0]]), [[-0.7], [0.7]], atol=0.3)


@pytest.mark.slow
def test_mappo_runs_from_its_preset(tmp_path):
    bindings = ["Experiment.env='benchmarks.problem_envs:LuckyTeam'", "Experiment.max_env_steps=1500"]
    assert distrl.run("mappo", bindings, tmp_path)["train_steps"] > 0
    assert distrl.load_policy(tmp_path).act(LuckyTeam().reset()[0]["a"]) in range(LuckyTeam.CUES)
