"""Counts each role's envs, and gives each env an index that is unique in the run.

Eval's come first, since their number is known and that of the collectors is not.
"""

import inspect
import math
from typing import Any, NamedTuple

from distrl.core.experiment import Experiment, Runtime

_LEAST_STREAMS = 10


class Slot(NamedTuple):
    """What a factory may be told about the env that it makes."""

    role: str
    number: int
    num_envs: int = 1  # That the role wants from here on, which a vector env can give all at once.
    seed: int = 0

    def arguments_for(self, factory: Any) -> dict[str, Any]:
        """Returns the arguments that `factory` names. One that only has `**keywords` might pass them on, and fail."""
        try:
            parameters = inspect.signature(factory).parameters
        except (TypeError, ValueError):
            return {}
        offered = dict(zip(("distrl_role", "distrl_index", "distrl_num_envs", "distrl_seed"), self, strict=True))
        return {name: value for name, value in offered.items() if name in parameters}


def eval_streams(experiment: Experiment) -> int:
    """Returns how many seeded sequences of episodes eval plays. Its envs take these in turn."""
    return min(experiment.eval_episodes, max(experiment.num_envs, experiment.num_eval_envs or 0, _LEAST_STREAMS))


def num_eval_envs(experiment: Experiment) -> int:
    """Returns the fewest envs that play eval's streams in the least number of turns."""
    streams = eval_streams(experiment)
    if experiment.num_eval_envs is not None:
        return min(streams, experiment.num_eval_envs)
    return math.ceil(streams / math.ceil(streams / experiment.num_envs))


def first_collector_index(experiment: Experiment, runtime: Runtime, task: int, groups: int) -> int:
    """Returns the index of a collector's first env. Each collector has `groups` batches of envs."""
    films = experiment.has_eval and runtime.video_period is not None
    return num_eval_envs(experiment) * len(experiment.eval_envs()) + films + task * groups * experiment.num_envs
