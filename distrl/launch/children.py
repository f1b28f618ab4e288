"""The processes of a run: which learners it has, and one role as a child process."""

import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from distrl.backends.workers import worker_name
from distrl.core.errors import ConfigError
from distrl.engine.python import Command
from distrl.launch.preloaded import Forked, Preloaded, in_this_python
from distrl.system import notices
from distrl.system.notices import Notice

_LOG_TAIL_BYTES = 1 << 16


def learner_flags(count: int) -> dict[str, list[str]]:
    """The flags that give each learner its policies, by the name in its heartbeats."""
    if count == 1:
        return {"train": []}
    return {f"train-{number}": [f"--policies={number}/{count}"] for number in range(1, count + 1)}


def with_workers(learners: dict[str, list[str]], count: int, address: Callable[[str], str]) -> dict[str, list[str]]:
    """The same for each learner's workers. `address` gives a worker's, by its name."""
    if count == 1:
        return learners
    flags: dict[str, list[str]] = {}
    for learner, own in learners.items():
        names = [worker_name(learner, index) for index in range(count)]
        listed = f"--workers={','.join(map(address, names))}"
        flags |= {name: [*own, f"--worker={index}", listed] for index, name in enumerate(names)}
    return flags


def check_num_learners(count: int, trained: Collection[str]) -> None:
    if count > len(trained):
        policies = "1 policy" if len(trained) == 1 else f"{len(trained)} policies"
        raise ConfigError(
            f"num_learners is {count}, but this config trains {policies}, and learners cannot share one. "
            f"Lower it to {len(trained)}, or train more policies. Runtime.learner_workers shares out one's updates."
        )


def role_command(role: str, *arguments: str) -> list[str]:
    """It needs no scripts on PATH, and still shows the role's name in `ps`."""
    return [sys.executable, "-m", "distrl.cli.roles", f"distrl-{role}", *arguments]


class Child:
    """One role as a child process, which can be started again.

    Without a `log`, it shares this process's output. It reads its settings from `setup`, and listens on `port`.
    """

    def __init__(
        self,
        name: str,
        role: str,
        command: Sequence[str] | Command,
        log: Path | None = None,
        setup: IO[bytes] | None = None,
        preloaded: Preloaded | None = None,
        port: socket.socket | None = None,
    ) -> None:
        self.name, self.role, self.log = name, role, log
        self.error: Notice | None = None  # The one that ended it.
        self.failures = 0  # In a row.
        self.restart_at: float | None = None
        self.trained: dict[str, str] | None = None  # Each policy's algorithm, once the role has made its envs.
        self._command = command if isinstance(command, Command) else in_this_python(command)
        self._read_to, self._preloaded = 0, preloaded
        self._notices = tempfile.TemporaryFile("a+b") if log else None  # noqa: SIM115
        files = {notices.NOTICES_VARIABLE: self._notices, notices.SETUP_VARIABLE: setup, notices.PORT_VARIABLE: port}
        self._descriptors = {variable: file.fileno() for variable, file in files.items() if file}
        self.start()

    def start(self) -> None:
        variables = {notices.PARENT_VARIABLE: os.getpid(), **self._descriptors}
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(self.log.open("ab")) if self.log else None
            self._log_start = log.tell() if log else 0
            ready = (
                self._preloaded.start(self.role, self._command.arguments, log, self._descriptors)
                if self._preloaded and log
                else None
            )
            self.process: Forked | subprocess.Popen = ready or subprocess.Popen(
                self._command.arguments,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._command.environment | {name: str(value) for name, value in variables.items()},
                pass_fds=list(self._descriptors.values()),
                start_new_session=True,  # So it gets Ctrl-C from the supervisor alone, and only once.
            )
        self.started_at, self.restart_at, self.error, self._reaped = time.monotonic(), None, None, False

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self.process.wait()
        if self._notices:
            self._notices.close()
            self._notices = None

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
        try:
            return self.process.poll() is None and psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:  # The fork server has reaped it, and has not said so yet.
            return False

    def has_sent(self, heartbeat: dict[str, Any]) -> bool:
        return bool(heartbeat["pid"] == self.process.pid)

    def send(self, signal_number: int) -> None:
        self.process.send_signal(signal_number)

    def warnings(self) -> list[Notice]:
        """Those since the last call. It also updates `error` and `trained`."""
        if not self._notices:
            return []
        data = os.pread(self._notices.fileno(), 1 << 24, self._read_to).rpartition(b"\n")[0]
        self._read_to += len(data)
        found = notices.read_notices(data)
        self.error = next((notice for notice in reversed(found) if notice.level >= logging.ERROR), self.error)
        self.trained = next((notice.trained for notice in found if notice.trained), self.trained)
        return [notice for notice in found if notice.level < logging.ERROR and not notice.trained]

    def explain(self, summary: str) -> str:
        """The message for an error that ends the run."""
        where = f"Its log is {self.log}." if self.log else "The reason is above."
        return f"{summary} {where}\n{self.error.traceback if self.error else self._last_stack()}".rstrip()

    def _last_stack(self) -> str:
        """What `faulthandler` wrote to the log, if the child crashed or hung in native code."""
        if not self.log:
            return ""
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - _LOG_TAIL_BYTES))
            tail = file.read().decode(errors="replace")
        dump = re.search(r"^(Fatal Python error|Timeout \().*", tail, re.MULTILINE | re.DOTALL)
        return dump[0].partition("\nExtension modules")[0] if dump else ""
