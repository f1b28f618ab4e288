"""A run with all four roles as processes on this machine. They are the same ones that run on a cluster."""

import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from distrl.config import handoff
from distrl.config.bindings import own_gin_state
from distrl.config.gin_config import make_run_spec, read_config
from distrl.config.run_spec import RunSpec
from distrl.config.setup import Setup, build_run_spec
from distrl.core import files
from distrl.core.errors import ConfigError, Diverged, Interrupted, RunError
from distrl.launch.children import Child, check_num_learners, learner_flags, role_command
from distrl.launch.progress import Display, open_display
from distrl.launch.supervisor import TICK_SECONDS, Supervisor, failure
from distrl.launch.watchdog import Watchdog
from distrl.replay.client.connection import Connection
from distrl.replay.server import claim_port
from distrl.saving.summary import write_summary

_PARTING_SECONDS = 5.0
_DISK_SECONDS, _LEAST_FREE_BYTES = 10.0, 1 << 20


def run_config(
    gin_files: Sequence[str], bindings: Sequence[str], root: Path, num_collectors: int, num_learners: int
) -> None:
    """Returns if training finishes, and raises the reason if it does not."""
    with own_gin_state():
        run_spec = make_run_spec(read_config(gin_files, bindings))
    _run(run_spec, None, root, num_collectors, num_learners)


def run_setup(setup: Setup, root: Path, num_collectors: int, num_learners: int) -> None:
    """As `run_config`, for settings from Python."""
    with tempfile.TemporaryFile() as file:
        file.write(handoff.pack(setup))  # First, since making the env may leave something that cannot be sent.
        file.flush()
        with own_gin_state():
            run_spec = build_run_spec(setup)
        _run(run_spec, file, root, num_collectors, num_learners)


def _run(run_spec: RunSpec, setup: IO[bytes] | None, root: Path, num_collectors: int, num_learners: int) -> None:
    for name, count in {"num_collectors": num_collectors, "num_learners": num_learners}.items():
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"{name} is {count!r}, but must be a whole number, 1 or more.")
    check_num_learners(num_learners, run_spec.trained)
    port, learners = claim_port(), learner_flags(num_learners)
    with files.exclusive(root, "run"), contextlib.closing(Connection(f"127.0.0.1:{port}")) as connection:
        watchdog, server = Watchdog(run_spec, connection, learners), f"--server={connection.address}"
        flags = {"replay": [f"--port={port}"]}
        flags |= {name: [server, *share] for name, share in learners.items()} | {"eval": [server]}
        flags |= {f"collect-{task}": [server, f"--task={task}"] for task in range(num_collectors)}
        with _recording_the_end(root, watchdog), open_display(run_spec, root, connection.address) as display:
            supervisor = Supervisor(display.say, run_spec.runtime.max_restarts, watchdog.is_forgiven)
            restore_signals = supervisor.on_signals()
            try:
                _start(supervisor, run_spec, setup, root, flags)
                _watch(supervisor, watchdog, display, root)
            except Interrupted:
                supervisor.shut_down()
                _check_saved(supervisor.children)
                raise
            finally:
                supervisor.shut_down()
                restore_signals()


def _start(
    supervisor: Supervisor, run_spec: RunSpec, setup: IO[bytes] | None, root: Path, flags: dict[str, list[str]]
) -> None:
    # The roles read a copy, so that editing a gin file cannot split a run when one of them restarts.
    logs = root / "logs"
    try:
        files.write_text(logs / "launch.gin", run_spec.config.text())
    except OSError as error:
        raise ConfigError(f"Cannot write to {logs}: {error.strerror}. Choose another --root_dir.") from None
    for name, arguments in flags.items():
        role = name.partition("-")[0]
        command = role_command(role, f"--gin_file={logs / 'launch.gin'}", f"--root_dir={root}", *arguments)
        supervisor.children.append(Child(name, role, command, logs / f"{name}.log", setup))


def _watch(supervisor: Supervisor, watchdog: Watchdog, display: Display, root: Path) -> None:
    children, disk_checked_at = supervisor.children, 0.0
    while any(child.exit_code != 0 for child in children if child.role == "train"):
        watchdog.look(children, display.say)
        supervisor.server_is_starting = watchdog.is_starting(children[0])
        supervisor.tend()
        if time.monotonic() > disk_checked_at + _DISK_SECONDS:
            disk_checked_at = time.monotonic()
            _check_disk(root, display)
        display.show(watchdog.status, [(child.name, watchdog.trouble(child)) for child in children])
        time.sleep(TICK_SECONDS)
    supervisor.wait_for_exits(children, _PARTING_SECONDS)


def _check_disk(root: Path, display: Display) -> None:
    """On a full disk the roles' own warnings may not get through."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(root).free < _LEAST_FREE_BYTES:
            display.say(f"The disk of {root} is full, so nothing is being saved. Free some space.")


def _check_saved(children: Sequence[Child]) -> None:
    for kind in (Diverged, RunError):
        for child in children:
            if child.role == "train" and child.restart_at is None and child.exit_code == kind.exit_code:
                raise failure(child, kind)


@contextlib.contextmanager
def _recording_the_end(root: Path, watchdog: Watchdog) -> Iterator[None]:
    """Makes `summary.json` tell how the run ended, which the learners may not know or have lived to write."""
    path, started = root / "summary.json", time.time()
    try:
        yield
    except RunError as error:
        has_trained = path.exists() and path.stat().st_mtime >= started
        if has_trained or not isinstance(error, ConfigError):
            known = watchdog.slowest | {"seconds": time.time() - started}
            summary = json.loads(path.read_text()) if path.exists() else known
            status = {Interrupted: "interrupted", Diverged: "diverged"}.get(type(error), "failed")
            with contextlib.suppress(OSError):
                write_summary(root, {"return_mean": None} | summary | {"status": status})
        raise
