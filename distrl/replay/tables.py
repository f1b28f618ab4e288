"""The names of a run's tables. `docs/architecture.md` says who writes and reads each."""

CONFIG = "config"
HEARTBEATS = "heartbeats"
STATUS = "status"
ENDED = "ended"


def episodes(policy: str) -> str:
    return f"episodes/{policy}"


def variables(policy: str) -> str:
    return f"variables/{policy}"


def candidates(policy: str) -> str:
    return f"candidates/{policy}"


def reports(policy: str) -> str:
    return f"reports/{policy}"
