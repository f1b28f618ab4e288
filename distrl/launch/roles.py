"""Starts the roles of a local run. Those with the env go first, so that a wrong env is told before anything slow."""

import contextlib
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from distrl.config.handoff import Handoff
from distrl.core.errors import ConfigError, InAnotherProcess, RunError
from distrl.engine import python as engine
from distrl.launch.children import Child, role_command
from distrl.launch.preloaded import Preloaded
from distrl.launch.supervisor import TICK_SECONDS, Supervisor, failure

_FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 10.0, 20.0
_CRASHES = {128 + number for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)}


class Starter:
    """Starts roles. Each `flags` has a role's own flags by its name, and `ports` the socket of each that listens."""

    def __init__(
        self,
        supervisor: Supervisor,
        handoff: Handoff,
        root: Path,
        say: Callable[[str], None],
        ports: dict[str, socket.socket],
        preloaded: Preloaded | None = None,
    ) -> None:
        self._ports, self._preloaded = ports, preloaded
        self._supervisor, self._handoff, self._root, self._say = supervisor, handoff, root, say
        self._files = contextlib.ExitStack()

    def close(self) -> None:
        self._files.close()

    def start_with_env(self, flags: dict[str, list[str]]) -> dict[str, str]:
        """Waits until one has made its envs, and returns the algorithm of each policy that trains."""
        self._start(flags, self._handoff.with_env, None)
        children = self._supervisor.children
        started, word_due = time.monotonic(), _FIRST_WORD_SECONDS
        while True:
            self._supervisor.tend(on_failure=_refuse_first_failure)
            for child in children:
                if child.trained:
                    return child.trained
            if time.monotonic() - started > word_due:
                first = children[0]
                self._say(f"{first.name} is making its envs ({word_due:.0f} s so far). Its log is {first.log}.")
                word_due += _NEXT_WORD_SECONDS
            time.sleep(TICK_SECONDS / 4)

    def start_without_env(self, flags: dict[str, list[str]]) -> None:
        python = engine.ensure(self._say, self._supervisor.tend) if engine.is_needed() else None
        self._start(flags, self._handoff.without_env, python)

    def _start(self, flags: dict[str, list[str]], setup: bytes, python: Path | None) -> None:
        file: IO[bytes] = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.write(setup)
        file.flush()
        for name, own in flags.items():
            role, arguments = name.partition("-")[0], [f"--root_dir={self._root}", *own]
            command: list[str] | engine.Command = role_command(role, *arguments)
            if python:
                words = [f"distrl-{role}", *arguments]
                command = engine.command(python, f"distrl.cli.roles:{role}", words, self._handoff.modules)
            log = self._root / "logs" / f"{name}.log"
            preloaded = self._preloaded if role in ("replay", "train") else None
            self._supervisor.children.append(Child(name, role, command, log, file, preloaded, self._ports.get(name)))


def _refuse_first_failure(child: Child) -> None:
    """Until an env has been made once, there is no reason to think that a second try would do better."""
    if child.exit_code == ConfigError.exit_code and child.error:
        trace = child.error.traceback
        raise ConfigError(child.error.text) from (InAnotherProcess(trace) if trace else None)
    if child.exit_code == RunError.exit_code or child.exit_code in _CRASHES:
        raise failure(child, RunError)
