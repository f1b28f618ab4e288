"""`distrl-service [--probe] SERVICE`: runs or probes one service of docker-compose.yml, as DISTRL_* variables say.

Docker's restart policies can't tell a crash from a bad config. So roles are restarted here, inside their container,
and the container ends only for good, with the role's own exit code.
"""

import contextlib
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
from distrl.launch.children import Child, learner_flags, with_workers
from distrl.launch.supervisor import TICK_SECONDS, Supervisor
from distrl.system import files

RUNS, CODE = Path("/runs"), Path("/work")
SERVICES = ("replay", "train", "collect", "eval", "env", "tensorboard")
_NUMBERED = ("collect", "env")
_FIRST_PORT, _CLIENT_PORT, _FIRST_WORKER_PORT, _TENSORBOARD_PORT = 8008, 8100, 8200, 6006
_STRAGGLER_SECONDS, _REFUSAL_SECONDS = 60.0, 5.0
_TASK_FILE = Path("/tmp/distrl-task")  # Each container has a /tmp of its own.


def say(message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} distrl-service: {message}", file=sys.stderr, flush=True)


def refuse(message: str) -> NoReturn:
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
    pieces = re.findall(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^;])+""", setting("BINDINGS"))
    # A short run can end before its last collector has started.
    bindings = ["Runtime.linger_seconds = 10", *filter(None, map(str.strip, pieces))]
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
    given = setting(name, str(least))
    if not given.isdecimal() or int(given) < least:
        refuse(f"DISTRL_{name} is {given!r}, but must be a whole number, {least} or more.")
    return int(given)


def env_hosts() -> int:
    if count("ENV_HOSTS", least=0) and count("COLLECTORS") > 1:
        refuse("With DISTRL_ENV_HOSTS, one collector acts for all of the envs. Set DISTRL_COLLECTORS=1.")
    return count("ENV_HOSTS", least=0)


def ports() -> range:
    return range(_FIRST_PORT, _FIRST_PORT + count("SHARDS"))


def collectors_dir() -> Path:
    return root_dir() / ".collectors"


@contextlib.contextmanager
def holding_a_task(service: str) -> Iterator[None]:
    """Compose doesn't tell a replica its number, so each locks the lowest one that is free in the run's folder."""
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


def commands(service: str) -> dict[str, list[str]]:
    """The service's processes by name. A learner's is the one in its heartbeats."""
    root = root_dir()
    if service == "tensorboard":
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Otherwise it opens with errors about CUDA.
        return {service: ["tensorboard", f"--logdir={RUNS}", "--host=0.0.0.0", f"--port={_TENSORBOARD_PORT}"]}
    if service == "replay":
        roots = [root / "shards" / str(index) if index else root for index in range(len(ports()))]
        return {
            f"replay:{port}": ["distrl-replay", "--listen=all", f"--port={port}", f"--root_dir={folder}", *gin_flags()]
            for port, folder in zip(ports(), roots, strict=True)
        }
    if service == "env":
        return {service: ["distrl-env", f"--collector=collect:{_CLIENT_PORT}", f"--task={task()}", *gin_flags()]}
    server = ",".join(f"replay:{port}" for port in ports())
    command = [f"distrl-{service}", f"--server={server}", f"--root_dir={root}"]
    command += [f"--task={task()}", f"--client_port={_CLIENT_PORT}"] if service == "collect" else []
    shares: dict[str, list[str]] = {service: []}
    if service == "train":
        free = itertools.count(_FIRST_WORKER_PORT)
        shares = with_workers(learner_flags(count("LEARNERS")), count("WORKERS"), lambda _: f"127.0.0.1:{next(free)}")
    return {name: [*command, *share, *gin_flags()] for name, share in shares.items()}


def status() -> dict[str, Any]:
    """Without `roles` and `outcome` if the server does not answer, or has no tables yet."""
    command = ["distrl", "status", f"--server=replay:{_FIRST_PORT}", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout or "{}")


def probe(service: str) -> NoReturn:
    if service == "tensorboard":
        with socket.socket() as connection:
            sys.exit(bool(connection.connect_ex(("127.0.0.1", _TENSORBOARD_PORT))))
    if service == "train":
        alive = {role["name"] for role in status().get("roles", []) if role["state"] == "alive"}
        missing = [name for name in commands(service) if name not in alive]
        sys.exit(f"The server does not answer, or has no heartbeat from {', '.join(missing)}." if missing else 0)
    name = f"collect-{task()}" if service == "collect" else {"replay": "server"}.get(service, service)
    # Docker reserves exit codes above 1.
    sys.exit(bool(subprocess.call(["distrl", "status", f"--server=replay:{_FIRST_PORT}", f"--probe={name}"])))


def host_user() -> tuple[int, int]:
    """Compose doesn't know who runs it, but the mounted folders do."""
    given = setting("USER")
    if given:
        match = re.fullmatch(r"(\d+):(\d+)", given)
        if not match:
            refuse(f"DISTRL_USER is {given!r}, but must be UID:GID, such as 1000:1000.")
        return int(match[1]), int(match[2])
    owners = (folder.stat() for folder in (RUNS, CODE))
    return next(((owner.st_uid, owner.st_gid) for owner in owners if owner.st_uid), (1000, 1000))


def make_root_dir(uid: int, gid: int) -> None:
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


def ending(root: Path) -> int | None:
    """When the summary of a run that is over was written."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        if json.loads((root / "summary.json").read_bytes())["status"] in ("finished", "diverged"):
            return (root / "summary.json").stat().st_mtime_ns
    return None


class Refusals:
    """Only roles with the env can tell that it is wrong. Without word from them, the rest would wait for ever."""

    def __init__(self) -> None:
        self._path = collectors_dir() / "refused"
        self._seen, self._due = self._stamp(), math.inf

    def report(self) -> None:
        with contextlib.suppress(OSError):
            self._path.touch()

    def check(self) -> None:
        """It waits a little, so that a role that finds the mistake by itself can tell it in full."""
        if self._stamp() != self._seen:
            self._seen, self._due = self._stamp(), time.monotonic() + _REFUSAL_SECONDS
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


def recall(learners: list[Child]) -> None:
    """A server that is restarted at the very end never hears from learners that have left, so the rest would wait."""
    if status().get("outcome", "unknown") is None:
        for learner in learners:
            if learner.exit_code == 0:
                say(f"the server does not know that {learner.name} has finished; starting it again.")
                learner.start()


def supervise(service: str) -> int:
    """Returns the container's exit code."""
    supervisor, refusals = Supervisor(say), Refusals()
    supervisor.on_signals()
    supervisor.children = [Child(name, service, command) for name, command in commands(service).items()]
    leads = supervisor.children[: None if service == "train" else 1]  # Further shards last as long as the first.
    try:
        wait_for_the_end(supervisor, leads, refusals)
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


def wait_for_the_end(supervisor: Supervisor, leads: list[Child], refusals: Refusals) -> None:
    root = root_dir()
    earlier = ending(root)
    running_at = together_at = time.monotonic()
    while any(lead.exit_code != 0 for lead in leads):
        supervisor.tend()
        if leads[0].role not in ("collect", "tensorboard") or (leads[0].role == "collect" and env_hosts()):
            refusals.check()
        if all(lead.exit_code != 0 for lead in leads):
            together_at = time.monotonic()
        elif time.monotonic() > together_at + _STRAGGLER_SECONDS:
            recall(leads)
            together_at = time.monotonic()
        if leads[0].role == "tensorboard" or ending(root) in (None, earlier):
            running_at = time.monotonic()
        # A role that was down or cut off at the end would otherwise wait for a server that never returns.
        if time.monotonic() > running_at + _STRAGGLER_SECONDS:
            say("training is over.")
            return
        time.sleep(2 * TICK_SECONDS)


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[-1] not in SERVICES or arguments[:-1] not in ([], ["--probe"]):
        refuse(f"Usage: distrl-service [--probe] {'|'.join(SERVICES)}")
    service, probing = arguments[-1], len(arguments) == 2
    if setting("UNUSED_ENV_IMAGE"):
        refuse(
            "DISTRL_ENV_IMAGE or DISTRL_ENV_BASE_IMAGE is set, but only docker/env.yml uses them. "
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
