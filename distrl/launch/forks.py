"""Starts servers and learners as forks of one process that has imported TensorFlow, which is most of a short run.

Each request brings a pipe, on which the fork server writes the child's pid, and later its exit code.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO

from distrl.engine.python import Command


class Forked:
    """What a `Child` uses of `subprocess.Popen`."""

    def __init__(self, pid: int, news: IO[bytes]) -> None:
        self.pid, self._news = pid, news
        self._code: int | None = None

    def poll(self, seconds: float | None = 0) -> int | None:
        if self._code is None and select.select([self._news], [], [], seconds)[0]:
            with self._news:
                self._code = int(self._news.readline() or -signal.SIGKILL)  # The fork server itself has died.
        return self._code

    def wait(self) -> None:
        self.poll(None)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkServer:
    """`command` runs `cli.fork_server` in the Python that the roles need. Any thread may ask for a fork."""

    def __init__(self, command: Command) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                command.arguments,
                stdin=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env=command.environment,
                start_new_session=True,
            )

    def start(self, role: str, arguments: Sequence[str], log: IO[bytes], files: Mapping[str, int]) -> Forked | None:
        """None if it has died, and the role must start by itself. `files` are by the variables that name them."""
        ours, theirs = os.pipe()
        request = {"role": role, "argv": arguments[arguments.index(f"distrl-{role}") :], "variables": list(files)}
        with contextlib.suppress(OSError):
            socket.send_fds(self._socket, [json.dumps(request).encode()], [theirs, log.fileno(), *files.values()])
        os.close(theirs)
        news = os.fdopen(ours, "rb", buffering=0)
        pid = news.readline()
        if not pid:
            news.close()
        return Forked(int(pid), news) if pid else None

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()
