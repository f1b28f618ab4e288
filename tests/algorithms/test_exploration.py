"""Deep exploration: DQN's ensemble, and PPO's bonus for reaching new observations."""

import json

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.backends.numpy_ops import NumpyOps
from distrl.core.types import steps_of
from distrl.learning import RewardUnit
from distrl.learning.novelty import Novelty
from distrl.saving.checkpoints import Checkpoints
from distrl.testing.bench import Bench, Constant

SMALL = {"hidden_sizes": [32], "sequence_length": 8}


class Lock(gymnasium.Env):
    """Pays 1 for ten right digits in a row. A wrong one sends it to a dead end, where it pays a little."""

    CODE = (2, 0, 3, 1, 1, 2, 3, 0, 2, 1)
    observation_space = gymnasium.spaces.Box(0, 1, (len(CODE) + 2,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self._place = 0
        return self._observe(), {}

    def step(self, action):
        self._place = self._place + 1 if action == self.CODE[self._place] else -1
        reward = {-1: 0.001, len(self.CODE): 1.0}.get(self._place, 0.0)
        return self._observe(), reward, reward > 0, False, {}

    def _observe(self):
        return np.eye(len(self.CODE) + 2, dtype=np.float32)[self._place]


def test_a_rare_observation_earns_more_than_a_common_one_and_the_bonus_sums_to_zero():
    bench = Bench(distrl.DQN(**SMALL), Lock)
    novelty = Novelty(bench.policy.spaces.observation, None, 0)
    for _ in range(5):
        items = bench.collect()
        valid = steps_of(items)
        bonus = novelty.bonus(items, valid)
    place = items.observation[:, 1:].argmax(-1)
    assert bonus[valid & (place == 3)].mean() > 0 > bonus[valid & (place == 11)].mean()
    assert bonus.sum() == pytest.approx(0, abs=0.01)
    assert not bonus[~valid].any()


@pytest.mark.parametrize(
    "algorithm",
    [
        distrl.DQN(ensemble=8, epsilon=0, learning_rate=1e-3, anneal=[], target_update_period=64, **SMALL),
        distrl.PPO(novelty=0.03, batch_size=256, learning_rate=3e-3, entropy_weight=0.01, **SMALL),
    ],
    ids=["DQN", "PPO"],
)
def test_it_opens_a_lock_that_chance_would_not_and_reported_returns_are_the_envs(algorithm, tmp_path):
    runtime = distrl.Runtime(one_process=True, export_seconds=None, snapshot_replay=False)
    summary = distrl.train(
        Lock, algorithm, steps=20_000, root_dir=tmp_path, stop_at_return=0.9, eval_period=1000, runtime=runtime
    )
    assert summary["return_mean"] == 1
    rows = map(json.loads, (tmp_path / "train" / "metrics.jsonl").read_text().splitlines())
    returns = [row["collect/return_mean"] for row in rows if "collect/return_mean" in row]
    assert 0.00099 <= min(returns) <= max(returns) <= 1


@pytest.mark.slow
def test_the_bonus_can_be_turned_on_and_off_at_a_resume(tmp_path):
    runtime = distrl.Runtime(one_process=True, export_seconds=None)
    for steps, novelty in ((256, 0), (512, 0.1), (768, 0)):
        algorithm = distrl.PPO(novelty=novelty, batch_size=256, epochs=1, **SMALL)
        distrl.train(Lock, algorithm, steps=steps, root_dir=tmp_path, runtime=runtime)
        stored = Checkpoints(tmp_path, "main").latest()
        assert (stored.clock.env_steps >= steps, "novelty/moments/errors/mean" in stored.state) == (True, novelty > 0)


def test_priors_tell_near_from_far_and_never_change():
    bench = Bench(distrl.DQN(ensemble=4, **SMALL), lambda: Constant(Lock.action_space))
    before = bench.weights()
    near, far = bench.policy.q_values(NumpyOps(0), before, np.float32([[0.2], [2]]))
    assert np.abs(near - far).mean() > 0.3
    bench.train(1)
    changed = {name for name, array in bench.weights().items() if (array != before[name]).any()}
    assert "q/0/kernel" in changed
    assert not any("prior" in name for name in changed)


@pytest.mark.parametrize(("members", "hidden"), [(2, []), (3, [8]), (8, [8, 8])])
def test_some_member_starts_optimistic_about_every_action(members, hidden):
    bench = Bench(distrl.DQN(ensemble=members, hidden_sizes=hidden), lambda: Constant(Lock.action_space))
    values = bench.policy.q_values(NumpyOps(0), bench.weights(), np.linspace(-3, 3, 500, dtype=np.float32)[:, None])
    by_member = values.reshape(500, members, -1)
    np.testing.assert_allclose(by_member[:, 1::2], -by_member[:, :-1:2], atol=1e-5)
    assert (by_member.max(1) > 0).all()


def test_an_ensemble_does_not_scale_small_costs_up_nor_clip_the_first_goal():
    items = Bench(distrl.DQN(**SMALL), Lock).collect()
    valid, unit = steps_of(items), RewardUnit(None, awaited=1.0)
    unit.scaled(items, valid, 0.99)
    items.reward[(*np.argwhere(items.reward)[0],)] = 1
    np.testing.assert_array_equal(unit.scaled(items, valid, 0.99).reward, items.reward)
