"""Distributed reinforcement learning over a Reverb replay server.

The names listed here are the whole public Python API; every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrl.acting.trained import load_policy
    from distrl.core.errors import ConfigError, RunError
    from distrl.launch.supervisor import run
    from distrl.replay.observers import EpisodeObserver, RecordingObserver, SequenceObserver
    from distrl.replay.recordings import load_recording

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "EpisodeObserver",
    "RecordingObserver",
    "RunError",
    "SequenceObserver",
    "load_policy",
    "load_recording",
    "run",
]

_HOMES = {
    "ConfigError": "distrl.core.errors",
    "EpisodeObserver": "distrl.replay.observers",
    "RecordingObserver": "distrl.replay.observers",
    "RunError": "distrl.core.errors",
    "SequenceObserver": "distrl.replay.observers",
    "load_policy": "distrl.acting.trained",
    "load_recording": "distrl.replay.recordings",
    "run": "distrl.launch.supervisor",
}


def __getattr__(name: str) -> Any:
    # Late, so that a role can set its thread counts before NumPy loads.
    if name not in _HOMES:
        raise AttributeError(f"module 'distrl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
