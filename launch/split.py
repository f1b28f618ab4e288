#!/usr/bin/env python3
"""Train with the server and the learner in Docker, and with collectors and eval on this machine.

It is `distrl run` for machines that Reverb has no build for. Start it with the Python that has distrl and your env.
"""

import contextlib
import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path[0] = str(CHECKOUT)  # The containers get this copy of distrl too, so both sides run the same code.

try:
    import yaml

    from distrl.cli import environment, flags
    from distrl.config import handoff
    from distrl.config.gin_config import bind, read_config
    from distrl.config.setup import Setup
    from distrl.core.errors import ConfigError, Interrupted, RunError
    from distrl.core.files import root_dir
    from distrl.core.notices import NOTICES_VARIABLE, Notice
    from distrl.engine.python import Command
    from distrl.launch import local
    from distrl.launch.children import Child, check_num_learners, learner_flags
    from distrl.launch.progress import closing_words, open_display
    from distrl.launch.roles import Starter
    from distrl.launch.supervisor import TICK_SECONDS, Supervisor
    from distrl.launch.watchdog import Watchdog
    from distrl.replay.client.connection import Connection
    from distrl.replay.ports import claim_port
except ImportError as error:
    print(f"distrl: {sys.executable} lacks {error.name}. Run: python -m pip install {CHECKOUT}", file=sys.stderr)
    sys.exit(2)

_PORT = 8008  # In the container.
_FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS, _SIGNAL_SECONDS = 10.0, 30.0, 10.0


def quietly(*command: str) -> bool:
    """Whether it worked. In a session of its own, Ctrl-C does not cut it short."""
    nowhere = subprocess.DEVNULL
    return subprocess.call(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True) == 0


def find_compose() -> list[str]:
    if not shutil.which("docker"):
        raise ConfigError("There is no `docker` on PATH. Install Docker, with Compose.")
    if not quietly("docker", "version"):
        raise ConfigError("No Docker engine answers. Start Docker; `docker version` says what is wrong.")
    if quietly("docker", "compose", "version"):
        return ["docker", "compose"]
    if shutil.which("docker-compose"):
        return ["docker-compose"]
    raise ConfigError("Neither `docker compose` nor `docker-compose` runs here. Install Docker Compose.")


def services(project: str, root: Path, port: int, roles: dict[str, list[str]]) -> dict[str, Any]:
    """Those of docker-compose.yml, but each runs one bare role, since the supervisor on this machine restarts them."""
    stock = yaml.safe_load((CHECKOUT / "docker-compose.yml").read_text())["services"]
    mounts = {"/runs": root, "/work": Path.cwd(), "/source/distrl": CHECKOUT / "distrl"}
    volumes = [
        {"type": "bind", "source": str(path.resolve()).replace("$", "$$"), "target": to, "read_only": to != "/runs"}
        for to, path in mounts.items()
    ]
    made = {}
    for name, own in roles.items():
        role = name.partition("-")[0]
        command = [f"distrl-{role}", "--gin_file=/runs/logs/launch.gin", "--root_dir=/runs", *own]
        made[name] = stock[role] | {
            "container_name": f"{project}-{name}",
            # Docker carries two streams: stdout takes the role's notices, and stderr its log.
            "command": ["sh", "-c", 'exec "$$@" 3>&1 1>&2', "sh", *command],
            "environment": {NOTICES_VARIABLE: "3", "PYTHONPATH": "/source"},
            "user": f"${{DISTRL_USER:-{os.getuid()}:{os.getgid()}}}",
            "volumes": volumes,
            "init": True,  # PID 1 would ignore a signal that comes before its handlers.
            "healthcheck": {"disable": True},
        }
    made["replay"]["ports"] = [f"127.0.0.1:{port}:{_PORT}"]
    return made


class Container(Child):
    """The process is Docker's client, which lasts as long as the container and has its exit code."""

    def __init__(self, name: str, container: str, log: Path) -> None:
        self._container = container
        attach = f'exec docker start --attach "$1" >>/dev/fd/${NOTICES_VARIABLE}'
        super().__init__(name, name.partition("-")[0], ["sh", "-c", attach, "sh", container], log)

    def start(self) -> None:
        self._unwanted = int(self.role == "replay")
        super().start()

    def warnings(self) -> list[Notice]:
        """The server's first is that it listens on every interface. Those are only its container's."""
        found = super().warnings()
        wanted, self._unwanted = found[self._unwanted :], 0 if found else self._unwanted
        return wanted

    def send(self, signal_number: int) -> None:
        """By name, since the numbers differ between systems. A container that is still starting takes none."""
        command = ["docker", "kill", f"--signal={signal.Signals(signal_number).name}", self._container]
        deadline = time.monotonic() + _SIGNAL_SECONDS
        while self.process.poll() is None and not quietly(*command) and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self.process.kill()
        super().close()


class ContainerWatchdog(Watchdog):
    """A learner's heartbeats name its PID in the container, which means nothing here."""

    def _listen(self, child: Child, elapsed: float) -> float:
        for role in self.status["roles"] if self.status and isinstance(child, Container) else ():
            if role["name"] == child.name and role["heartbeat_age"] + 1 < time.monotonic() - child.started_at:
                role["pid"] = child.process.pid
        return super()._listen(child, elapsed)


class Project:
    """The Compose project of one run. Its name follows from the folder, so a start clears what a killed one left."""

    def __init__(self, compose: Sequence[str], root: Path, supervisor: Supervisor, say: Callable[[str], None]) -> None:
        self._name = f"distrl-split-{hashlib.sha256(bytes(root.resolve())).hexdigest()[:10]}"
        self._compose, self._root, self._supervisor, self._say = compose, root, supervisor, say

    @contextlib.contextmanager
    def running(self, port: int, roles: dict[str, list[str]]) -> Iterator[None]:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump({"services": services(self._name, self._root, port, roles)}, file, ensure_ascii=False)
            file.flush()
            compose = [*self._compose, "-f", file.name, "--project-directory", str(CHECKOUT), "-p", self._name]
            try:
                self._create([*compose, "up", "--no-start", "--force-recreate", "--remove-orphans"])
                for name in roles:
                    log = self._root / "logs" / f"{name}.log"
                    self._supervisor.children.append(Container(name, f"{self._name}-{name}", log))
                yield
            finally:
                self._supervisor.shut_down()
                if not quietly(*compose, "down", "--timeout=0"):
                    self._say(f"Docker did not remove the containers {self._name}-*. The next start replaces them.")

    def _create(self, command: list[str]) -> None:
        log, started, word_due = self._root / "logs" / "docker.log", time.monotonic(), _FIRST_WORD_SECONDS
        # Without this Python's path, which would break a Compose that is written in another Python.
        compose = Child("compose", "compose", Command(command, dict(os.environ)), log)
        try:
            while compose.exit_code is None:
                self._supervisor.tend()
                if time.monotonic() - started > word_due:
                    self._say(f"Waiting for Docker, for {word_due:.0f} s. It builds the image once. Its log is {log}.")
                    word_due += _NEXT_WORD_SECONDS
                time.sleep(TICK_SECONDS)
        finally:
            compose.close()
            code = compose.exit_code  # Asking also ends what it has started.
        if code:
            last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-8:])
            raise RunError(f"Docker Compose could not make the containers. Its log, {log}, ends:\n{last_lines}")


def run(setup: Setup, root: Path, num_collectors: int, num_learners: int) -> None:
    """As `local.run_setup`. The env is made first, so that a wrong one is told before any image is built."""
    compose, packed, port, learners = find_compose(), handoff.pack(setup), claim_port(), learner_flags(num_learners)
    server = f"--server=127.0.0.1:{port}"
    here = {f"collect-{task}": [server, f"--task={task}"] for task in range(num_collectors)}
    here |= {"eval": [server]} if setup.experiment.has_eval else {}
    in_docker = {"replay": ["--listen=all", f"--port={_PORT}"]}
    in_docker |= {name: [f"--server=replay:{_PORT}", *share] for name, share in learners.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(local._claiming(root, setup))
        connection = stack.enter_context(contextlib.closing(Connection(f"127.0.0.1:{port}")))
        watchdog = ContainerWatchdog(setup, connection, learners)
        stack.enter_context(local._recording_the_end(root, watchdog))
        display = stack.enter_context(open_display(setup.experiment, root))
        supervisor = Supervisor(display.say, setup.runtime.max_restarts, watchdog.is_forgiven)
        supervisor.server_is_starting = True
        starter = stack.enter_context(contextlib.closing(Starter(supervisor, packed, root, display.say)))
        stack.callback(supervisor.on_signals())
        stack.callback(supervisor.shut_down)
        try:
            trained = starter.start_with_env(here)
            check_num_learners(num_learners, trained)
            with Project(compose, root, supervisor, display.say).running(port, in_docker):
                display.announce(trained, connection.address)
                local._watch(supervisor, watchdog, display, root)
        except Interrupted:
            local._check_saved(supervisor.children)
            raise


def define_flags(values: Any) -> None:
    flags.define_count(values, "num_collectors", 1, "Collector processes on this machine.", least=1)
    flags.define_count(values, "num_learners", 1, "Learner containers, which divide the policies.", least=1)


def main(arguments: list[str]) -> int:
    command = shlex.join(["python", sys.argv[0]])
    usage = f"Usage: {command} [flags]\n\n{__doc__}"
    values, _ = flags.parse(usage, arguments, flags.config_flags, flags.root_flag, define_flags)
    root, code = root_dir(values.root_dir, values.gin_file), 0
    setup = bind(read_config(values.gin_file, flags.bindings(values)))
    try:
        run(setup, root, values.num_collectors, values.num_learners)
    except Interrupted as error:
        code = error.exit_code
    print(closing_words(root, arguments).replace("distrl run", command, 1), file=sys.stderr if code else sys.stdout)
    return code


if __name__ == "__main__":
    environment.prepare("distrl")
    try:
        sys.exit(main(sys.argv[1:]))
    except RunError as error:
        print(f"distrl: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
