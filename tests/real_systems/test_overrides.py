"""The action that was carried out takes the place of the policy's."""

import contextlib
import dataclasses
import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import distrl
from distrl.acting.driver import Driver, Seat
from distrl.acting.trained import TrainedPolicy
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.core.types import LAST, OVERRIDDEN, overridden_steps, steps_of
from distrl.envs.batch import AGENT
from distrl.envs.make import make_envs
from distrl.envs.spaces import EnvError, to_spaces
from distrl.learning import usable_steps, with_prefix
from distrl.networks.actor import Actor
from distrl.replay.observers import ItemList, SequenceObserver
from distrl.replay.readers import Batch
from distrl.roles.train.demonstrations import OverriddenSteps
from distrl.testing.bench import Bench, assert_same_state
from tests.outside.test_port import serving
from tests.problems.helpers import SMALL, lively
from tests.real_systems.envs import Guided

ONE_PROCESS = distrl.Runtime(one_process=True, export_seconds=None)


def collected(env, **fields):
    experiment = Experiment(env, algorithm=distrl.Random(), **fields)
    with contextlib.closing(make_envs(experiment, 3)) as envs:
        policy, items = distrl.Random().policy(envs.spaces[AGENT]), ItemList()
        actor = Actor(policy, greedy=False, seed=0)
        actor.load(policy.initial_weights(np.random.default_rng(0)))
        episodes = Driver(envs, [Seat(actor, observers=[SequenceObserver(items, "", 5)])], [0, 1, 2]).run(120)
    return nests.concatenate(items), episodes


def vector(mode):
    return lambda distrl_num_envs: SyncVectorEnv([Guided] * distrl_num_envs, autoreset_mode=mode)


@pytest.mark.parametrize(
    "fields",
    [
        {"env": Guided},
        {"env": Guided, "vectorization": "subprocess"},
        {"env": lambda: gymnasium.wrappers.RescaleAction(Guided(), np.float32(0), np.float32(1))},
        *({"env": vector(mode)} for mode in AutoresetMode),
    ],
)
def test_items_hold_the_executed_action_whatever_steps_the_env(fields):
    items, episodes = collected(**fields)
    observation, action = steps_of(items, items.observation), steps_of(items, items.action)
    overridden = overridden_steps(items)
    np.testing.assert_array_equal(overridden, steps_of(items) & (observation[..., 1] == 1))
    np.testing.assert_allclose(4 * action[overridden, 0], observation[overridden, 0], atol=1e-5)
    assert {episode.overridden for episode in episodes} == {3}


def test_an_override_in_other_units_is_refused():
    class Loud(Guided):
        def step(self, action):
            return *super().step(action)[:4], {"intervene_action": [90.0]}

    class Halved(gymnasium.ActionWrapper):
        def action(self, action):
            return action / 2

    with pytest.raises(EnvError, match=r"info\['intervene_action'\] is \[90.\], outside the action space"):
        collected(Loud)
    with pytest.raises(ConfigError, match="beneath Halved"):
        collected(Guided, wrappers=[Halved])


def test_a_clients_executed_action_is_stored_and_a_bad_one_harms_nothing():
    its_spaces = to_spaces(spaces.Box(0, 9, (3,)), spaces.Discrete(4))
    with serving(its_spaces=its_spaces) as stored, distrl.Client(stored.address) as client:
        client.start([0, 0, 0])
        with pytest.raises(ValueError, match="executed action"):
            client.step([0, 0, 1], 0, executed=7)
        client.step([0, 0, 1], 0, info={"intervene_action": np.array([3])})
        client.step([0, 0, 2], 0)
        client.end([0, 0, 3], 0, executed=2)
        client.start([0, 1, 0])
    stored.driver.end_episodes()
    items = nests.concatenate(stored.cut)
    assert steps_of(items, items.action)[overridden_steps(items)].tolist() == [3, 2]
    assert (stored.episodes[0].overridden, stored.episodes[0].length) == (2, 3)


@pytest.mark.parametrize("algorithm", [distrl.PPO(batch_size=128, entropy_weight=0.1), distrl.IMPALA()])
def test_on_policy_actors_learn_nothing_from_overridden_steps_and_their_critics_do(algorithm):
    bench = Bench(algorithm, lambda: Guided(period=1))
    before, items = bench.weights(), bench.collect()
    assert bench.update(items).metrics["policy/overridden_share"] == 1
    assert_same_state(with_prefix(before, "actor/"), with_prefix(bench.weights(), "actor/"))
    assert (before["critic/output/kernel"] != bench.weights()["critic/output/kernel"]).any()
    assert not usable_steps(items, bench.clock, 8)[0].any()  # Which keeps them from users' own algorithms.


def test_dreamers_memory_holds_the_executed_action():
    dreamer = distrl.Dreamer(memory_size=8, hidden_sizes=[8], latents=2, sequence_length=6, burn_in=2, batch_size=8)
    policy, rows = dreamer.policy(to_spaces(Guided.observation_space, Guided.action_space)), []
    actor = Actor(policy, greedy=False, seed=0)
    actor.load(policy.initial_weights(np.random.default_rng(0)))
    envs = make_envs(Experiment(Guided, algorithm=dreamer), 2)
    Driver(envs, [Seat(actor, observers=[rows.append])], [0, 1]).run(12)
    assert [row.policy_info["version"][0] == OVERRIDDEN for row in rows[:2]] == [False, True]
    np.testing.assert_allclose(4 * rows[2].policy_info["state"][:, -1], rows[1].observation[:, 0], atol=1e-5)

    served = [TrainedPolicy(policy, lively(policy)) for _ in range(3)]
    proposed = [one.act([1, 0]) for one in served][0]  # noqa: RUF015
    for one, executed in zip(served, (None, proposed, -proposed), strict=True):
        one.act([1, 0], executed=executed)
    usual, same, other = (np.asarray(one._state) for one in served)
    assert np.abs(usual - same).max() < 1e-5 < 1e-3 < np.abs(usual - other).max()


def test_only_overridden_steps_become_demonstrations_and_each_does_so_once():
    items, _ = collected(Guided)
    spec = dataclasses.replace(distrl.SAC().replay(1), length=5)
    batch, gathered = Batch(items, None, range(len(items.step_type)), None), OverriddenSteps(spec, True)
    for _ in range(2):
        gathered.take_from(batch)
    kept = gathered.ring.take(np.arange(gathered.ring.size))
    shown = steps_of(kept, kept.observation)[steps_of(kept)]
    assert (shown[:, 1] == 1).all()
    assert len(np.unique(shown[:, 0])) == len(shown) > overridden_steps(items).sum() - 3
    assert (kept.step_type[:, 1:][steps_of(kept)] == LAST).all()


def test_overridden_steps_fill_the_demonstrations_share_of_a_run(tmp_path, monkeypatch):
    from distrl.algorithms.sac import SACLearner

    shares, update = [], SACLearner.update

    def noting(self, items, *others):
        last = nests.take(items, slice(-1, None))
        shares.append(overridden_steps(last).sum() / steps_of(last).sum())
        return update(self, items, *others)

    monkeypatch.setattr(SACLearner, "update", noting)
    sac = distrl.SAC(**SMALL, warmup_steps=200, demonstrations=0.5)
    distrl.train(Guided, sac, steps=300, root_dir=tmp_path, runtime=ONE_PROCESS)
    assert shares[-5:] == [1] * 5
    for role, name in (("train", "collect/overridden_share"), ("eval", "overridden_share")):
        rows = map(json.loads, (tmp_path / role / "metrics.jsonl").read_text().splitlines())
        assert {row[name] for row in rows if name in row} == {0.5}


def test_bc_learns_from_a_recording_of_a_person_with_no_policy(tmp_path):
    fields = {"record": ["collect"], "num_eval_envs": 0, "steps": 1000, "env_arguments": {"period": 1}}
    distrl.train(Guided, distrl.Random(), root_dir=tmp_path / "person", runtime=ONE_PROCESS, **fields)
    bc = distrl.BC(hidden_sizes=[16], learning_rate=0.01)
    distrl.train(None, bc, dataset=tmp_path / "person", steps=600, root_dir=tmp_path / "bc", runtime=ONE_PROCESS)
    actions = distrl.load_policy(tmp_path / "bc").act_batch([[-2, 1], [1, 1]])
    np.testing.assert_allclose(actions[:, 0], [-2, 1], atol=0.3)
