"""Runs all of a run's roles as processes on this machine. They are the same ones that run on a cluster."""

import contextlib
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from distrl.clients.port import takes_other_hosts
from distrl.config import run_settings
from distrl.config.build import RunSettings
from distrl.config.gin.python_objects import advising
from distrl.config.gin.resolve import own_gin_state
from distrl.config.gin.statements import read_statements
from distrl.config.limits import bound_timeout, check_processes
from distrl.config.run_settings import bind, call_digest, checked
from distrl.core.errors import ConfigError, Diverged, Hung, InAnotherProcess, Interrupted, NotSaved, RunError
from distrl.core.experiment import Runtime
from distrl.core.lazy import require_torch
from distrl.core.settings import name_of
from distrl.engine import python as engine
from distrl.engine.python import check_platform
from distrl.gateway import ports
from distrl.launch import folders
from distrl.launch.callbacks import Callback, Callbacks
from distrl.launch.children import Child, Preloaded, role_command
from distrl.launch.compose.split import Project
from distrl.launch.local.display import Display, open_display
from distrl.launch.local.watchdog import Priorities, Watchdog
from distrl.launch.plan import LOOPBACK, Address, Counts, PlannedRole, check_num_learners, plan
from distrl.launch.supervisor import TICK_SECONDS, Say, Supervisor, failure, have_finished, still_running
from distrl.population.policies import MAIN
from distrl.replay.reverb.client import Connection
from distrl.system.env_isolation import folder_kept
from distrl.system.env_progress import EnvWatch
from distrl.system.machine import usable_cores
from distrl.system.stop import Stop
from distrl.system.waits import WaitTimer
from distrl.trackers.services import SERVICES, check_installed

_EXIT_SECONDS = 5.0  # For the other roles, once the learners have finished.
_TRACKER_SECONDS = 60.0
_LEAST_FREE_BYTES = 1 << 20
_DISPLAY_ORDER = ("replay", "train", "eval", "collect", "env")
_CRASH_CODES = {128 + x for x in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)}
_UNAVAILABLE = "Define it at the top level of a module, and name it in the config, or for the env with --env."


class SweepContext(NamedTuple):
    """What the runs of a sweep share."""

    stop: Stop
    preloaded: Preloaded


def read_setup(gin_files: Sequence[str], bindings: Sequence[str]) -> RunSettings:
    """Returns the settings that gin files and bindings give, and leaves the caller's own gin config as it was."""
    statements = read_statements(gin_files, bindings)
    with own_gin_state(), folder_kept(), _interrupting_hung_imports(bound_timeout(statements)), advising(_UNAVAILABLE):
        return bind(checked(statements))


def run_setup(
    setup: RunSettings,
    root: Path,
    num_collectors: int,
    num_learners: int,
    containers: Project | None = None,
    callbacks: Sequence[Callback] = (),
    sweep: SweepContext | None = None,
    preloaded: Preloaded | None = None,
) -> None:
    """Trains, and raises the reason if training does not finish. This process never makes an env.

    With `containers`, the roles that need the engine run there. A run of a `sweep` prints only to its log.
    `preloaded` is for a caller that has started one before it read the config, which saves a little more time.
    """
    runtime = setup.runtime
    counts = _checked_counts(setup, num_collectors, num_learners, in_containers=bool(containers))
    calls = Callbacks(callbacks, setup.experiment, root)
    trackers = _Trackers(runtime, root)
    on_torch = setup.backend == "torch"  # Then the learner runs in this Python, and only the server in the engine.
    if on_torch:
        require_torch()
    if preloaded and (counts.workers > 1 or on_torch or preloaded.is_outdated):
        preloaded.close()
        preloaded = None
    packed = run_settings.pack(setup)
    call = call_digest(setup)
    with contextlib.ExitStack() as stack:
        listeners: dict[str, socket.socket] = {}  # This process holds them, so that a restart finds its port free.

        def hold_port(role: PlannedRole) -> Address:
            is_open = role.kind == "collect" and takes_other_hosts(runtime)
            listeners[role.name] = stack.enter_context(ports.holding(is_open))
            return Address(LOOPBACK, ports.number_of(listeners[role.name]))

        roles = plan(counts, hold_port)
        stack.enter_context(folders.claiming(root, setup, call))
        # A worker that has lost another restarts from its own command line, so workers cannot be preloaded.
        if counts.workers == 1 and sweep:
            preloaded = sweep.preloaded
        elif counts.workers == 1 and not (containers or on_torch) and engine.find():
            preloaded = stack.enter_context(contextlib.closing(preloaded or Preloaded(packed.modules)))
        connection = stack.enter_context(contextlib.closing(Connection(str(roles[0].address))))
        watchdog = Watchdog(setup, connection, [role.name for role in roles if role.kind == "train"])
        display = stack.enter_context(open_display(setup.experiment, root, in_log=bool(sweep)))
        supervisor = Supervisor(display.say, runtime.max_restarts, watchdog.is_forgiven, sweep.stop if sweep else None)
        supervisor.server_is_starting = supervisor.roles_are_starting = True
        if runtime.metrics_sinks:
            supervisor.saving_roles.add("eval")
        stack.enter_context(calls.running(supervisor, display.say))
        stack.callback(trackers.finish, display.say)
        stack.enter_context(folders.recording_the_end(root, watchdog.slowest_counters))
        setup_file = stack.enter_context(_file_with(packed.with_env))
        engine_setup_file = stack.enter_context(_file_with(packed.without_env))
        stack.callback(supervisor.on_signals())
        stack.callback(supervisor.shut_down)

        def start(role: PlannedRole, python: Path | None = None) -> None:
            """Starts a role in `python`, or by default in this one."""
            arguments = role.arguments(root)
            command: list[str] | engine.Command = role_command(role.kind, *arguments)
            if python:
                argv = [f"distrl-{role.kind}", *arguments]
                command = engine.command(python, f"distrl.cli.roles:{role.kind}", argv, packed.modules)
            log = root / "logs" / f"{role.name}.log"
            file = setup_file if role.has_env else engine_setup_file
            forks = None if on_torch and role.kind == "train" else preloaded
            supervisor.children.append(Child(role.name, role.kind, command, log, file, forks, listeners.get(role.name)))

        try:
            # The roles with the env go first, so that a wrong env is reported before anything slow.
            for role in roles:
                if role.has_env:
                    start(role)
            trained = _wait_for_envs(supervisor) if supervisor.children else {MAIN: name_of(setup.experiment.algorithm)}
            check_num_learners(num_learners, trained)
            for role in roles:
                if not (role.has_env or role.needs_engine(setup.backend)):
                    start(role)
            if containers:
                stack.enter_context(
                    containers.running(supervisor, listeners["replay"], 0 if on_torch else num_learners)
                )
            else:
                python = engine.ensure(display.say, supervisor.check_children) if engine.is_needed() else None
                for role in roles:
                    if role.needs_engine(setup.backend):
                        start(role, python)
            display.announce(trained, connection.address)
            calls.connect(connection, trained)
            trackers.start()
            _watch_training(supervisor, watchdog, display, trackers, root, call)
        except Interrupted:
            _shut_down_saved(supervisor)
            raise
        _shut_down_saved(supervisor)


def _checked_counts(setup: RunSettings, num_collectors: int, num_learners: int, in_containers: bool) -> Counts:
    """Returns the run's counts, unless this machine cannot start such a run."""
    for name, count in {"num_collectors": num_collectors, "num_learners": num_learners}.items():
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"{name} is {count!r}, but must be a whole number, 1 or more.")
    runtime = setup.runtime
    check_processes(num_collectors * (1 + runtime.env_hosts))
    if not in_containers and engine.is_needed() and not engine.find():
        check_platform()
    if in_containers and runtime.learner_workers > 1 and setup.backend == "tensorflow":
        raise ConfigError(
            "launch/split.py starts no workers. Leave Runtime.learner_workers at 1, or use Compose alone."
        )
    return Counts(
        collectors=0 if setup.experiment.is_offline else num_collectors,
        learners=num_learners,
        workers=runtime.learner_workers,
        env_hosts=runtime.env_hosts,
        has_eval=setup.experiment.has_eval,
    )


def _file_with(data: bytes) -> IO[bytes]:
    """Returns a file without a name, which only the processes that are given its descriptor can read."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.flush()
    return file


def _wait_for_envs(supervisor: Supervisor) -> dict[str, str]:
    """Waits until a role has made its envs, and returns the algorithm of each policy that trains."""
    first = supervisor.children[0]
    timer = WaitTimer(first=10.0, every=20.0)

    def trained() -> dict[str, str]:
        return next((child.trained for child in supervisor.children if child.trained), {})

    def explain_wait() -> None:
        if timer.is_due():
            supervisor.say(f"{first.name} is making its envs ({timer.seconds:.0f} s so far). Its log is {first.log}.")

    supervisor.watch(trained, explain_wait, on_failure=_raise_first_failure, period=TICK_SECONDS / 4)
    return trained()


def _raise_first_failure(child: Child) -> None:
    """Ends the run, since until an env has been made once there is no reason to expect more of a second try."""
    if child.exit_code == ConfigError.exit_code and child.error:
        trace = child.error.traceback
        raise ConfigError(child.error.text) from (InAnotherProcess(trace) if trace else None)
    if child.exit_code == RunError.exit_code or child.exit_code in _CRASH_CODES:
        raise failure(child, RunError)


def _watch_training(
    supervisor: Supervisor, watchdog: Watchdog, display: Display, trackers: "_Trackers", root: Path, call: str
) -> None:
    """Supervises the roles and shows their progress, until every learner has finished."""
    children = supervisor.children
    children.sort(key=lambda child: _DISPLAY_ORDER.index(child.role))
    server = children[0]
    learners = [child for child in children if child.role == "train"]
    priorities = Priorities(children, usable_cores())
    disk_timer = WaitTimer(first=0.0, every=10.0)

    def monitor() -> None:
        priorities.apply()
        watchdog.check(children, display.say)
        supervisor.server_is_starting = watchdog.is_starting(server)
        supervisor.roles_are_starting = watchdog.are_starting(children)
        trackers.pass_on_warnings(display.say)
        if watchdog.all_have_begun:
            record_start()
        if disk_timer.is_due():
            _warn_of_full_disk(root, display.say)
        display.show(watchdog.status, [(child.name, watchdog.state_of(child)) for child in children])

    with folders.recording_the_start(root, call) as record_start:
        supervisor.watch(lambda: have_finished(learners), monitor)
    supervisor.wait_for_exits(children, _EXIT_SECONDS)


def _warn_of_full_disk(root: Path, say: Say) -> None:
    """Warns on the roles' behalf, since on a full disk their own warnings may not get through."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(root).free < _LEAST_FREE_BYTES:
            say(f"The disk of {root} is full, so nothing is being saved. Free some space.")


def _shut_down_saved(supervisor: Supervisor) -> None:
    """Ends the roles, and raises if one diverged or could not save as it ended."""
    supervisor.shut_down()
    for kind, code, roles in (
        (Diverged, Diverged.exit_code, ("train",)),
        (NotSaved, NotSaved.supervised_exit_code, ("train", "collect", "eval")),  # The last two may be recording.
        (RunError, RunError.exit_code, ("train",)),
    ):
        for child in supervisor.children:
            if child.role in roles and child.restart_at is None and child.exit_code == code:
                raise failure(child, kind)


@contextlib.contextmanager
def _interrupting_hung_imports(timeout: float) -> Iterator[None]:
    """Raises `Hung` in an import that outlasts `timeout`. Only a signal can get the main thread out of one."""
    is_main = threading.current_thread() is threading.main_thread()
    hung: list[Hung] = []

    def give_up(error: Hung) -> None:
        hung.append(error)
        if is_main:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    def interrupt(*_: object) -> None:
        if hung:
            raise hung[0] from InAnotherProcess(hung[0].stack)

    with contextlib.ExitStack() as stack:
        if is_main:
            previous = signal.signal(signal.SIGUSR2, interrupt)
            stack.callback(signal.signal, signal.SIGUSR2, previous)
        stack.enter_context(EnvWatch(timeout, give_up).running())
        yield


class _Trackers:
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
