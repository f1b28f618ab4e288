"""Starts and stops roles as child processes, some forked from a process that has already imported TensorFlow."""

import contextlib
import itertools
import logging
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from distrl.engine import python as engine
from distrl.engine.python import Command
from distrl.system import notices
from distrl.system.fork_server import ForkServer
from distrl.system.notices import Notice
from distrl.system.waits import Backoff

_LOG_TAIL_BYTES = 1 << 16


def role_command(role: str, *arguments: str) -> list[str]:
    """Returns a command line for a role that needs no scripts on PATH, and still shows the role's name in `ps`."""
    return [sys.executable, "-m", "distrl.cli.roles", f"distrl-{role}", *arguments]


def _with_this_path(arguments: Sequence[str]) -> Command:
    """Returns a command that finds the same modules as this process does, distrl and the user's env among them."""
    folders = dict.fromkeys(str(Path(entry).absolute()) for entry in sys.path)
    return Command(list(arguments), os.environ | {"PYTHONPATH": os.pathsep.join(folders), "PYTHONUNBUFFERED": "1"})


class _Fork:
    """A running fork, with the methods of `subprocess.Popen` that `Child` uses."""

    def __init__(self, server: ForkServer, number: int) -> None:
        self._server = server
        self._number = number
        self.pid, self._code = server.poll(number)

    def poll(self) -> int | None:
        if self._code is None:
            try:
                _, self._code = self._server.poll(self._number)
            except (OSError, EOFError):  # The fork server itself has died.
                self._code = -signal.SIGKILL
        return self._code

    def wait(self) -> None:
        while self.poll() is None:
            time.sleep(0.01)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Preloaded(ForkServer):
    """A fork server that has imported TensorFlow, which is most of a short run's start. It runs `cli.preloaded`.

    For a sweep, it forks every replay server and learner. Otherwise it becomes the run's first learner, and does its
    imports while the config is read and the envs are made. An engine must be built already, and is lent `modules`.
    """

    def __init__(self, modules: Iterable[str] = (), for_sweep: bool = False) -> None:
        self._for_sweep = for_sweep
        self._numbers = itertools.count()
        self._command = self._command_for(modules)
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                self._command.arguments,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=self._command.environment,
                start_new_session=True,
            )
        super().__init__(ours, self._process.pid)

    @property
    def is_outdated(self) -> bool:
        """Whether the environment has changed. A module that the config imports may set what TensorFlow reads."""
        return self._command != self._command_for(())

    def start(
        self, role: str, arguments: Sequence[str], log: IO[bytes], files: Mapping[str, int]
    ) -> _Fork | subprocess.Popen | None:
        """Starts a role, or returns None if the caller must. `files` are keyed by the variables that name them."""
        argv = arguments[arguments.index(f"distrl-{role}") :]
        request = (role, argv, list(files))
        descriptors = [log.fileno(), *files.values()]
        with contextlib.suppress(OSError, EOFError):  # It has died, or has become a learner already.
            if self._for_sweep and role in ("replay", "train"):
                number = next(self._numbers)
                self.fork(number, request, descriptors)
                return _Fork(self, number)
            if role == "train":
                self.become(request, descriptors)
                return self._process
        return None

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.wait()

    def _command_for(self, modules: Iterable[str]) -> Command:
        name = "distrl-forks" if self._for_sweep else "distrl-train"  # `ps` shows it.
        if engine.is_needed() and (python := engine.find()):
            return engine.command(python, "distrl.cli.preloaded:main", [name], modules)
        return _with_this_path([sys.executable, "-m", "distrl.cli.preloaded", name])


class Child:
    """One role as a child process, which starts at once and can be started again.

    Without a `log`, it shares this process's output. It reads its settings from `setup`, and listens on `port`.
    `variables` are added to its environment, unless it is `preloaded`.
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
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.role = role
        self.log = log
        self.backoff = Backoff()
        self.trained: dict[str, str] | None = None  # Each policy's algorithm, once the role has made its envs.
        self._command = command if isinstance(command, Command) else _with_this_path(command)
        self._variables = variables or {}
        self._preloaded = preloaded
        self._notices = tempfile.TemporaryFile("a+b") if log else None  # noqa: SIM115
        self._notices_read = 0  # In bytes.
        files = {notices.NOTICES_VARIABLE: self._notices, notices.SETUP_VARIABLE: setup, notices.PORT_VARIABLE: port}
        self._descriptors = {variable: file.fileno() for variable, file in files.items() if file}
        self.start()

    def start(self) -> None:
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(self.log.open("ab")) if self.log else None
            self._log_start = log.tell() if log else 0
            self.process = self._spawn(log)
        self.started_at = time.monotonic()
        self.restart_at: float | None = None
        self.error: Notice | None = None  # The error that ended it.
        self._is_cleaned_up = False

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self.process.wait()
        if self._notices:
            self._notices.close()
            self._notices = None

    @property
    def exit_code(self) -> int | None:
        """Returns the code as a shell reports it, or None while it runs. At its exit, its process group is killed."""
        code = self.process.poll()
        if code is not None and not self._is_cleaned_up:
            self._is_cleaned_up = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        return code if code is None or code >= 0 else 128 - code

    @property
    def is_stopped(self) -> bool:
        """Whether it is suspended, as by SIGSTOP."""
        try:
            return self.process.poll() is None and psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:  # The fork server has reaped it since the poll.
            return False

    def has_sent(self, heartbeat: dict[str, Any]) -> bool:
        return bool(heartbeat["pid"] == self.process.pid)

    def send(self, signal_number: int) -> None:
        self.process.send_signal(signal_number)

    def warnings(self) -> list[Notice]:
        """Returns its warnings since the last call, and updates `error` and `trained`."""
        if not self._notices:
            return []
        whole_lines = os.pread(self._notices.fileno(), 1 << 24, self._notices_read).rpartition(b"\n")[0]
        self._notices_read += len(whole_lines)
        warnings = []
        for notice in notices.read_notices(whole_lines):
            if notice.level >= logging.ERROR:
                self.error = notice
            elif notice.trained:
                self.trained = notice.trained
            else:
                warnings.append(notice)
        return warnings

    def explain(self, summary: str) -> str:
        """Returns the message for a failure that ends the run: `summary`, where the log is, and the traceback."""
        where = f"Its log is {self.log}." if self.log else "The reason is above."
        trace = self.error.traceback if self.error else self._last_stack()
        return f"{summary} {where}\n{trace}".rstrip()

    def _spawn(self, log: IO[bytes] | None) -> _Fork | subprocess.Popen:
        arguments, environment = self._command
        if self._preloaded and log and (process := self._preloaded.start(self.role, arguments, log, self._descriptors)):
            return process
        variables = {notices.PARENT_VARIABLE: os.getpid(), **self._descriptors, **self._variables}
        return subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment | {name: str(value) for name, value in variables.items()},
            pass_fds=list(self._descriptors.values()),
            start_new_session=True,  # So it gets Ctrl-C from the supervisor alone, and only once.
        )

    def _last_stack(self) -> str:
        """Returns what `faulthandler` wrote to the log, if the child crashed or hung in native code."""
        if not self.log:
            return ""
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - _LOG_TAIL_BYTES))
            tail = file.read().decode(errors="replace")
        dump = re.search(r"^(Fatal Python error|Timeout \().*", tail, re.MULTILINE | re.DOTALL)
        return dump[0].partition("\nExtension modules")[0] if dump else ""
