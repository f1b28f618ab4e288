"""The user's kubectl, aimed at the objects of one run."""

import json
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from typing import IO

from distrl.core.errors import ConfigError, RunError
from distrl.launch.manifests import RUN_LABEL, Manifest

_CALL_SECONDS = 60.0


class KubectlError(RunError):
    """The cluster did not answer, or refused."""


class Kubectl:
    def __init__(self, run: str, options: Sequence[str]) -> None:
        if not shutil.which("kubectl"):
            raise ConfigError("There is no `kubectl` on PATH. Install it, and point it at the run's cluster.")
        self.run = run
        self._command = ["kubectl", *options]

    def text(self, *arguments: str) -> str:
        """A command for the user to run."""
        return shlex.join([*self._command, *arguments])

    def call(self, *arguments: str, shielded: bool = False) -> str:
        """Ctrl-C does not reach a shielded call, which also has no terminal to ask for credentials on."""
        try:
            done = subprocess.run(
                [*self._command, *arguments],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
                timeout=_CALL_SECONDS,
                start_new_session=shielded,
            )
        except subprocess.TimeoutExpired:
            raise KubectlError(f"`{self.text(*arguments)}` had no answer in {_CALL_SECONDS:.0f} s.") from None
        if done.returncode:
            raise KubectlError(f"`{self.text(*arguments)}` failed: {last_line(done.stderr)}")
        return done.stdout

    def get(self, kind: str, *selectors: str) -> list[Manifest]:
        selector = ",".join(["app.kubernetes.io/name=distrl", f"{RUN_LABEL}={self.run}", *selectors])
        return self._items(kind, f"--selector={selector}")

    def warnings(self, pod: str) -> list[Manifest]:
        """The pod's events, oldest first."""
        selector = f"--field-selector=type=Warning,involvedObject.name={pod}"
        return self._items("events", selector, "--sort-by=.metadata.creationTimestamp")

    def start_script(self, pod: str, script: str, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
        command = [*self._command, "exec", pod, "--", "sh", "-c", script]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors)

    def _items(self, *arguments: str) -> list[Manifest]:
        return list(json.loads(self.call("get", *arguments, "--output=json"))["items"])


def last_line(errors: str) -> str:
    """kubectl ends with a line of its own about a remote command's exit code."""
    lines = [line for line in errors.strip().splitlines() if not line.startswith("command terminated with exit code")]
    return lines[-1] if lines else "it gave no reason."
