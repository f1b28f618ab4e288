"""Metrics by agent, and from the env's `info`."""

import numpy as np
import pytest

from distrl.acting.episodes import Episode, EpisodeTracker, columns
from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.core.types import MID, TimeStep
from distrl.envs.batch import StepResult, Tick
from distrl.testing.bench import Bench, Constant
from tests.algorithms.bench import CONTINUOUS, DISCRETE

OFF_POLICY = {"hidden_sizes": (8,), "batch_size": 16, "sequence_length": 8, "fused_updates": 4, "gamma": 0.0}
ON_POLICY = {"hidden_sizes": (8,), "batch_size": 64, "sequence_length": 8, "minibatches": 3, "normalize_returns": False}


@pytest.mark.parametrize(
    "algorithm",
    [
        PPO(**ON_POLICY),
        PPO(**ON_POLICY, lstm_size=4),
        DQN(**OFF_POLICY),
        DQN(**OFF_POLICY, lstm_size=4, burn_in=2),
        SAC(**OFF_POLICY),
    ],
    ids=["ppo", "recurrent ppo", "dqn", "recurrent dqn", "sac"],
)
def test_each_agents_loss_is_that_of_its_own_steps(algorithm):
    bench = Bench(algorithm, lambda: Constant(CONTINUOUS if isinstance(algorithm, SAC) else DISCRETE))
    items = bench.collect()
    agents = np.broadcast_to(
        np.int32(2) * (np.arange(len(items.reward), dtype=np.int32) % 2)[:, None], items.reward.shape
    )
    items = items._replace(policy_info=items.policy_info | {"agent": agents}, reward=np.float32(50 * agents))
    update = bench.update(items)
    assert update.agent_losses.keys() == {0, 2}
    assert update.agent_losses[2] > 20 * abs(update.agent_losses[0])
    assert update.agent_losses[0] < update.losses.mean() < update.agent_losses[2]


@pytest.mark.parametrize(("how", "expected"), [("last", -3), ("sum", -6), ("mean", -2), ("max", -1)])
def test_an_info_value_is_summed_up_over_the_steps_that_have_it(how, expected):
    def tick(value, ended=False):
        step = TimeStep(np.array([MID]), np.zeros(1), np.ones(1), ())
        return Tick({"a": step}, np.array([ended]), {"x": np.array([value])})

    ticks = [*map(tick, [np.nan, -2, -1, -3]), tick(np.nan, True), tick(np.nan), tick(np.nan, True)]
    tracker = EpisodeTracker(["a"], 1, {"x": how})
    episodes = [episode for one in ticks for _, episode in tracker.add(StepResult(np.arange(1), one))[0]]
    assert [(episode.length, episode.info, episode.began) for episode in episodes] == [
        (4, {"x": expected}, 0),
        (1, {}, 5),
    ]


def test_an_agent_that_never_took_part_counts_in_no_mean():
    episodes = [
        Episode(5, {"a": 4, "b": 0, "c": 1}, {"a": 5, "b": 0, "c": 5}),
        Episode(3, {"a": 2, "b": 6, "c": 1}, {"a": 3, "b": 1, "c": 3}),
    ]
    found = columns(episodes, ["a", "b"])
    assert (found["return_mean"], found["agents/b/return_mean"], found["team_return_mean"]) == ([4, 4], [6], [5, 9])
    assert columns(episodes, ["b"])["return_mean"] == [6]
    assert "agents/c/return_mean" not in found
