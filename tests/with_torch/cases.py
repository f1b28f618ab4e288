"""Each algorithm with each kind of network, small. The engine imports this too, so it has no torch."""

import gymnasium
import numpy as np
from gymnasium import spaces

import distrl
from distrl import learning, networks
from distrl.testing.bench import Bench

VECTOR = spaces.Box(-2, 2, (3,))
CHOICE, AMOUNT = spaces.Discrete(3, start=1), spaces.Box(-1, 3, (2,))
HYBRID = spaces.Dict(choices=spaces.MultiDiscrete([2, 3]), amount=AMOUNT)
FRAMES = spaces.Box(0, 255, (2, 36, 36), np.uint8)
PICTURE = spaces.Box(0, 255, (10, 12, 3), np.uint8)
GOALS = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), VECTOR))
GROUPS = spaces.Dict(items=spaces.Sequence(VECTOR), graph=spaces.Graph(VECTOR, spaces.Discrete(2)))


def masked(choices, **others):
    counts = spaces.Box(0, 900, (2,), np.uint16)
    return spaces.Dict(
        action_mask=spaces.MultiBinary(choices),
        vector=VECTOR,
        place=spaces.Discrete(4, start=2),
        counts=counts,
        **others,
    )


class Noise(gymnasium.Env):
    """Random observations and rewards. Episodes end in both ways."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self._observe(), {}

    def step(self, action):
        end = self.np_random.integers(12)
        return self._observe(), self.np_random.normal(), end == 0, end == 1, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def _observe(self):
        if self.observation_space is GROUPS:
            items = tuple(VECTOR.sample() for _ in range(self.np_random.integers(4)))
            return {"items": items, "graph": GROUPS["graph"].sample(num_nodes=3, num_edges=2)}
        observation = self.observation_space.sample()
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"][[0, -1]] = 1
        return observation


class Reaching(Noise):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {}), *rest


def ppo(**settings):
    small = {"hidden_sizes": [8], "batch_size": 32, "sequence_length": 8, "epochs": 2, "minibatches": 2}
    return distrl.PPO(**small | {"entropy_weight": 0.01} | settings)


def off_policy(kind, **settings):
    small = {"hidden_sizes": [8], "batch_size": 16, "sequence_length": 8, "fused_updates": 2, "burn_in": 2}
    return kind(**small | settings)


def offline(kind, **settings):
    return kind(**{"hidden_sizes": [8], "batch_size": 16, "fused_updates": 2} | settings)


def dreamer(**settings):
    small = {"hidden_sizes": [8], "memory_size": 8, "blocks": 2, "latents": 2, "classes": 3, "bins": 21, "horizon": 3}
    sizes = {"batch_size": 12, "sequence_length": 8, "burn_in": 2, "cnn_depth": 2, "warmup_updates": 0}
    return distrl.Dreamer(**small | sizes | settings)


ATTENTION = {"observation": networks.Attention(layers=((4, 3, 2),))}
CASES = {
    "ppo": (ppo(), masked(5), HYBRID),
    "ppo on frames": (ppo(optimizer=learning.AdamW(epsilon=1e-5)), FRAMES, CHOICE),
    "ppo with attention": (ppo(recurrent_core=networks.LSTM(4), encoders=ATTENTION), PICTURE, AMOUNT),
    "ppo with novelty": (ppo(novelty=0.5), VECTOR, CHOICE),
    "ppo on sets": (ppo(), GROUPS, CHOICE),
    "impala": (distrl.IMPALA(hidden_sizes=[8], batch_size=32, critic_only=["observation/vector"]), masked(3), CHOICE),
    "dqn": (off_policy(distrl.DQN, prioritized=0.5, target_update_period=8), masked(3), CHOICE),
    "dqn with a memory": (
        off_policy(distrl.DQN, recurrent_core=networks.GRU(4), normalize_critics=True),
        VECTOR,
        CHOICE,
    ),
    "dqn with an ensemble": (off_policy(distrl.DQN, ensemble=3), masked(5), spaces.MultiDiscrete([2, 3])),
    "sac": (off_policy(distrl.SAC), VECTOR, AMOUNT),
    "sac with bins": (off_policy(distrl.SAC, bins=11, normalize_critics=True), masked(5), HYBRID),
    "sac with a memory": (off_policy(distrl.SAC, recurrent_core=networks.LSTM(4)), VECTOR, AMOUNT),
    "sac with hindsight": (off_policy(distrl.SAC, hindsight=True, n_step=1), GOALS, AMOUNT),
    "dreamer": (dreamer(), masked(5, picture=PICTURE), HYBRID),
    "bc": (offline(distrl.BC), masked(5), HYBRID),
    "iql": (offline(distrl.IQL), masked(5), HYBRID),
}


def bench_for(algorithm, observation_space, action_space):
    kind = Reaching if observation_space is GOALS else Noise
    return Bench(algorithm, lambda: kind(observation_space, action_space), num_envs=2, max_items=4)
