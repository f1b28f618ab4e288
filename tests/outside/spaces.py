from gymnasium import spaces

import distrl
from tests.toy_envs import Sign

SIGN = distrl.External(Sign.observation_space, Sign.action_space)
CORRIDOR = distrl.External(spaces.Box(-1, 1, (1,)), spaces.Discrete(2))
