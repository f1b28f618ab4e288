"""Small gymnasium envs whose every step is known in advance."""

import itertools

import gymnasium
import numpy as np
from gymnasium import spaces

from distrl.algorithms.ppo import PPO
from distrl.core import nests
from distrl.core.experiment import Experiment


class Counter(gymnasium.Env):
    """Observes `[name, episode, step]` and pays the step's number. Its episodes take each of `lengths` in turn."""

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, *lengths, name=0, terminated=True, truncated=False):
        self.steps = 0
        self._lengths, self._flags = itertools.cycle(lengths), (terminated, truncated)
        # One buffer, changed in place, as many real envs have.
        self._observation = np.array([name, -1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._length = next(self._lengths)
        self._observation[1:] = self._observation[1] + 1, 0
        return self._observation, {}

    def step(self, action):
        self.steps += 1
        self._observation[2] += 1
        step = int(self._observation[2])
        return self._observation, step, *(flag and step == self._length for flag in self._flags), {}


class Altered(gymnasium.Wrapper):
    """Passes each result of `step` through `alter`."""

    def __init__(self, env, alter):
        super().__init__(env)
        self._alter = alter

    def step(self, action):
        return self._alter(*self.env.step(action))


def experiment(env, **settings):
    return Experiment(env=env, algorithm=PPO(), **settings)


class Scripted:
    """A parallel env whose agents observe the step's number, and are paid it.

    `script[t]` has a mark for each agent after step t: `+` in play, `.` absent, `x` terminated and `t` truncated. One
    that goes from `+` to `.` vanishes without a word. The script must end with nobody in play.
    """

    def __init__(self, *script, alter=lambda *result: result):
        self.possible_agents = list("abcdef"[: len(script[0])])
        self.actions = []
        self._script, self._alter = script, alter
        self._observation = np.ones(1, np.float32)

    def observation_space(self, agent):
        return spaces.Box(1, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self._step = 0
        return self._report()[0], {}

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.actions.append(actions)
        self._step += 1
        return self._alter(*self._report())

    def _report(self):
        marks = {a: mark for a, mark in zip(self.possible_agents, self._script[self._step], strict=True) if mark != "."}
        self.agents = [agent for agent, mark in marks.items() if mark == "+"]
        self._observation[0] = 10 + self._step
        flags = ({agent: mark == end for agent, mark in marks.items()} for end in "xt")
        return dict.fromkeys(marks, self._observation), dict.fromkeys(marks, self._step), *flags, {}


class Pair(gymnasium.Env):
    """Two agents in Tuples, which observe the step's number. They are paid 1 and 2, and are done at `ends`."""

    observation_space = spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 99, (1,))])
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])

    def __init__(self, ends=3, reward=(1, 2)):
        self.calls = []
        self._ends, self._reward = np.array(ends), reward

    def reset(self, *, seed=None, options=None):
        self.calls.append(seed)
        self._step = 0
        return (0, np.float32([0])), {}

    def step(self, action):
        self.calls.append(action)
        self._step += 1
        return (self._step, np.float32([self._step])), self._reward, self._ends == self._step, False, {}


def roll(envs, ticks):
    """The ticks from a reset on, as one whose fields are `[envs, ticks + 1]`. Every action is the lowest.

    Workers must go together, as those of eval do.
    """
    actions = {
        agent: nests.map_leaves(lambda spec: np.stack([spec.low] * envs.size), own.action)
        for agent, own in envs.spaces.items()
    }
    history = []
    envs.start(range(envs.size))
    while len(history) <= ticks:
        if tick := envs.receive().tick:
            history.append(tick)
            if len(history) <= ticks:
                envs.send(actions)
    return nests.map_leaves(lambda *fields: np.stack(fields, 1), *history)
