"""`distrl-service [--probe] SERVICE`: runs or probes one service of docker-compose.yml, as DISTRL_* variables say.

Docker's restart policies can't tell a crash from a bad config. So roles are restarted here, inside their container,
and the container ends only for good, with the role's own exit code.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from distrl.core.errors import ConfigError, Interrupted, RunError
from distrl.gateway import keys
from distrl.launch.children import Child
from distrl.launch.plan import LOOPBACK, REPLAY_PORT, WORKER_PORT, Address, Counts, PlannedRole, plan
from distrl.launch.supervisor import TICK_SECONDS, Supervisor, have_finished
from distrl.system import files
from distrl.system.stop import Ended

RUNS = Path("/runs")
CODE = Path("/work")
SERVICES = ("replay", "train", "collect", "eval", "env", "tensorboard")
_NUMBERED = ("collect", "env")  # The services that have replicas.
_SERVER_FLAG = f"--server=replay:{REPLAY_PORT}"
_CLIENT_PORT = 8100
_TENSORBOARD_PORT = 6006
_STRAGGLER_SECONDS = 60.0
_REFUSAL_SECONDS = 5.0
_TASK_FILE = Path("/tmp/distrl-task")  # Each container has a /tmp of its own.


def say(message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} distrl-service: {message}", file=sys.stderr, flush=True)


def refuse(message: str) -> NoReturn:
    """Ends the container with the exit code of a bad config."""
    say(message)
    sys.exit(2)


def setting(name: str, default: str = "") -> str:
    return os.environ.get(f"DISTRL_{name}") or default


def gin_files() -> list[str]:
    try:
        return shlex.split(setting("GIN")) or ["ppo_cartpole.gin"]
    except ValueError as error:
        refuse(f"DISTRL_GIN is {setting('GIN')!r}: {error}. Separate files with spaces, and quote a name that has any.")


def gin_flags() -> list[str]:
    """Returns the gin flags that every role gets."""
    # Bindings are separated by semicolons, except inside quotes.
    pieces = re.findall(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^;])+""", setting("BINDINGS"))
    # A short run can end before its last collector has started.
    bindings = ["Runtime.linger_seconds = 10", *filter(None, map(str.strip, pieces))]
    if setting("BACKEND"):  # docker/torch.yml has chosen the learner's image for it.
        bindings.append(f"Runtime.backend = {setting('BACKEND')!r}")
    if setting("GPUS"):
        bindings.append(f"Runtime.learner_gpus = {count('GPUS', least=0)}")
    if env_hosts():
        bindings += [f"Runtime.env_hosts = {env_hosts()}", "Runtime.client_listen = 'all'"]
    return [*(f"--gin_file={name}" for name in gin_files()), *(f"--gin_bindings={binding}" for binding in bindings)]


def root_dir() -> Path:
    name = setting("NAME", Path(gin_files()[-1]).stem)
    if "/" in name or name in (".", ".."):
        refuse(f"DISTRL_NAME is {name!r}, but must be a folder's name. DISTRL_RUNS says where that folder goes.")
    return RUNS / name


def count(name: str, least: int = 1) -> int:
    """Returns the whole number in a DISTRL_* variable, or `least` if that is not set."""
    given = setting(name, str(least))
    if not given.isdecimal() or int(given) < least:
        refuse(f"DISTRL_{name} is {given!r}, but must be a whole number, {least} or more.")
    return int(given)


def env_hosts() -> int:
    if count("ENV_HOSTS", least=0) and count("COLLECTORS") > 1:
        refuse("With DISTRL_ENV_HOSTS, one collector acts for all of the envs. Set DISTRL_COLLECTORS=1.")
    return count("ENV_HOSTS", least=0)


def collectors_dir() -> Path:
    return root_dir() / ".collectors"


@contextlib.contextmanager
def holding_a_task(service: str) -> Iterator[None]:
    """Takes a task number for this container: the lowest one whose file in the run's folder it can lock.

    Compose does not tell a replica its number.
    """
    folder = collectors_dir() / ("" if service == "collect" else service)
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for number in itertools.count():
                if files.try_lock(stack.enter_context((folder / str(number)).open("a"))):
                    break
                stack.close()
        except OSError as error:
            number = zlib.crc32(socket.gethostname().encode()) % 10**9
            say(f"cannot lock a file in {folder} ({error.strerror}), so this container's task is {number}.")
        _TASK_FILE.write_text(str(number))
        yield


def task() -> int:
    return int(_TASK_FILE.read_text())


def address_of(role: PlannedRole) -> Address:
    """Returns where a role listens. All shards share one container, and so do all workers."""
    if role.kind == "replay":
        return Address("replay", REPLAY_PORT + role.index)
    if role.kind == "train":
        return Address(LOOPBACK, WORKER_PORT + role.index)
    return Address("collect", _CLIENT_PORT)


def commands(service: str) -> dict[str, list[str]]:
    """Returns the command lines of this container's processes, by name. A learner's is the name in its heartbeats."""
    root = root_dir()
    if service == "tensorboard":
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Otherwise it opens with errors about CUDA.
        return {service: ["tensorboard", f"--logdir={RUNS}", "--host=0.0.0.0", f"--port={_TENSORBOARD_PORT}"]}
    # Compose makes the replicas, so one collector and one env host stand for all, each with this container's task.
    counts = Counts(learners=count("LEARNERS"), shards=count("SHARDS"), workers=count("WORKERS"), env_hosts=1)
    found = {}
    for role in plan(counts, address_of):
        if role.kind != service:
            continue
        folder = None if service == "env" else root
        if service in _NUMBERED:
            role = dataclasses.replace(role, name=service, task=task())
        elif service == "replay":
            role = dataclasses.replace(role, name=str(role.address))
            folder = root / "shards" / str(role.index) if role.index else root
        found[role.name] = [f"distrl-{service}", *role.arguments(folder), *gin_flags()]
    return found


def status() -> dict[str, Any]:
    """Returns the server's status. It lacks `roles` and `outcome` if the server does not answer or has no tables."""
    command = ["distrl", "status", _SERVER_FLAG, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout or "{}")


def probe(service: str) -> NoReturn:
    """Exits with 0 if this container is healthy, and with 1 if not."""
    if service == "tensorboard":
        with socket.socket() as connection:
            sys.exit(bool(connection.connect_ex(("127.0.0.1", _TENSORBOARD_PORT))))
    if service == "train":
        alive = {role["name"] for role in status().get("roles", []) if role["state"] == "alive"}
        missing = [name for name in commands(service) if name not in alive]
        sys.exit(f"The server does not answer, or has no heartbeat from {', '.join(missing)}." if missing else 0)
    name = f"collect-{task()}" if service == "collect" else {"replay": "server"}.get(service, service)
    # Docker reserves exit codes above 1.
    sys.exit(bool(subprocess.call(["distrl", "status", _SERVER_FLAG, f"--probe={name}"])))


def host_user() -> tuple[int, int]:
    """Returns the uid and the gid that the roles run as."""
    given = setting("USER")
    if given:
        match = re.fullmatch(r"(\d+):(\d+)", given)
        if not match:
            refuse(f"DISTRL_USER is {given!r}, but must be UID:GID, such as 1000:1000.")
        return int(match[1]), int(match[2])
    # Compose does not know who runs it, but the mounted folders have that user as their owner.
    owners = (folder.stat() for folder in (RUNS, CODE))
    return next(((owner.st_uid, owner.st_gid) for owner in owners if owner.st_uid), (1000, 1000))


def make_root_dir(uid: int, gid: int) -> None:
    """Makes the run's folder, and gives it to the host's user."""
    # A folder that Docker had to make for the mount is root's, and empty. No other of root's is given away.
    if RUNS.stat().st_uid == 0 and not any(RUNS.iterdir()):
        os.chown(RUNS, uid, gid)
    with contextlib.suppress(FileExistsError):
        root_dir().mkdir()
    if root_dir().lstat().st_uid == 0 and not any(root_dir().iterdir()):
        os.chown(root_dir(), uid, gid, follow_symlinks=False)


def make_key_file(path: Path) -> None:
    """Writes a new key that only this user can read, unless another container has written one first."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, contextlib.suppress(FileExistsError):
        print(keys.new(), file=file, flush=True)
        os.fsync(file.fileno())
        os.link(file.name, path)  # Unlike a rename, this never replaces a file.


def load_key() -> None:
    """Puts the run's key in the environment, since the roles cannot read its file."""
    path = os.environ.get(keys.FILE_VARIABLE)
    try:
        if path and not os.environ.get(keys.VARIABLE) and not Path(path).exists():
            make_key_file(Path(path))
        os.environ[keys.VARIABLE] = keys.current() or ""
    except OSError as error:
        refuse(f"cannot write the run's key to {path}: {error.strerror}. Set {keys.VARIABLE} to one from `distrl key`.")
    except ConfigError as error:
        refuse(str(error))


def end_time(root: Path) -> int | None:
    """Returns when the summary was written, if it says that the run is over."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        if json.loads((root / "summary.json").read_bytes())["status"] in ("finished", "diverged"):
            return (root / "summary.json").stat().st_mtime_ns
    return None


class Refusals:
    """Tells the other containers, through a file, that a role with the env has refused it.

    Only those roles can see that an env is wrong, and the rest would wait for them for ever.
    """

    def __init__(self) -> None:
        self._path = collectors_dir() / "refused"
        self._seen = self._stamp()
        self._due = math.inf

    def report(self) -> None:
        with contextlib.suppress(OSError):
            self._path.touch()

    def check(self) -> None:
        """Raises a little after a report, so that a role that finds the mistake by itself can tell it in full."""
        if self._stamp() != self._seen:
            self._seen = self._stamp()
            self._due = time.monotonic() + _REFUSAL_SECONDS
        if time.monotonic() > self._due:
            self._due = math.inf
            if not any(role["role"] == "collect" and role["state"] == "alive" for role in status().get("roles", [])):
                raise ConfigError(
                    "a collector or its envs have exited with 2, and no other is connected. "
                    "`docker compose logs collect env` has the reason."
                )

    def _stamp(self) -> int | None:
        with contextlib.suppress(OSError):
            return self._path.stat().st_mtime_ns
        return None


class Stragglers:
    """Ends the waits that would last for ever, for roles that were down or cut off as training ended."""

    def __init__(self, leads: list[Child]) -> None:
        self._leads = leads
        self._root = root_dir()
        self._earlier_end = end_time(self._root)
        self._all_running_at = self._training_at = time.monotonic()

    def check(self) -> None:
        """Raises `Ended` once training has been over for a while, since the server will not return."""
        if all(lead.exit_code != 0 for lead in self._leads):
            self._all_running_at = time.monotonic()
        elif time.monotonic() > self._all_running_at + _STRAGGLER_SECONDS:
            self._restart_finished_learners()
            self._all_running_at = time.monotonic()
        if end_time(self._root) in (None, self._earlier_end):
            self._training_at = time.monotonic()
        if time.monotonic() > self._training_at + _STRAGGLER_SECONDS:
            raise Ended("training is over.")

    def _restart_finished_learners(self) -> None:
        """Lets them tell a server that was restarted after they had left. The other learners wait for that."""
        if status().get("outcome", "unknown") is None:
            for learner in self._leads:
                if learner.exit_code == 0:
                    say(f"the server does not know that {learner.name} has finished; starting it again.")
                    learner.start()


def supervise(service: str) -> int:
    """Runs the service's processes until they end for good, and returns the container's exit code."""
    supervisor = Supervisor(say)
    refusals = Refusals()
    supervisor.on_signals()
    supervisor.children = [Child(name, service, command) for name, command in commands(service).items()]
    # The container lasts as long as these do. Further shards end with the first.
    leads = supervisor.children if service == "train" else supervisor.children[:1]
    monitors = [] if service == "tensorboard" else [refusals.check, Stragglers(leads).check]
    if service == "collect" and not env_hosts():  # It has envs of its own, and finds out by itself.
        monitors.remove(refusals.check)
    try:
        supervisor.watch(lambda: have_finished(leads), *monitors, period=2 * TICK_SECONDS)
        return 0
    except Interrupted:
        supervisor.shut_down()
        return next((lead.exit_code for lead in leads if lead.exit_code), 0)
    except RunError as error:
        say(str(error))
        if service in _NUMBERED and isinstance(error, ConfigError):
            refusals.report()
        return error.exit_code
    finally:
        supervisor.shut_down()


def main() -> None:
    """Reads the key as root, becomes the host's user, and then runs or probes the service."""
    arguments = sys.argv[1:]
    if not arguments or arguments[-1] not in SERVICES or arguments[:-1] not in ([], ["--probe"]):
        refuse(f"Usage: distrl-service [--probe] {'|'.join(SERVICES)}")
    service = arguments[-1]
    probing = len(arguments) == 2
    if setting("UNUSED_ENV_IMAGE"):
        refuse(
            "DISTRL_ENV_IMAGE or DISTRL_ENV_BASE_IMAGE is set, but only docker/env.yml and torch.yml use them. "
            "Run: docker compose -f docker-compose.yml -f docker/env.yml up"
        )
    load_key()
    if os.getuid() == 0:
        uid, gid = host_user()
        if not probing:
            with contextlib.suppress(OSError):  # Some shared folders have no owners. A role says if it can't write.
                make_root_dir(uid, gid)
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)
    if probing:
        probe(service)
    with holding_a_task(service) if service in _NUMBERED else contextlib.nullcontext():
        sys.exit(supervise(service))
