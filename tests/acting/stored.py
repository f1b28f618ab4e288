"""Drives any batch with a policy whose every output is known, and reads the stored items back env by env."""

import numpy as np

from distrl.acting.driver import Driver, Seat
from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.types import LAST, PolicyStep
from distrl.networks.actor import Actor
from distrl.replay.observers import ItemList, observer_for


class Counting:
    """Its memory is how often it has acted in this episode, which it reports. It takes the first legal action."""

    needs_tensorflow = False

    def __init__(self, spaces):
        self.spaces = spaces

    def initial_state(self, batch):
        return np.zeros((batch, 1))

    def act(self, ops, weights, observation, state, greedy):
        has_mask = isinstance(observation, dict) and "action_mask" in observation
        action = observation["action_mask"].argmax(1) if has_mask else np.zeros(len(state), np.int64)
        return PolicyStep(action, state + 1, {"calls": state[:, 0]})


class Stored:
    def __init__(self, envs, cut="pack", length=4, info=None):
        self.cut = ItemList()
        actor = Actor(Counting(next(iter(envs.spaces.values()))), greedy=True)
        seat = Seat(actor, list(envs.spaces), [observer_for(ReplaySpec(cut, length, 1, 1), self.cut)])
        self.driver = Driver(envs, [seat], range(envs.size), info)

    @property
    def items(self):
        return [nests.take(part, index) for part in self.cut for index in range(len(part.step_type))]

    def steps(self):
        """For `Counter` envs: (name, episode, step, next step, reward, discount, whether it ends), sorted."""
        found = []
        for item in self.items:
            for row in np.flatnonzero(item.step_type[:-1] != LAST):
                now, then = item.observation[row].tolist(), item.observation[row + 1].tolist()
                assert now[:2] == then[:2]
                assert item.policy_info["calls"][row] == now[2]
                assert item.next_step_type[row] == item.step_type[row + 1]
                found.append((*now, then[2], item.reward[row], item.discount[row], item.step_type[row + 1] == LAST))
        return sorted(found)
