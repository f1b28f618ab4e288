"""Runs the trackers that a run's settings name, as processes beside it."""

import shlex
import signal
import sys
from pathlib import Path

from distrl.core.experiment import Runtime
from distrl.launch.children import Child
from distrl.launch.supervisor import Say, still_running
from distrl.trackers.services import SERVICES, check_installed

_TRACKER_SECONDS = 60.0


class Trackers:
    """Runs `distrl track` beside the run, once for each tracker, so that none can hold up the run or another."""

    def __init__(self, runtime: Runtime, root: Path) -> None:
        self._projects = {kind: project for kind in SERVICES if (project := getattr(runtime, kind.setting))}
        self._root = root
        self._children: list[Child] = []
        check_installed(self._projects)

    def start(self) -> None:
        for kind, project in self._projects.items():
            flags = [f"--root_dir={self._root}", f"--{kind.setting}={project}", "--watch"]
            command = [sys.executable, "-m", "distrl.cli.main", "track", *flags]
            self._children.append(Child(kind.module, "track", command, self._root / "logs" / f"{kind.module}.log"))

    def pass_on_warnings(self, say: Say) -> None:
        for child in self._children:
            for notice in child.warnings():
                say(notice.text)

    def finish(self, say: Say) -> None:
        """Gives the trackers a while to send the rest, and says how to go on for each that has not."""
        for child in self._children:
            child.send(signal.SIGTERM)
        try:
            if still_running(self._children, 5.0):
                say(f"Waiting up to {_TRACKER_SECONDS:g} s for the trackers.")
                still_running(self._children, _TRACKER_SECONDS - 5.0)
        finally:
            self.pass_on_warnings(say)
            for child in self._children:
                if child.exit_code != 0:
                    again = shlex.join(["distrl", "track", f"--root_dir={self._root}"])
                    advice = f"{child.name} does not have all of this run; see {child.log}. To send the rest: {again}"
                    print(advice, file=sys.stderr)  # In a sweep, `say` writes only to the run's log.
                child.close()
