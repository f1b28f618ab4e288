"""The processes of a run: which learners it has, and one role's start, log and restarts as a child."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from distrl.cli.environment import PARENT_VARIABLE
from distrl.core.errors import ConfigError

_LOG_LINE = re.compile(r"\d\d:\d\d:\d\d ([IWE]) (\S+: .*)")


def learner_flags(count: int) -> dict[str, list[str]]:
    """The flags that give each learner its policies, by the name in its heartbeats."""
    if count == 1:
        return {"train": []}
    return {f"train-{number}": [f"--policies={number}/{count}"] for number in range(1, count + 1)}


def check_num_learners(count: int, trained: Collection[str]) -> None:
    if count > len(trained):
        policies = "1 policy" if len(trained) == 1 else f"{len(trained)} policies"
        raise ConfigError(
            f"num_learners is {count}, but this config trains {policies}, and learners cannot share one. "
            f"Lower it to {len(trained)}, or train more policies."
        )


class Child:
    def __init__(self, name: str, arguments: Sequence[str], logs: Path) -> None:
        self.name, self.role = name, name.partition("-")[0]
        self.log = logs / f"{name}.log"
        self.error = ""  # The last one that it logged.
        self.failures = 0  # In a row.
        self.failed_at = 0.0  # A learner's env steps at the last of them.
        self.restart_at: float | None = None
        self._command = [sys.executable, "-m", "distrl.cli.roles", f"distrl-{self.role}", *arguments]
        self._read_to = self.log.stat().st_size if self.log.exists() else 0
        self.start()

    def start(self) -> None:
        # The child must find the same modules, distrl and the user's env among them.
        path = os.pathsep.join(dict.fromkeys(str(Path(entry).absolute()) for entry in sys.path))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", PARENT_VARIABLE: str(os.getpid())}
        with self.log.open("ab") as log:
            # In a session of its own it gets Ctrl-C from the supervisor alone, and so only once.
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )
        self.restart_at, self.error = None, ""
        self.worked = 0.0  # Seconds since this start in which it was neither silent nor hung.
        self.joined, self.silence, self._reaped = False, 0.0, False

    @property
    def exit_code(self) -> int | None:
        """As a shell reports it. None while the child runs."""
        code = self.process.poll()
        if code is not None and not self._reaped:
            self._reaped = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # Whatever its envs started.
        return code if code is None or code >= 0 else 128 - code

    @property
    def is_stopped(self) -> bool:
        return self.process.poll() is None and psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED

    def send(self, signal_number: int) -> None:
        self.process.send_signal(signal_number)

    def warnings(self) -> list[str]:
        """What it has logged since the last call that the user should see."""
        with self.log.open("rb") as log:
            log.seek(self._read_to)
            data = log.read().rpartition(b"\n")[0]
        self._read_to += len(data) + bool(data)
        found = []
        for line in data.decode(errors="replace").splitlines():
            match = _LOG_LINE.match(line)
            if match and match[1] == "W":
                found.append(match[2])
            elif match and match[1] == "E":
                self.error = match[2]
            elif not match and self.error:
                self.error += f"\n{line}"
        return found
