"""A Compose project in a copy of the checkout, and ways to look at its containers."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
IMAGE = os.environ["DISTRL_IMAGE"]
PROJECT = f"distrl-check-{os.getpid()}"
ROLES = ("replay", "train", "collect", "eval")
USER = os.getuid() or 4321  # Neither root nor the image's own user.

# Kills the container's processes that have the given argument, as a crash would.
CRASH = """
import psutil, sys

for process in psutil.process_iter(["cmdline"]):  # Asked this way, it skips a health check that has just ended.
    if sys.argv[1] in (process.info["cmdline"] or [])[:-1]:
        process.kill()
"""
FREEZE = CRASH.replace("kill", "suspend")


def docker(*arguments: str) -> str:
    return subprocess.run(["docker", *arguments], check=True, text=True, stdout=subprocess.PIPE).stdout.strip()


def inspect(container: str) -> dict[str, Any]:
    return json.loads(docker("inspect", container))[0]


def logs(container: str) -> str:
    return subprocess.check_output(["docker", "logs", container], stderr=subprocess.STDOUT, text=True)


def wait(what: str, ready: Callable[[], Any], seconds: float = 240) -> None:
    started = time.monotonic()
    while not ready():
        assert time.monotonic() < started + seconds, f"Waited {seconds} s in vain until {what}."
        time.sleep(0.5)
    print(f"  {what} ({time.monotonic() - started:.0f} s)", flush=True)


def exit_codes(containers: list[str]) -> set[int]:
    wait("they have exited", lambda: not any(inspect(one)["State"]["Running"] for one in containers), 600)
    return {inspect(one)["State"]["ExitCode"] for one in containers}


def status_from_outside(network: str, server: str, key: str = "") -> dict[str, Any]:
    """Runs `distrl status` in a container of its own, as a user who has no part in the run."""
    command = ["docker", "run", "--rm", f"--network={network}", "--user=23456", "--env=DISTRL_KEY", IMAGE]
    command += ["distrl", "status", f"--server={server}", "--json"]
    done = subprocess.run(command, env=os.environ | {"DISTRL_KEY": key}, stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout)


def check_is_refused(network: str, server: str) -> None:
    """Checks that a user without the key is told so. A server that is merely down would give no such reason."""
    status = status_from_outside(network, server)
    assert "roles" not in status
    assert re.search("key|admits only", status["problems"][0]), status


def check_key_is_hidden(key: str, containers: list[str], folder: Path) -> None:
    """Looks for the key in the containers' logs, the folder's files and this machine's command lines."""
    assert len(key) >= 32
    assert [one for one in containers if key in logs(one) + docker("top", one, "-ww", "-o", "pid,args")] == []
    for path in [*folder.rglob("*"), *Path("/proc").glob("[0-9]*/cmdline")]:
        with contextlib.suppress(OSError):  # It is a folder, or has gone.
            assert key.encode() not in path.read_bytes(), path


class Cluster:
    def __init__(self, tool: list[str], checkout: Path) -> None:
        self.tool, self.checkout, self.runs = tool, checkout, checkout / "runs"
        self.settings: dict[str, str] = {}
        self.files: list[str] = []  # Compose's own flags for them.

    def compose(self, *arguments: str) -> str:
        settings = {f"DISTRL_{name}": value for name, value in (self.settings | {"TENSORBOARD_PORT": "0"}).items()}
        command = [*self.tool, *self.files, "--project-name", PROJECT, *arguments]
        done = subprocess.run(
            command, cwd=self.checkout, env=os.environ | settings, text=True, capture_output=True, check=False
        )
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def containers(self, *services: str) -> list[str]:
        labels = f"--filter=label=com.docker.compose.project={PROJECT}", "--filter=label=com.docker.compose.service="
        return [one for name in services for one in docker("ps", "-aq", labels[0], labels[1] + name).split()]

    def status(self) -> dict[str, Any]:
        command = ["docker", "exec", *self.containers("replay"), "distrl", "status", "--json", "--server=replay:8008"]
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout or "{}")

    def alive(self, role: str) -> dict[str, dict[str, Any]]:
        roles = self.status().get("roles", [])
        return {one["name"]: one for one in roles if one["role"] == role and one["state"] == "alive"}

    def trains(self, when: str) -> None:
        """Waits for one learner to be seen making updates."""
        first: dict[str, int] = {}

        def advanced() -> bool:
            one = self.alive("train").get("train")
            if not one or not one["train_steps"]:
                return False
            return one["train_steps"] > first.setdefault(one["instance"], one["train_steps"])

        wait(f"it trains {when}", advanced)

    def crash(self, service: str, argument: str) -> None:
        container = self.containers(service)[0]
        docker("exec", f"--user={USER}", container, "python", "-Ic", CRASH, argument)
        wait(f"{service} is restarted after a crash", lambda: "; restart 1 in" in logs(container))

    def summary(self, name: str) -> dict[str, Any]:
        return json.loads((self.runs / name / "summary.json").read_text())


def ends_once_with(cluster: Cluster, services: tuple[str, ...], code: int, message: str, start: bool = True) -> None:
    if start:
        cluster.compose("up", "-d", *ROLES)
    containers = cluster.containers(*services)
    assert exit_codes(containers) == {code}
    for container in containers:
        assert message in logs(container)
        assert "; restart" not in logs(container)
        assert inspect(container)["RestartCount"] == 0
