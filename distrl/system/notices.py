"""Forwards the part of a role's log that the user should see to its supervisor, as lines of JSON.

A role's status goes through the server. Its log cannot, since it must also arrive when there is no server.
"""

import contextlib
import enum
import json
import logging
import os
from typing import NamedTuple

# The supervisor sets these for its roles. The last three name descriptors that no other process can open.
PARENT_VARIABLE = "DISTRL_SUPERVISOR_PID"
NOTICES_VARIABLE = "DISTRL_NOTICES_FD"
SETUP_VARIABLE = "DISTRL_SETUP_FD"
PORT_VARIABLE = "DISTRL_PORT_FD"
DESCRIPTOR_VARIABLES = (NOTICES_VARIABLE, SETUP_VARIABLE, PORT_VARIABLE)


class Topic(enum.IntEnum):
    """What a notice is about, by which the supervisor decides whether to show it. Log with `extra={"topic": ...}`."""

    OTHER = 0
    SERVER_LOST = 1
    SERVER_FOUND = 2
    ABOUT_ENV = 3  # Every role with the env would say the same.
    ENVS_MADE = 4  # With `trained`: the name of the algorithm of each policy that trains.
    WAIT = 5  # For another role, which is no cause for concern while that one is starting.


class Notice(NamedTuple):
    """One log record, as the supervisor gets it."""

    level: int
    topic: int
    text: str
    traceback: str = ""
    trained: dict[str, str] | None = None


class NoticeHandler(logging.Handler):
    """Writes warnings, errors and records with a topic to the descriptor that the supervisor reads."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor

    def emit(self, record: logging.LogRecord) -> None:
        topic = getattr(record, "topic", Topic.OTHER)
        if record.levelno < logging.WARNING and not topic:
            return
        traceback = getattr(record, "traceback", "")
        trained = getattr(record, "trained", None)
        line = json.dumps(Notice(record.levelno, topic, record.getMessage(), traceback, trained))
        with contextlib.suppress(OSError):  # The disk may be full.
            os.write(self._descriptor, f"\n{line}\n".encode())


def read_notices(data: bytes) -> list[Notice]:
    """Returns the whole notices in what a `NoticeHandler` has written."""
    notices = []
    for line in data.splitlines():
        with contextlib.suppress(ValueError):  # Empty, or cut short by a full disk.
            notices.append(Notice(*json.loads(line)))
    return notices
