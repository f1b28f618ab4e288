"""Runs `distrl track` beside a local run, once for each tracker, so that none can hold up the run or another."""

import importlib.util
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from distrl.core.errors import missing_module
from distrl.core.experiment import Runtime
from distrl.launch.children import Child
from distrl.trackers.services import SERVICES, Service

_PARTING_SECONDS, _WORD_SECONDS = 60.0, 5.0


def check_installed(kinds: Iterable[type[Service]]) -> None:
    for kind in kinds:
        spec = importlib.util.find_spec(kind.module)
        if not (spec and spec.origin):  # The folder of an earlier run's files can pass for a package.
            raise missing_module(f"Runtime.{kind.setting}", ImportError(name=kind.module))


class Trackers:
    def __init__(self, runtime: Runtime, root: Path) -> None:
        self._places = {kind: place for kind in SERVICES if (place := getattr(runtime, kind.setting))}
        self._root, self._children = root, list[Child]()
        check_installed(self._places)

    def start(self) -> None:
        for kind, place in self._places.items():
            flags = [f"--root_dir={self._root}", f"--{kind.setting}={place}", "--watch"]
            command = [sys.executable, "-m", "distrl.cli.main", "track", *flags]
            self._children.append(Child(kind.module, "track", command, self._root / "logs" / f"{kind.module}.log"))

    def tend(self, say: Callable[[str], None]) -> None:
        for child in self._children:
            for notice in child.warnings():
                say(notice.text)

    def finish(self, say: Callable[[str], None]) -> None:
        started, has_spoken = time.monotonic(), False
        for child in self._children:
            child.send(signal.SIGTERM)
        try:
            while time.monotonic() < started + _PARTING_SECONDS and any(x.exit_code is None for x in self._children):
                if not has_spoken and time.monotonic() > started + _WORD_SECONDS:
                    has_spoken = True
                    say(f"Waiting up to {_PARTING_SECONDS:g} s for the trackers.")
                time.sleep(0.05)
        finally:
            self.tend(say)
            for child in self._children:
                if child.exit_code != 0:
                    again = shlex.join(["distrl", "track", f"--root_dir={self._root}"])
                    words = f"{child.name} does not have all of this run; see {child.log}. To send the rest: {again}"
                    print(words, file=sys.stderr)  # In a sweep, `say` writes only to the run's log.
                child.close()
