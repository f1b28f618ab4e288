"""bsuite's tasks as gymnasium envs, with a log that its analysis can read. It needs `pip install bsuite`."""

import gymnasium
import numpy as np
from bsuite import bsuite, sweep
from gymnasium import spaces


class Log:
    """Counts the training episodes of several copies of a task as if one copy had played them, up to its budget."""

    def __init__(self) -> None:
        self.rows: list[dict] = []
        self._episodes = 0
        self._totals: dict[int, dict] = {}  # Of each copy, at the end of its latest episode.

    def add_episode(self, name: str, copy: int, totals: dict) -> None:
        self._episodes += 1
        self._totals[copy] = totals
        if self._episodes <= sweep.EPISODES[name] and self._episodes % (sweep.EPISODES[name] // 100) == 0:
            columns = {key: [one[key] for one in self._totals.values()] for key in totals}
            row = {key: max(each) if key == "best_episode" else sum(each) for key, each in columns.items()}
            self.rows.append(row | {"episode": self._episodes, "bsuite_id": name, **sweep.SETTINGS[name]})


class Bsuite(gymnasium.Env):
    """The task with a bsuite id, such as `deep_sea/5`. The copies that train in one process share the `log`."""

    log = Log()

    def __init__(self, name: str, distrl_role: str = "collect") -> None:
        self._name, self._is_logged, self._total_return = name, distrl_role == "collect", 0.0
        self._task = bsuite.load(name.partition("/")[0], sweep.SETTINGS[name])
        self.observation_space = spaces.Box(-np.inf, np.inf, (int(np.prod(self._task.observation_spec().shape)),))
        self.action_space = spaces.Discrete(self._task.action_spec().num_values)

    def reset(self, *, seed=None, options=None):
        return np.float32(self._task.reset().observation).ravel(), {}

    def step(self, action):
        step = self._task.step(action)
        self._total_return += step.reward
        if step.last() and self._is_logged:
            self.log.add_episode(self._name, id(self), self._task.bsuite_info() | {"total_return": self._total_return})
        return np.float32(step.observation).ravel(), float(step.reward), step.last(), False, {}
