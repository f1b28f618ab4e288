"""Envs that take and return torch tensors give the same rows as any other."""

import json
import subprocess
import sys
import types

import gymnasium
import numpy as np
import pytest
import torch

import distrl
from distrl.acting.driver import Driver, Seat
from distrl.acting.evaluation import EvalPlayer
from distrl.acting.trained import TrainedPolicy
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.core.specs import Spaces
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.batch import AGENT
from distrl.envs.make import make_envs
from distrl.networks.actor import Actor
from tests.cluster import CHECKOUT, SCRIPTS
from tests.in_process import run_in_process
from tests.with_torch import simulators
from tests.with_torch.simulators import FALL, LIMIT, IsaacLab, Only, RslRl, RslRl1, RslRl2, Single, Staggered, Vector


def made(env, size=2, for_eval=False, **settings):
    experiment = Experiment(env=env, algorithm=distrl.PPO(), **settings)
    return experiment, make_envs(experiment, size, for_eval=for_eval, tries_first=True)


def seat_for(envs):
    policy = distrl.PPO(hidden_sizes=(4,)).policy(envs.spaces[AGENT])
    actor = Actor(policy, greedy=True, any_batch=True)
    actor.load(policy.initial_weights(np.random.default_rng(0)))
    return Seat(actor)


def rows_of(envs, count):
    """Returns each env's first rows, as (step type, reward, discount, observation)."""
    rows = [[] for _ in range(envs.size)]
    envs.start(list(range(envs.size)))
    while min(map(len, rows)) < count:
        which, tick, *_ = envs.receive()
        step = tick.agents[AGENT]
        for row, env in enumerate(which):
            observation = np.concatenate(nests.leaves(nests.take(step.observation, row))).tolist()
            rows[env].append((step.step_type[row], step.reward[row], step.discount[row], observation))
        envs.send({AGENT: np.ones((len(which), *envs.spaces[AGENT].action.shape), envs.spaces[AGENT].action.dtype)})
    return [one[:count] for one in rows]


@pytest.mark.parametrize("kind", [RslRl, RslRl2, RslRl1, IsaacLab, Vector])
@pytest.mark.parametrize(("finals", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_rows_at_truncation_and_termination(kind, finals, dtype):
    _, envs = made(lambda: kind(finals=finals, dtype=dtype))
    for env, (rows, length, discount) in enumerate(zip(rows_of(envs, LIMIT + 2), (LIMIT, FALL), (1, 0), strict=True)):
        first = (FIRST, 0, 1, [0, env, 0])
        middle = [(MID, 1, 1, [-step, env, step]) for step in range(1, length)]
        seen = length if finals else length - 1
        assert rows[: length + 2] == [first, *middle, (LAST, 1, discount, [-seen, env, seen]), first]


def test_a_group_that_final_obs_lacks_is_the_one_before():
    class Partial(RslRl):
        def step(self, actions):
            result = super().step(actions)
            self.extras.get("final_obs", {}).pop("critic", None)
            return result

    assert rows_of(made(Partial)[1], LIMIT + 1)[0][-1] == (LAST, 1, 1, [1 - LIMIT, 0, LIMIT])


def test_a_finite_horizon_does_not_bootstrap():
    class Finite(IsaacLab):
        cfg = types.SimpleNamespace(is_finite_horizon=True)

    assert rows_of(made(Finite)[1], LIMIT + 1)[0][-1][:3] == (LAST, 1, 0)


def test_wrappers_of_the_factory_get_tensors_and_those_of_the_experiment_arrays():
    def make():
        return gymnasium.wrappers.TransformReward(Single(), lambda reward: reward.mul(3))

    def first_entry(env):
        space = gymnasium.spaces.Box(0, LIMIT, (1,))
        return gymnasium.wrappers.TransformObservation(env, lambda array: array.astype(np.float32)[:1], space)

    _, envs = made(make, wrappers=(first_entry,), info_metrics={"steps": "last"})
    middle = [(MID, 3, 1, [step]) for step in range(1, LIMIT)]
    assert rows_of(envs, LIMIT + 1)[1] == [(FIRST, 0, 1, [0]), *middle, (LAST, 3, 1, [LIMIT])]
    envs.reset([0, 1])
    tick = envs.step({AGENT: np.array([1, 2])})
    assert (tick.own_rewards[AGENT].tolist(), tick.info["steps"].tolist()) == ([1, 2], [1, 1])


def test_vector_wrappers_go_around_a_simulator():
    _, envs = made(RslRl, wrappers=(lambda env: gymnasium.wrappers.vector.ClipReward(env, 0, 0.5),))
    assert rows_of(envs, LIMIT + 1)[0][-1] == (LAST, 0.5, 1, [-LIMIT, 0, LIMIT])


def test_actions_go_to_the_device_of_the_env():
    class Elsewhere(RslRl):
        device = "meta"

        def step(self, actions):
            assert actions.is_meta
            return super().step(actions)

    rows_of(made(Elsewhere)[1], 2)


def test_an_evals_envs_draw_from_torch_by_their_own_seeds():
    alone, beside_others = (rows_of(made(Single, size, for_eval=True)[1], 2 * LIMIT)[0] for size in (1, 3))
    assert alone == beside_others
    assert len({observation[1] for *_, observation in alone}) > LIMIT


@pytest.mark.parametrize("kind", [RslRl, RslRl1, Staggered])
@pytest.mark.parametrize("limit", [None, LIMIT - 1, 1])
def test_eval_counts_only_episodes_that_it_saw_from_their_start(kind, limit):
    experiment, envs = made(kind, for_eval=True, eval_episodes=2, eval_max_episode_steps=limit)
    player, seat = EvalPlayer(experiment, envs), seat_for(envs)
    lengths = [min(length, limit or length) for length in (LIMIT, FALL)]
    for _ in range(3):
        episodes = player.play([seat])
        assert [episode.returns[AGENT] for episode in episodes] == lengths
        assert [episode.is_cut for episode in episodes] == [lengths[0] < LIMIT, lengths[1] < FALL]


def test_an_env_that_can_neither_be_reset_nor_say_when_it_ends_is_refused():
    class Endless(RslRl):
        max_episode_length = None

    with pytest.raises(ConfigError, match="max_episode_length"):
        made(Endless)


def test_the_log_gives_info_metrics():
    experiment, envs = made(RslRl, info_metrics={"log/Episode/length": "last"})
    first = Driver(envs, [seat_for(envs)], [0, 1], experiment.info_reductions).run(max_episodes=2)[0]
    assert first.info == {"log/Episode/length": FALL}


def test_parameters_reach_the_simulator():
    simulator = RslRl()
    made(lambda: simulator, env_parameters={"finals": False})
    assert simulator.finals is False


def test_a_vector_env_is_not_made_again_for_its_seed():
    class Unseeded(Vector):
        count = 0

        def __init__(self, distrl_seed):
            super().__init__()
            Unseeded.count += 1

        def reset(self, **keywords):
            groups, info = super().reset(**keywords)
            return groups | {"critic": torch.tensor(np.random.default_rng().random((2, 1)))}, info

    rows_of(made(Unseeded, for_eval=True)[1], 2)
    assert Unseeded.count == 1


@pytest.mark.parametrize("algorithm", [distrl.PPO(), distrl.IMPALA(), distrl.SAC(), distrl.BC()], ids=type)
def test_a_policy_acts_on_tensors_without_the_critics_group(algorithm):
    simulator = RslRl(dtype=torch.half)
    simulator.single_action_space = gymnasium.spaces.Box(-1, 1, (2,))
    networks = algorithm.policy(made(lambda: simulator)[1].spaces[AGENT])
    policy = TrainedPolicy(networks, networks.initial_weights(np.random.default_rng(0)))
    seen = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.bfloat16, requires_grad=True)
    expected = policy.act_batch({"policy": np.array([[1, 2], [3, 4]])})
    actions = policy.act_batch({"policy": seen, "critic": torch.full((2, 1), 9.0)})
    torch.testing.assert_close(actions, torch.from_numpy(expected))
    torch.testing.assert_close(policy.act({"policy": seen[1]}), actions[1])


def test_only_a_simulator_marks_its_critics_group_and_stored_spaces_keep_the_mark():
    marked, plain = (made(kind)[1].spaces[AGENT] for kind in (RslRl, Vector))
    assert set(marked.observation) == set(plain.observation) == {"policy", "critic"}
    hidden = [distrl.PPO().policy(Spaces.from_json(spaces.to_json())).hidden for spaces in (marked, plain)]
    assert hidden == [{"observation/critic"}, set()]


def test_an_env_without_tensors_does_not_import_torch():
    code = (
        "import sys, distrl; from distrl.core.experiment import Experiment; from distrl.envs.make import make_envs;"
        "make_envs(Experiment(env='CartPole-v1', algorithm=distrl.PPO()), 2, tries_first=True);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_video_is_refused_before_a_second_simulator_is_made(tmp_path):
    bindings = (f"Experiment.env = '{simulators.__name__}:RslRl'", "Experiment.algorithm = @PPO()")
    with pytest.raises(ConfigError, match="video_period"):
        run_in_process(tmp_path, *bindings, "Runtime.video_period = 1000")


@pytest.mark.slow
def test_a_run_and_its_playback_make_one_simulator_in_each_process(tmp_path):
    algorithm = distrl.PPO(hidden_sizes=(4,), epochs=1, sequence_length=8)
    distrl.train(Only, algorithm, steps=60_000, root_dir=tmp_path, runtime=distrl.Runtime(backend="torch"))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["return_mean"] == summary["fresh_return_mean"] == (LIMIT + FALL) / 2
    played = subprocess.check_output([SCRIPTS / "distrl", "play", f"--root_dir={tmp_path}"], cwd=CHECKOUT, text=True)
    assert "return 3.00" in played
