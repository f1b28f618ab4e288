"""Simulators of tensors whose every value is known. They write into the same buffers at each step."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

LIMIT, FALL = 4, 2  # Even envs time out after the first number of steps, and odd ones terminate after the second.


class Counters:
    """Envs that observe their index and their episode's steps, and earn 1 for each step."""

    device = "cpu"
    max_episode_length = LIMIT
    num_actions = 2

    def __init__(self, num_envs=2, finals=True, dtype=torch.float32):
        self.num_envs, self.finals = num_envs, finals
        self.gain = torch.ones((), requires_grad=True)
        self.steps = torch.zeros(num_envs, dtype=torch.long)
        self.groups = {"policy": torch.zeros(num_envs, 2, dtype=dtype), "critic": torch.zeros(num_envs, 1, dtype=dtype)}
        self.extras = {}

    def observe(self):
        self.groups["policy"][:] = torch.stack([torch.arange(self.num_envs), self.steps], 1)
        self.groups["critic"][:, 0] = -self.steps
        return self.groups

    def advance(self, actions):
        assert (actions.dtype, actions.shape) == (torch.float32, (self.num_envs, 2))
        self.steps += 1
        fell = (torch.arange(self.num_envs) % 2 == 1) & (self.steps >= FALL)
        timed_out = self.steps >= LIMIT
        if (fell | timed_out).any():  # Until the next end, these stay as they are.
            self.extras["time_outs"] = timed_out
            self.extras["log"] = {"Episode/length": self.steps[fell | timed_out].float()}
            if self.finals:
                self.extras["final_obs"] = {name: group.clone() for name, group in self.observe().items()}
        self.steps[fell | timed_out] = 0
        with torch.enable_grad():
            return self.observe(), self.gain * torch.ones(self.num_envs), fell, timed_out


class RslRl(Counters):
    """It has no spaces and no reset."""

    def get_observations(self):
        return self.observe()

    def step(self, actions):
        groups, reward, fell, timed_out = self.advance(actions)
        return groups, reward, (fell | timed_out).long(), self.extras


class RslRl2(RslRl):
    def get_observations(self):
        return self.observe()["policy"], {"observations": self.groups}

    def step(self, actions):
        groups, reward, dones, extras = super().step(actions)
        return groups["policy"], reward, dones, extras | {"observations": groups}


class RslRl1(RslRl):
    def reset(self):
        self.steps[:] = 0

    def get_observations(self):
        return self.observe()["policy"]

    def get_privileged_observations(self):
        return self.groups["critic"]

    def step(self, actions):
        groups, *rest = super().step(actions)
        return groups["policy"], groups["critic"], *rest


class _WithSpaces(Counters):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        boxes = {name: spaces.Box(-np.inf, np.inf, group.shape[1:]) for name, group in self.groups.items()}
        self.single_observation_space, self.single_action_space = spaces.Dict(boxes), spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed=None, options=None):
        self.steps[:] = 0
        return self.observe(), {}

    def step(self, actions):
        return *self.advance(actions), self.extras


class Vector(_WithSpaces, gymnasium.vector.VectorEnv):
    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012


class IsaacLab(_WithSpaces, gymnasium.Env):
    @property
    def episode_length_buf(self):
        return self.steps


class Staggered(IsaacLab):
    """A reset starts each episode a step late."""

    def reset(self, *, seed=None, options=None):
        self.steps[:] = 1
        return self.observe(), {}


class Single(gymnasium.Env):
    """One env that observes its steps and a draw from torch's generator, and earns its action."""

    observation_space = spaces.Box(0, LIMIT, (2,))
    action_space = spaces.Discrete(3)

    def __init__(self):
        self.buffer = torch.zeros(2, dtype=torch.bfloat16)

    def reset(self, *, seed=None, options=None):
        self.buffer[:] = torch.tensor([0, torch.rand(())])
        return self.buffer, {}

    def step(self, action):
        assert (action.dtype, action.shape) == (torch.int64, ())
        self.buffer[:] = torch.tensor([self.buffer[0] + 1, torch.rand(())])
        reward = action.float().requires_grad_()
        return self.buffer, reward, torch.tensor(False), self.buffer[0] == LIMIT, {"steps": self.buffer[0]}


class Only(RslRl):
    """A process can make one."""

    was_made = False

    def __init__(self, distrl_seed, num_envs=4096):
        if Only.was_made:
            raise RuntimeError("The simulator exists already.")
        Only.was_made = True
        super().__init__(num_envs)
