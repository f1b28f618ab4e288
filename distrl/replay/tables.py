"""The names of a run's tables. `docs/architecture.md` says who writes and reads each."""

from distrl.core.algorithm import ReplaySpec

CONFIG = "config"
SPACES = "spaces"
HEARTBEATS = "heartbeats"
STATUS = "status"
ENDED = "ended"
FRESH = "/fresh"  # Ends the name of that pool's table.


def episodes(policy: str) -> str:
    return f"episodes/{policy}"


def pools(policy: str, spec: ReplaySpec) -> list[str]:
    return [episodes(policy), *(f"{episodes(policy)}/{pool.kind}" for pool in spec.pools[1:])]


def held_out(policy: str) -> str:
    return f"held_out/{policy}"


def variables(policy: str) -> str:
    return f"variables/{policy}"


def variable_container(policy: str) -> str:
    return f"variable_container/{policy}"


def candidates(policy: str) -> str:
    return f"candidates/{policy}"


def standings(policy: str) -> str:
    return f"standings/{policy}"


def states(policy: str) -> str:
    return f"states/{policy}"


def reports(policy: str) -> str:
    return f"reports/{policy}"


def unsaved(policy: str) -> str:
    return f"unsaved/{policy}"


def oldest(policy: str) -> str:
    return f"oldest/{policy}"
