import gymnasium

PAY, OPTIONS = 1, None


class Paying(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, table=None):
        self.table = table

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, PAY * OPTIONS.scale + self.table[action], True, False, {}
