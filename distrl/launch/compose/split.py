"""Runs a local run's server and learners in containers, for `launch/split.py`."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from distrl.core.errors import ConfigError, RunError
from distrl.engine.python import Command
from distrl.gateway import keys
from distrl.gateway.tunnel import tunnel
from distrl.launch.children import Child
from distrl.launch.plan import REPLAY_PORT, Address, Counts, PlannedRole, plan
from distrl.launch.supervisor import TICK_SECONDS, Supervisor
from distrl.system.notices import NOTICES_VARIABLE
from distrl.system.waits import WaitTimer

_SIGNAL_SECONDS = 10.0


def quietly(*command: str) -> bool:
    """Runs a command without output, and returns whether it worked. Ctrl-C does not cut it short."""
    nowhere = subprocess.DEVNULL
    return subprocess.call(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True) == 0


def find_compose() -> list[str]:
    """Returns the command that runs Docker Compose here."""
    if not shutil.which("docker"):
        raise ConfigError("There is no `docker` on PATH. Install Docker, with Compose.")
    if not quietly("docker", "version"):
        raise ConfigError("No Docker engine answers. Start Docker; `docker version` says what is wrong.")
    if quietly("docker", "compose", "version"):
        return ["docker", "compose"]
    if shutil.which("docker-compose"):
        return ["docker-compose"]
    raise ConfigError("Neither `docker compose` nor `docker-compose` runs here. Install Docker Compose.")


def services(checkout: Path, project: str, root: Path, roles: list[PlannedRole]) -> dict[str, Any]:
    """Returns the services of docker-compose.yml, changed to run one bare role each, which this machine restarts."""
    stock = yaml.safe_load((checkout / "docker-compose.yml").read_text())["services"]
    mounts = {"/runs": root, "/work": Path.cwd(), "/source/distrl": checkout / "distrl"}
    volumes = [
        {"type": "bind", "source": str(path.resolve()).replace("$", "$$"), "target": to, "read_only": to != "/runs"}
        for to, path in mounts.items()
    ]
    made = {}
    for role in roles:
        command = [f"distrl-{role.kind}", "--gin_file=/runs/logs/launch.gin", *role.arguments("/runs")]
        made[role.name] = stock[role.kind] | {
            "container_name": f"{project}-{role.name}",
            # Docker carries two streams: stdout takes the role's notices, and stderr its log.
            "command": ["sh", "-c", 'exec "$$@" 3>&1 1>&2', "sh", *command],
            # Compose takes a variable without a value from its own environment, so the key is in no file.
            "environment": {NOTICES_VARIABLE: "3", "PYTHONPATH": "/source", keys.VARIABLE: None},
            "user": f"${{DISTRL_USER:-{os.getuid()}:{os.getgid()}}}",
            "volumes": volumes,
            "init": True,  # PID 1 would ignore a signal that comes before its handlers.
            "healthcheck": {"disable": True},
        }
    made["replay"]["ports"] = [f"127.0.0.1::{REPLAY_PORT}"]
    return made


@functools.lru_cache(maxsize=1)
def published_address(container: str, started_at: float) -> str:
    """Returns where Docker publishes the server's port. That changes at each start, hence `started_at`."""
    command = ["docker", "port", container, str(REPLAY_PORT)]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    if not found.stdout.strip():
        raise ConnectionRefusedError(f"{container} is not running")
    return found.stdout.split()[0]


class Container(Child):
    """A role in a container. Its process is Docker's client, which lasts as long and has the same exit code."""

    def __init__(self, role: PlannedRole, container: str, log: Path) -> None:
        self._container = container
        attach = f'exec docker start --attach "$1" >>/dev/fd/${NOTICES_VARIABLE}'
        super().__init__(role.name, role.kind, ["sh", "-c", attach, "sh", container], log)

    def address(self) -> str:
        """Returns the server's HOST:PORT on this machine, and raises OSError while its container is down."""
        return published_address(self._container, self.started_at)

    def has_sent(self, heartbeat: dict[str, Any]) -> bool:
        """Tells its heartbeats by their name and age, since its pid in the container means nothing here."""
        is_since_start = heartbeat["heartbeat_age"] + 1 < time.monotonic() - self.started_at
        return bool(heartbeat["name"] == self.name and is_since_start)

    def send(self, signal_number: int) -> None:
        """Sends a signal by name, since numbers differ between systems. It retries while the container is starting."""
        command = ["docker", "kill", f"--signal={signal.Signals(signal_number).name}", self._container]
        deadline = time.monotonic() + _SIGNAL_SECONDS
        while self.process.poll() is None and not quietly(*command) and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self.send(signal.SIGKILL)
        super().close()


class Project:
    """The Compose project of one run. Its name follows from the folder, so a start clears what a killed one left."""

    def __init__(self, checkout: Path, root: Path) -> None:
        self._name = f"distrl-split-{hashlib.sha256(bytes(root.resolve())).hexdigest()[:10]}"
        self._compose = find_compose()
        self._checkout = checkout
        self._root = root

    @contextlib.contextmanager
    def running(self, supervisor: Supervisor, listener: socket.socket, num_learners: int) -> Iterator[None]:
        """Runs the containers with a key, and passes this user's connections to `listener` on to the server."""
        os.environ[keys.VARIABLE] = keys.current() or keys.new()
        counts = Counts(collectors=0, learners=num_learners, has_eval=False)
        roles = plan(counts, lambda server: Address(server.name, REPLAY_PORT))
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file, contextlib.ExitStack() as stack:
            json.dump({"services": services(self._checkout, self._name, self._root, roles)}, file, ensure_ascii=False)
            file.flush()
            compose = [*self._compose, "-f", file.name, "--project-directory", str(self._checkout), "-p", self._name]
            try:
                self._create([*compose, "up", "--no-start", "--force-recreate", "--remove-orphans"], supervisor)
                for role in roles:
                    log = self._root / "logs" / f"{role.name}.log"
                    container = Container(role, f"{self._name}-{role.name}", log)
                    supervisor.children.append(container)
                    if role.kind == "replay":
                        # The tunnel closes last, since collectors send their last steps through it.
                        stack.enter_context(tunnel([listener], container.address))
                yield
            finally:
                supervisor.shut_down()
                if not quietly(*compose, "down", "--timeout=0"):
                    supervisor.say(
                        f"Docker did not remove the containers {self._name}-*. The next start replaces them."
                    )

    def _create(self, command: list[str], supervisor: Supervisor) -> None:
        """Runs Compose to make the containers, which may first build the image."""
        log = self._root / "logs" / "docker.log"
        timer = WaitTimer(first=10.0, every=30.0)

        def explain_wait() -> None:
            if timer.is_due():
                supervisor.say(
                    f"Waiting for Docker, for {timer.seconds:.0f} s. It builds the image once. Its log is {log}."
                )

        # Without this Python's path, which would break a Compose that is written in another Python.
        compose = Child("compose", "compose", Command(command, dict(os.environ)), log)
        try:
            supervisor.watch(lambda: compose.exit_code is not None, explain_wait)
        finally:
            compose.close()
            code = compose.exit_code  # Asking also ends what it has started.
        if code:
            last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-8:])
            raise RunError(f"Docker Compose could not make the containers. Its log, {log}, ends:\n{last_lines}")
