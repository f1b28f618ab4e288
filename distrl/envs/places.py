"""How many envs each role has, and the index that tells each env of a run from all the others.

Eval's come first, since their number is known and that of the collectors is not.
"""

import inspect
import math
from typing import Any, NamedTuple

from distrl.core.experiment import Experiment, Runtime

_LEAST_STREAMS = 10


class Place(NamedTuple):
    role: str
    number: int
    num_envs: int = 1  # That the role wants from here on, which a vector env can give all at once.
    seed: int = 0

    def asked_for(self, factory: Any) -> dict[str, Any]:
        """The arguments that `factory` names. One that only has `**keywords` might pass them on, and fail."""
        try:
            parameters = inspect.signature(factory).parameters
        except (TypeError, ValueError):
            return {}
        offered = dict(zip(("distrl_role", "distrl_index", "distrl_num_envs", "distrl_seed"), self, strict=True))
        return {name: value for name, value in offered.items() if name in parameters}


def eval_streams(experiment: Experiment) -> int:
    """Eval's episodes come in streams, each from a seed of its own. Its envs take these in turn."""
    return min(experiment.eval_episodes, max(experiment.num_envs, experiment.num_eval_envs or 0, _LEAST_STREAMS))


def num_eval_envs(experiment: Experiment) -> int:
    """As few as play the streams in the least number of turns, so that none idles for long."""
    streams = eval_streams(experiment)
    if experiment.num_eval_envs is not None:
        return min(streams, experiment.num_eval_envs)
    return math.ceil(streams / math.ceil(streams / experiment.num_envs))


def first_collector_index(experiment: Experiment, runtime: Runtime, task: int, groups: int) -> int:
    """Each collector has `groups` batches of envs. Videos take an env of their own in eval."""
    films = experiment.has_eval and runtime.video_period is not None
    return num_eval_envs(experiment) * len(experiment.eval_envs()) + films + task * groups * experiment.num_envs
