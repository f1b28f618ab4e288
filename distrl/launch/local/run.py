"""A run with all four roles as processes on this machine. They are the same ones that run on a cluster."""

import contextlib
import functools
import importlib.util
import json
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from distrl.cli.role_setup import bound_timeout
from distrl.clients.port import takes_other_hosts
from distrl.config import run_settings
from distrl.config.build import RunSettings
from distrl.config.gin.python_objects import advising
from distrl.config.gin.resolve import own_gin_state
from distrl.config.gin.statements import read_statements
from distrl.config.limits import check_processes
from distrl.config.run_settings import PackedSettings, bind, checked
from distrl.core.errors import (
    ConfigError,
    Diverged,
    Hung,
    InAnotherProcess,
    Interrupted,
    NotSaved,
    RunError,
    missing_module,
)
from distrl.core.experiment import Runtime
from distrl.core.settings import name_of
from distrl.engine import python as engine
from distrl.engine.install import check_platform
from distrl.gateway import ports
from distrl.launch import folders
from distrl.launch.callbacks import Callback, Callbacks
from distrl.launch.children import Child, check_num_learners, learner_flags, role_command, with_workers
from distrl.launch.compose.split import Project
from distrl.launch.local.display import Display, open_display
from distrl.launch.local.watchdog import Priorities, Watchdog
from distrl.launch.preloaded import ForkServer, Preloaded, Standby
from distrl.launch.supervisor import TICK_SECONDS, Supervisor, failure
from distrl.population.policies import MAIN
from distrl.replay.reverb.client import Connection
from distrl.saving.records import record_start, write_summary
from distrl.system import files
from distrl.system.env_isolation import folder_kept
from distrl.system.env_progress import EnvWatch
from distrl.system.machine import usable_cores
from distrl.system.stop import Stop
from distrl.trackers.services import SERVICES, Service

_PARTING_SECONDS = 5.0
_UNAVAILABLE = "Define it at the top level of a module, and name it in the config, or for the env with --env."
_DISK_SECONDS, _LEAST_FREE_BYTES = 10.0, 1 << 20


class Shared(NamedTuple):
    """What the runs of a sweep have in common."""

    stop: Stop
    forks: ForkServer


def read_setup(gin_files: Sequence[str], bindings: Sequence[str]) -> RunSettings:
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
    setup: RunSettings,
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
    packed, call = run_settings.pack(setup), folders.call_of(setup)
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
    setup: RunSettings, num_collectors: int, server: str, address: Callable[[str], str]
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
def _claiming(root: Path, setup: RunSettings, call: str) -> Iterator[None]:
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
    supervisor: Supervisor, watchdog: Watchdog, display: Display, root: Path, trackers: "Trackers", call: str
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


_FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 10.0, 20.0
_CRASHES = {128 + number for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)}


class Starter:
    """Starts roles. Each `flags` has a role's own flags by its name, and `ports` the socket of each that listens."""

    def __init__(
        self,
        supervisor: Supervisor,
        handoff: PackedSettings,
        root: Path,
        say: Callable[[str], None],
        ports: dict[str, socket.socket],
        preloaded: Preloaded | None = None,
    ) -> None:
        self._ports, self._preloaded = ports, preloaded
        self._supervisor, self._handoff, self._root, self._say = supervisor, handoff, root, say
        self._files = contextlib.ExitStack()

    def close(self) -> None:
        self._files.close()

    def start_with_env(self, flags: dict[str, list[str]]) -> dict[str, str]:
        """Waits until one has made its envs, and returns the algorithm of each policy that trains."""
        self._start(flags, self._handoff.with_env, None)
        children = self._supervisor.children
        started, word_due = time.monotonic(), _FIRST_WORD_SECONDS
        while True:
            self._supervisor.tend(on_failure=_refuse_first_failure)
            for child in children:
                if child.trained:
                    return child.trained
            if time.monotonic() - started > word_due:
                first = children[0]
                self._say(f"{first.name} is making its envs ({word_due:.0f} s so far). Its log is {first.log}.")
                word_due += _NEXT_WORD_SECONDS
            time.sleep(TICK_SECONDS / 4)

    def start_without_env(self, flags: dict[str, list[str]]) -> None:
        python = engine.ensure(self._say, self._supervisor.tend) if engine.is_needed() else None
        self._start(flags, self._handoff.without_env, python)

    def _start(self, flags: dict[str, list[str]], setup: bytes, python: Path | None) -> None:
        file: IO[bytes] = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.write(setup)
        file.flush()
        for name, own in flags.items():
            role, arguments = name.partition("-")[0], [f"--root_dir={self._root}", *own]
            command: list[str] | engine.Command = role_command(role, *arguments)
            if python:
                words = [f"distrl-{role}", *arguments]
                command = engine.command(python, f"distrl.cli.roles:{role}", words, self._handoff.modules)
            log = self._root / "logs" / f"{name}.log"
            preloaded = self._preloaded if role in ("replay", "train") else None
            self._supervisor.children.append(Child(name, role, command, log, file, preloaded, self._ports.get(name)))


def _refuse_first_failure(child: Child) -> None:
    """Until an env has been made once, there is no reason to think that a second try would do better."""
    if child.exit_code == ConfigError.exit_code and child.error:
        trace = child.error.traceback
        raise ConfigError(child.error.text) from (InAnotherProcess(trace) if trace else None)
    if child.exit_code == RunError.exit_code or child.exit_code in _CRASHES:
        raise failure(child, RunError)


_TRACKER_SECONDS, _WORD_SECONDS = 60.0, 5.0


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
            while time.monotonic() < started + _TRACKER_SECONDS and any(x.exit_code is None for x in self._children):
                if not has_spoken and time.monotonic() > started + _WORD_SECONDS:
                    has_spoken = True
                    say(f"Waiting up to {_TRACKER_SECONDS:g} s for the trackers.")
                time.sleep(0.05)
        finally:
            self.tend(say)
            for child in self._children:
                if child.exit_code != 0:
                    again = shlex.join(["distrl", "track", f"--root_dir={self._root}"])
                    words = f"{child.name} does not have all of this run; see {child.log}. To send the rest: {again}"
                    print(words, file=sys.stderr)  # In a sweep, `say` writes only to the run's log.
                child.close()
