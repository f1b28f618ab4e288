"""Small envs with goals, with luck that only a critic sees, with sets and graphs, and for a curriculum."""

import gymnasium
import numpy as np
from gymnasium import spaces


class BitFlip(gymnasium.Env):
    """Andrychowicz et al. (2017): each step flips one bit, and costs 1 until all are as the goal has them."""

    def __init__(self, bits=15):
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(bits), desired_goal=spaces.MultiBinary(bits)
        )
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, (self._bits, self._goal) = (
            0,
            self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8),
        )
        return self._observation(), {}

    def step(self, action):
        self._steps += 1
        self._bits[action] ^= 1
        goals = self._bits, self._goal, {}
        done, is_late = self.compute_terminated(*goals), self._steps == len(self._bits)
        return self._observation(), self.compute_reward(*goals), done, is_late, {"is_success": done}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal.tobytes() == desired_goal.tobytes()

    def _observation(self):
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal}


class LuckyTeam:
    """Each agent should name its own cue. All are paid the share that did, plus the sum of everyone's luck.

    An agent sees only its own luck. Luck averages 0, so eval leaves it out. The best return is `STEPS` for each.
    """

    STEPS, CUES, LUCK = 4, 8, 10.0
    possible_agents = ("a", "b", "c")

    def __init__(self, distrl_role="collect"):
        self._scale = self.LUCK * (distrl_role == "collect")
        self._rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Dict(
            cue=spaces.Discrete(self.CUES), luck=spaces.Box(-1, 1, ()), step=spaces.Discrete(self.STEPS + 1)
        )

    def action_space(self, agent):
        return spaces.Discrete(self.CUES)

    def reset(self, seed=None, options=None):
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents, self._steps, self._luck = list(self.possible_agents), 0, self._rng.uniform(-1, 1, 3)
        return self._observations(), {}

    def step(self, actions):
        self._steps += 1
        reward = np.mean(self._cues == [actions[agent] for agent in self.agents]) + self._scale * self._luck.sum()
        shared = (dict.fromkeys(self.agents, value) for value in (reward, self._steps == self.STEPS, False))
        return self._observations(), *shared, {}

    def _observations(self):
        self._cues = self._rng.integers(self.CUES, size=3)
        each = zip(self.agents, self._cues, self._luck, strict=True)
        return {agent: {"cue": cue, "luck": luck, "step": self._steps} for agent, cue, luck in each}


class Lucky(gymnasium.Env):
    """The action should be minus the cue. The reward is minus the miss, plus luck, which eval leaves out."""

    LUCK = 20.0
    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (2,)), luck=spaces.Box(-1, 1, ()))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, distrl_role="collect"):
        self._scale = self.LUCK * (distrl_role == "collect")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seen = {"cue": self.np_random.uniform(-1, 1, 2), "luck": self.np_random.uniform(-1, 1)}
        return self._seen, {}

    def step(self, action):
        reward = self._scale * self._seen["luck"] - np.linalg.norm(action + self._seen["cue"])
        return self._seen, reward, True, False, {}


class Heaviest(gymnasium.Env):
    """Some of 1 to 8 things. It pays 1 for naming the kind of the heaviest."""

    observation_space = spaces.Sequence(spaces.Dict(kind=spaces.Discrete(4), weight=spaces.Box(0, 100, ())))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self._things = tuple(
            {"kind": rng.integers(4), "weight": rng.uniform(0, 100)} for _ in range(rng.integers(1, 9))
        )
        return self._things, {}

    def step(self, action):
        return (), float(action == max(self._things, key=lambda thing: thing["weight"])["kind"]), True, False, {}


class Successor(gymnasium.Env):
    """A ring of 3 to 8 nodes, of which one is marked. It pays 1 for naming the kind of the node after that."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (5,)), None)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        ring = self.np_random.permutation(self.np_random.integers(3, 9))
        kinds = self.np_random.integers(4, size=len(ring))
        nodes = np.eye(5, dtype=np.float32)[kinds]
        nodes[ring[0], 4], self._answer = 1, kinds[ring[1]]
        self._graph = spaces.GraphInstance(nodes, None, np.stack([ring, np.roll(ring, -1)], 1))
        return self._graph, {}

    def step(self, action):
        return self._graph, float(action == self._answer), True, False, {}


class Lock(gymnasium.Env):
    """It pays 1 for the first `length` digits of its code, and gives no sign until the last."""

    CODE = (3, 1, 0, 2, 2, 1, 3, 0, 1, 1, 2, 0)
    observation_space, action_space = spaces.Discrete(len(CODE) + 1), spaces.Discrete(4)

    def __init__(self, length=12):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self._place, self._is_right = 0, True
        return 0, {}

    def step(self, action):
        self._is_right &= action == self.CODE[self._place]
        self._place += 1
        has_ended = self._place == self.length
        return self._place, float(has_ended and self._is_right), has_ended, False, {}
