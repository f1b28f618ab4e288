"""What a role tells the supervisor that started it: its warnings, its news and its last error, as lines of JSON."""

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
    """Passed to a log call as `extra={"topic": ...}`."""

    OTHER = 0
    SERVER_LOST = 1
    SERVER_FOUND = 2
    ABOUT_ENV = 3  # Every role with the env would say the same.
    ENVS_MADE = 4  # With `trained`: the name of the algorithm of each policy that trains.
    WAIT = 5  # For another role, which is no cause for concern while that one is starting.


class Notice(NamedTuple):
    level: int
    topic: int
    text: str
    traceback: str = ""
    trained: dict[str, str] | None = None


class NoticeHandler(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor

    def emit(self, record: logging.LogRecord) -> None:
        topic, traceback = getattr(record, "topic", Topic.OTHER), getattr(record, "traceback", "")
        if record.levelno < logging.WARNING and not topic:
            return
        line = json.dumps(
            Notice(record.levelno, topic, record.getMessage(), traceback, getattr(record, "trained", None))
        )
        with contextlib.suppress(OSError):  # The disk may be full.
            os.write(self._descriptor, f"\n{line}\n".encode())


def read_notices(data: bytes) -> list[Notice]:
    notices = []
    for line in data.splitlines():
        with contextlib.suppress(ValueError):  # Empty, or cut short by a full disk.
            notices.append(Notice(*json.loads(line)))
    return notices
