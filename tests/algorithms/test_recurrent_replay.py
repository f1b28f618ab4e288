"""How often a recurrent DQN updates, and what replay keeps of its state."""

import dataclasses

import numpy as np
import pytest

from distrl.acting.driver import Driver, Seat
from distrl.algorithms.dqn import DQN
from distrl.algorithms.tf_agents.stock_agent import StockAgent
from distrl.core import nests
from distrl.core.algorithm import Clock
from distrl.core.types import STATE, steps_of
from distrl.envs.batch import AGENT, PlainEnvs
from distrl.learning import Sequences
from distrl.networks import GRU
from distrl.networks.actor import Actor
from distrl.replay.items import Layout
from distrl.replay.observers import ItemList, observer_for
from distrl.testing.bench import Constant
from tests.algorithms.bench import DISCRETE
from tests.algorithms.test_stock import dqn


@dataclasses.dataclass(frozen=True)
class TwoSpeeds(GRU):
    def state_sizes(self):
        return {"fast": self.size, "slow": (self.size, 1)}

    def step(self, ops, weights, inputs, state):
        fast = super().step(ops, weights, inputs, state["fast"])
        return {"fast": fast, "slow": (state["slow"][0] + fast, state["slow"][1] + 1)}

    def output(self, state):
        return state["fast"]


def one_episode(algorithm, steps):
    envs, cut = PlainEnvs([Constant(DISCRETE, steps=steps)]), ItemList()
    actor = Actor(algorithm.policy(envs.spaces[AGENT]), greedy=False, seed=0)
    actor.load(actor.policy.initial_weights(np.random.default_rng(0)))
    Driver(envs, [Seat(actor, observers=[observer_for(algorithm.replay(1), cut)])], [0]).run(max_episodes=1)
    return nests.concatenate(cut)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("episode", [3, 26, 200])
@pytest.mark.parametrize(("batch_size", "length", "burn_in"), [(64, 32, 8), (16, 32, 8), (8, 20, 0), (5, 8, 7)])
def test_what_the_rate_limiter_gives_out_pays_for_the_updates_asked(batch_size, length, burn_in, episode, prioritized):
    algorithm = DQN(lstm_size=2, hidden_sizes=[], batch_size=batch_size, sequence_length=length, burn_in=burn_in)
    spec, table, data = algorithm.replay(1), one_episode(algorithm, episode), Sequences(algorithm, burn_in)
    size, rng, hyper = len(table.step_type), np.random.default_rng(0), algorithm.hyperparameters(0, None)
    is_useful = steps_of(table)[:, burn_in] | (np.arange(size) == 0)
    weights = np.where(is_useful, rng.uniform(1, 3, size), 0.004) if prioritized else np.ones(size)
    updates, batches = 0, 60
    for _ in range(batches):
        drawn = rng.choice(size, spec.batch, p=weights / weights.sum())
        chances = weights[drawn] / weights.mean() if prioritized else None
        updates += data.cut(nests.take(table, drawn), hyper, chances, rng)[2]
    episodes = batches * spec.batch / spec.limiter.samples_per_insert / size
    assert updates / (episodes * episode) == pytest.approx(0.25, rel=0.04)


@pytest.mark.parametrize(("old", "new"), [(3, 200), (200, 3)])
def test_the_ratio_holds_while_replay_is_full_of_episodes_of_another_length(old, new):
    algorithm = DQN(lstm_size=2, hidden_sizes=[])
    spec, table, data = algorithm.replay(1), one_episode(algorithm, old), Sequences(algorithm, algorithm.burn_in)
    steps_per_batch = spec.batch / spec.limiter.samples_per_insert * new / len(one_episode(algorithm, new).step_type)
    clock, rng, hyper = Clock(), np.random.default_rng(0), algorithm.hyperparameters(0, None)
    counts = []
    for batch in range(300):
        clock.env_steps = round(batch * steps_per_batch)
        data.keep_pace(clock)
        counts.append(data.cut(nests.take(table, rng.choice(len(table.step_type), spec.batch)), hyper, None, rng)[2])
        clock.train_steps += counts[-1]
    assert np.mean(counts[100:]) / steps_per_batch == pytest.approx(0.25, rel=0.02)


def test_a_nested_state_is_stored_for_the_first_row_only():
    items = one_episode(DQN(recurrent_core=TwoSpeeds(4), hidden_sizes=[], sequence_length=8, burn_in=2), 20)
    stateless = items._replace(policy_info=items.policy_info | {STATE: ()})
    layout, without = (Layout(nests.take(x, 0)) for x in (items, stateless))
    assert layout.item_bytes - without.item_bytes == 4 * (4 + 4 + 1)
    state = layout.unpack([row.tobytes() for row in layout.pack(items)])[0].policy_info[STATE]
    np.testing.assert_equal(state, nests.take(items.policy_info[STATE], np.s_[:, :1]))
    assert state["slow"][1].ravel().tolist() == [0, 6, 12, 18]


def test_a_stock_agent_stores_no_state():
    assert set(one_episode(StockAgent(dqn, sequence_length=2), 3).policy_info) == {"generation", "version"}
