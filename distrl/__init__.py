"""Distributed reinforcement learning over a Reverb replay server.

The public API is the names listed here, and those in `distrl.learning`, `distrl.networks` and `distrl.testing`.
The built-in algorithms' learners are public too, as `docs/adding-an-algorithm.md` lists them.
"""

import importlib

TYPE_CHECKING = False  # Importing `typing` would delay the handler of Ctrl-C in `distrl.cli` by some 10 ms.
if TYPE_CHECKING:
    from typing import Any

    from distrl import learning, networks, testing
    from distrl.acting.comparison import evaluate
    from distrl.acting.trained import load_policy
    from distrl.algorithms.baseline import Random
    from distrl.algorithms.bc import BC
    from distrl.algorithms.dqn import DQN
    from distrl.algorithms.dreamer.learner import Dreamer
    from distrl.algorithms.impala import IMPALA
    from distrl.algorithms.iql import IQL
    from distrl.algorithms.ppo import PPO
    from distrl.algorithms.sac import SAC
    from distrl.algorithms.tf_agents.stock_agent import StockAgent
    from distrl.clients.client import Client
    from distrl.core.algorithm import Algorithm
    from distrl.core.errors import ConfigError, RunError
    from distrl.core.experiment import Runtime
    from distrl.envs.external import External
    from distrl.envs.multi_agent.teams import TeamState
    from distrl.launch.api import run, train
    from distrl.launch.callbacks import Callback
    from distrl.population.pbt import PBT
    from distrl.population.policies import Policies, SelfPlay
    from distrl.replay.observers import EpisodeObserver, SequenceObserver
    from distrl.replay.recordings import RecordingObserver, load_recording
    from distrl.sweeps.runner import sweep

__version__ = "0.1.0"
__all__ = [
    "BC",
    "DQN",
    "IMPALA",
    "IQL",
    "PBT",
    "PPO",
    "SAC",
    "Algorithm",
    "Callback",
    "Client",
    "ConfigError",
    "Dreamer",
    "EpisodeObserver",
    "External",
    "Policies",
    "Random",
    "RecordingObserver",
    "RunError",
    "Runtime",
    "SelfPlay",
    "SequenceObserver",
    "StockAgent",
    "TeamState",
    "evaluate",
    "learning",
    "load_policy",
    "load_recording",
    "networks",
    "run",
    "sweep",
    "testing",
    "train",
]

_HOMES = {
    "distrl.acting.comparison": ["evaluate"],
    "distrl.acting.trained": ["load_policy"],
    "distrl.algorithms.baseline": ["Random"],
    "distrl.algorithms.bc": ["BC"],
    "distrl.algorithms.dqn": ["DQN"],
    "distrl.algorithms.dreamer.learner": ["Dreamer"],
    "distrl.algorithms.impala": ["IMPALA"],
    "distrl.algorithms.iql": ["IQL"],
    "distrl.algorithms.ppo": ["PPO"],
    "distrl.algorithms.sac": ["SAC"],
    "distrl.algorithms.tf_agents.stock_agent": ["StockAgent"],
    "distrl.core.algorithm": ["Algorithm"],
    "distrl.core.errors": ["ConfigError", "RunError"],
    "distrl.core.experiment": ["Runtime"],
    "distrl.envs.external": ["External"],
    "distrl.envs.multi_agent.teams": ["TeamState"],
    "distrl.launch.api": ["run", "train"],
    "distrl.launch.callbacks": ["Callback"],
    "distrl.sweeps.runner": ["sweep"],
    "distrl.clients.client": ["Client"],
    "distrl.population.pbt": ["PBT"],
    "distrl.population.policies": ["Policies", "SelfPlay"],
    "distrl.replay.observers": ["EpisodeObserver", "SequenceObserver"],
    "distrl.replay.recordings": ["RecordingObserver", "load_recording"],
}


def __getattr__(name: str) -> "Any":
    # Late, so that a role can set its thread counts before NumPy loads.
    if name not in __all__:
        raise AttributeError(f"module 'distrl' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    return importlib.import_module(f"distrl.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
