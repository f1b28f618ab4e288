"""A run with all four roles as processes on this machine. They are the same ones that run on a cluster."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from distrl.config import handoff
from distrl.config.bindings import own_gin_state
from distrl.config.gin_config import bind, checked
from distrl.config.gin_files import read_statements
from distrl.config.limits import check_processes
from distrl.config.python_objects import advising
from distrl.config.setup import Setup
from distrl.core import files
from distrl.core.errors import ConfigError, Diverged, Hung, InAnotherProcess, Interrupted, NotSaved, RunError
from distrl.core.machine import usable_cores
from distrl.core.settings import name_of
from distrl.core.stop import Stop
from distrl.core.tenancy import folder_kept
from distrl.engine import python as engine
from distrl.engine.install import check_platform
from distrl.gateway import ports
from distrl.launch import folders
from distrl.launch.callbacks import Callback, Callbacks
from distrl.launch.children import Child, check_num_learners, learner_flags, with_workers
from distrl.launch.containers import Project
from distrl.launch.preloaded import ForkServer, Preloaded, Standby
from distrl.launch.priority import Priorities
from distrl.launch.progress import Display, open_display
from distrl.launch.roles import Starter
from distrl.launch.supervisor import TICK_SECONDS, Supervisor, failure
from distrl.launch.trackers import Trackers
from distrl.launch.watchdog import Watchdog
from distrl.monitoring.env_watch import EnvWatch, bound_timeout
from distrl.outside.port import takes_other_hosts
from distrl.population.lineups import MAIN
from distrl.replay.reverb.client import Connection
from distrl.saving.record import record_start
from distrl.saving.summary import write_summary

_PARTING_SECONDS = 5.0
_UNAVAILABLE = "Define it at the top level of a module, and name it in the config, or for the env with --env."
_DISK_SECONDS, _LEAST_FREE_BYTES = 10.0, 1 << 20


class Shared(NamedTuple):
    """What the runs of a sweep have in common."""

    stop: Stop
    forks: ForkServer


def read_setup(gin_files: Sequence[str], bindings: Sequence[str]) -> Setup:
    statements = read_statements(gin_files, bindings)
    with own_gin_state(), folder_kept(), _watching_imports(bound_timeout(statements)), advising(_UNAVAILABLE):
        return bind(checked(statements))


@contextlib.contextmanager
def _watching_imports(timeout: float) -> Iterator[None]:
    """Only a signal can get the main thread out of an import that hangs."""
    is_main, hung = threading.current_thread() is threading.main_thread(), []

    def give_up(error: Hung) -> None:
        hung.append(error)
        if is_main:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    def interrupt(*_: object) -> None:
        if hung:
            raise hung[0] from InAnotherProcess(hung[0].stack)

    with contextlib.ExitStack() as stack:
        if is_main:
            stack.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, interrupt))
        stack.enter_context(EnvWatch(timeout, give_up).running())
        yield


def run_setup(
    setup: Setup,
    root: Path,
    num_collectors: int,
    num_learners: int,
    containers: Project | None = None,
    callbacks: Sequence[Callback] = (),
    sweep: Shared | None = None,
    standby: Standby | None = None,
) -> None:
    """Returns if training finishes, and raises the reason if it does not. This process never makes an env.

    With `containers`, the server and the learners run there. A run of a `sweep` keeps its words to its log.
    A `standby` from before the config was read saves a little more time.
    """
    for name, count in {"num_collectors": num_collectors, "num_learners": num_learners}.items():
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"{name} is {count!r}, but must be a whole number, 1 or more.")
    calls, trackers = Callbacks(callbacks, setup.experiment, root), Trackers(setup.runtime, root)
    check_processes(num_collectors * (1 + setup.runtime.env_hosts))
    if not containers and engine.is_needed() and not engine.find():
        check_platform()
    workers = setup.runtime.learner_workers
    if standby and (workers > 1 or standby.is_outdated):
        standby.close()
        standby = None
    if containers and workers > 1:
        raise ConfigError(
            "launch/split.py starts no workers. Leave Runtime.learner_workers at 1, or use Compose alone."
        )
    packed, call = handoff.pack(setup), folders.call_of(setup)
    with contextlib.ExitStack() as stack:
        held: dict[str, socket.socket] = {}  # By role. This process keeps them, so that a restart finds each free.

        def address(name: str) -> str:
            is_open = name.startswith("collect") and takes_other_hosts(setup.runtime)
            held[name] = stack.enter_context(ports.holding(is_open))
            return f"127.0.0.1:{ports.number_of(held[name])}"

        server, learners = address("replay"), with_workers(learner_flags(num_learners), workers, address)
        with_env = _roles_with_env(setup, num_collectors, server, address)
        without_env = {"replay": [f"--port={ports.number_of(held['replay'])}"]}
        without_env |= {name: [f"--server={server}", *share] for name, share in learners.items()}
        stack.enter_context(_claiming(root, setup, call))
        # A worker that has lost another starts again from its own command line, so it cannot be preloaded.
        preloaded: Preloaded | None = sweep.forks if sweep and workers == 1 else None
        if workers == 1 and not sweep and not containers and engine.find():
            preloaded = stack.enter_context(contextlib.closing(standby or Standby(packed.modules)))
        connection = stack.enter_context(contextlib.closing(Connection(server)))
        watchdog = Watchdog(setup, connection, learners)
        display = stack.enter_context(open_display(setup.experiment, root, in_log=bool(sweep)))
        supervisor = Supervisor(
            display.say, setup.runtime.max_restarts, watchdog.is_forgiven, sweep.stop if sweep else None
        )
        supervisor.server_is_starting = supervisor.roles_are_starting = True
        if setup.runtime.metrics_sinks:
            supervisor.saving_roles.add("eval")
        stack.enter_context(calls.running(supervisor, display.say))
        stack.callback(trackers.finish, display.say)
        stack.enter_context(_recording_the_end(root, watchdog))
        starter = Starter(supervisor, packed, root, display.say, held, preloaded)
        stack.callback(starter.close)
        stack.callback(supervisor.on_signals())
        stack.callback(supervisor.shut_down)
        try:
            trained = starter.start_with_env(with_env) if with_env else {MAIN: name_of(setup.experiment.algorithm)}
            check_num_learners(num_learners, trained)
            if containers:
                stack.enter_context(containers.running(supervisor, display.say, held["replay"], learners))
            else:
                starter.start_without_env(without_env)
            display.announce(trained, connection.address)
            calls.connect(connection, trained)
            trackers.start()
            _watch(supervisor, watchdog, display, root, trackers, call)
        except Interrupted:
            supervisor.shut_down()
            _check_saved(supervisor.children)
            raise
        supervisor.shut_down()
        _check_saved(supervisor.children)


def _roles_with_env(
    setup: Setup, num_collectors: int, server: str, address: Callable[[str], str]
) -> dict[str, list[str]]:
    """Returns the flags of the roles that make envs, by name. `address` chooses a port for a collector's env hosts."""
    tasks = range(0 if setup.experiment.is_offline else num_collectors)
    roles = {f"collect-{task}": [f"--server={server}", f"--task={task}"] for task in tasks}
    if hosts_each := setup.runtime.env_hosts:
        collectors = {name: address(name) for name in roles}
        for name, own in collectors.items():
            roles[name].append(f"--client_port={own.rpartition(':')[2]}")
        listed = f"--collector={','.join(collectors.values())}"
        roles = {f"env-{task}": [listed, f"--task={task}"] for task in range(hosts_each * len(tasks))} | roles
    return roles | ({"eval": [f"--server={server}"]} if setup.experiment.has_eval else {})


@contextlib.contextmanager
def _claiming(root: Path, setup: Setup, call: str) -> Iterator[None]:
    """A mistake that shows before the server has started leaves no new folder behind."""
    new, logs = [folder for folder in (root, *root.parents) if not os.path.lexists(folder)], root / "logs"
    with files.exclusive(root, "run"):
        try:
            files.write_text(logs / "launch.gin", setup.config.text())
            if not folders.is_marked(root):
                folders.mark(root, call)
        except OSError as error:
            raise ConfigError(f"Cannot write to {logs}: {error.strerror}. Choose another --root_dir.") from None
        try:
            yield
        except ConfigError:
            if new and not (logs / "replay.log").exists():
                shutil.rmtree(root, ignore_errors=True)
                with contextlib.suppress(OSError):  # Another run may have come to live there.
                    for parent in new[1:]:
                        parent.rmdir()
            raise


def _watch(
    supervisor: Supervisor, watchdog: Watchdog, display: Display, root: Path, trackers: Trackers, call: str
) -> None:
    children, disk_checked_at = supervisor.children, 0.0
    children.sort(key=lambda child: ("replay", "train", "eval", "collect", "env").index(child.role))
    priorities = Priorities(children, usable_cores())
    with _recording_the_start(root, call) as record_once:
        while any(child.exit_code != 0 for child in children if child.role == "train"):
            priorities.tend()
            watchdog.look(children, display.say)
            supervisor.server_is_starting = watchdog.is_starting(children[0])
            supervisor.roles_are_starting = watchdog.are_starting(children)
            supervisor.tend()
            trackers.tend(display.say)
            if watchdog.all_have_begun:
                record_once()
            if time.monotonic() > disk_checked_at + _DISK_SECONDS:
                disk_checked_at = time.monotonic()
                _check_disk(root, display)
            display.show(watchdog.status, [(child.name, watchdog.trouble(child)) for child in children])
            time.sleep(TICK_SECONDS)
    supervisor.wait_for_exits(children, _PARTING_SECONDS)


@contextlib.contextmanager
def _recording_the_start(root: Path, call: str) -> Iterator[Callable[[], None]]:
    """When it is called, or else at the end. A start that a role refuses leaves no record."""

    @functools.cache
    def record_once() -> None:
        record_start(root, "launcher")
        with contextlib.suppress(OSError):  # The first save will say so.
            folders.mark(root, call)

    try:
        yield record_once
    except RunError as error:
        if not isinstance(error, ConfigError):
            record_once()
        raise
    record_once()


def _check_disk(root: Path, display: Display) -> None:
    """On a full disk the roles' own warnings may not get through."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(root).free < _LEAST_FREE_BYTES:
            display.say(f"The disk of {root} is full, so nothing is being saved. Free some space.")


def _check_saved(children: Sequence[Child]) -> None:
    for code, kind in ((Diverged.exit_code, Diverged), (NotSaved.supervised_exit_code, NotSaved), (1, RunError)):
        roles = ("train", "collect", "eval") if kind is NotSaved else ("train",)  # The others may be recording.
        for child in children:
            if child.role in roles and child.restart_at is None and child.exit_code == code:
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
            if has_trained and summary.get("status") == "untrained":
                status = "untrained"
            with contextlib.suppress(OSError):
                write_summary(root, {"return_mean": None, "fresh_return_mean": None} | summary | {"status": status})
        raise
