"""Runs all of a run's roles as processes on this machine. They are the same ones that run on a cluster."""

import contextlib
import shutil
import signal
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from distrl.clients.port import takes_other_hosts
from distrl.config import run_settings
from distrl.config.build import RunSettings
from distrl.config.limits import check_processes
from distrl.config.run_settings import call_digest
from distrl.core.errors import ConfigError, Diverged, InAnotherProcess, Interrupted, NotSaved, RunError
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
from distrl.launch.local.growth import Growth
from distrl.launch.local.watchdog import Priorities, Watchdog
from distrl.launch.plan import (
    LOOPBACK,
    Address,
    Counts,
    NumCollectors,
    PlannedRole,
    another_collector,
    check_num_learners,
    plan,
)
from distrl.launch.supervisor import TICK_SECONDS, Say, Supervisor, failure, have_finished
from distrl.launch.trackers import Trackers
from distrl.population.policies import MAIN
from distrl.replay.reverb.client import Connection
from distrl.roles.repeatable import NOT_REPEATED
from distrl.system.machine import usable_cores
from distrl.system.stop import Stop
from distrl.system.waits import WaitTimer

_EXIT_SECONDS = 5.0  # For the other roles, once the learners have finished.
_LEAST_FREE_BYTES = 1 << 20
_DISPLAY_ORDER = ("replay", "train", "eval", "collect", "env")
_CRASH_CODES = {128 + x for x in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)}


def run_processes(
    setup: RunSettings,
    root: Path,
    num_collectors: NumCollectors,
    num_learners: int,
    containers: Project | None = None,
    callbacks: Sequence[Callback] = (),
    sweep: Stop | None = None,
    preloaded: Preloaded | None = None,
) -> None:
    """Trains, and raises the reason if training does not finish. This process never makes an env.

    With `containers`, the roles that need the engine run there. The rest is as for `start.run_setup`.
    """
    runtime = setup.runtime
    grows = num_collectors == "auto" and not setup.experiment.is_offline
    counts = _checked_counts(
        setup, 1 if num_collectors == "auto" else num_collectors, num_learners, in_containers=bool(containers)
    )
    counts = counts._replace(has_callbacks=bool(callbacks))
    calls = Callbacks(callbacks, setup.experiment, root)
    trackers = Trackers(runtime, root)
    on_torch = setup.backend == "torch"  # Then the learner runs in this Python, and only the server in the engine.
    if on_torch:
        require_torch()
    if preloaded and not sweep and (counts.workers > 1 or on_torch or preloaded.is_outdated):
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
        if counts.workers > 1:
            preloaded = None
        elif not (sweep or containers or on_torch) and engine.find():
            preloaded = stack.enter_context(contextlib.closing(preloaded or Preloaded(packed.modules)))
        connection = stack.enter_context(contextlib.closing(Connection(str(roles[0].address))))
        watchdog = Watchdog(setup, connection, [role.name for role in roles if role.kind == "train"])
        display = stack.enter_context(open_display(setup.experiment, root, in_log=bool(sweep)))
        supervisor = supervisor_for(runtime, display.say, watchdog, sweep)
        stack.enter_context(calls.running(supervisor, display.say, connection if runtime.repeatable else None))
        stack.callback(trackers.finish, display.say)
        stack.enter_context(folders.recording_the_end(root, watchdog.slowest_counters))
        setup_file = stack.enter_context(file_with(packed.with_env))
        engine_setup_file = stack.enter_context(file_with(packed.without_env))
        stack.callback(supervisor.on_signals())
        stack.callback(supervisor.shut_down)

        def child_for(role: PlannedRole, python: Path | None = None) -> Child:
            """Starts a role in `python`, or by default in this one."""
            arguments = role.arguments(root)
            command: list[str] | engine.Command = role_command(role.kind, *arguments)
            if python:
                argv = [f"distrl-{role.kind}", *arguments]
                command = engine.command(python, f"distrl.cli.roles:{role.kind}", argv, packed.modules)
            log = root / "logs" / f"{role.name}.log"
            file = setup_file if role.has_env else engine_setup_file
            forks = None if on_torch and role.kind == "train" else preloaded
            return Child(role.name, role.kind, command, log, file, forks, listeners.get(role.name))

        def start(role: PlannedRole, python: Path | None = None) -> None:
            supervisor.children.append(child_for(role, python))

        growth = None
        if grows:
            first = next(role for role in roles if role.kind == "collect")
            growth = Growth(supervisor, lambda task: child_for(another_collector(first, task)), root)
            stack.callback(growth.close)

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
            watch_training(supervisor, watchdog, display, trackers, root, call, growth)
        except Interrupted:
            shut_down_saved(supervisor)
            raise
        shut_down_saved(supervisor)


def supervisor_for(runtime: Runtime, say: Say, watchdog: Watchdog, outer: Stop | None) -> Supervisor:
    """Returns the supervisor of a run whose roles have yet to start."""
    supervisor = Supervisor(say, runtime.max_restarts, watchdog.is_forgiven, outer)
    supervisor.server_is_starting = supervisor.roles_are_starting = True
    if runtime.metrics_sinks:
        supervisor.saving_roles.add("eval")
    if runtime.repeatable:
        supervisor.why_no_restart = NOT_REPEATED
    return supervisor


def _checked_counts(setup: RunSettings, num_collectors: int, num_learners: int, in_containers: bool) -> Counts:
    """Returns the run's counts, unless this machine cannot start such a run."""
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
        repeatable=runtime.repeatable,
    )


def file_with(data: bytes) -> IO[bytes]:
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


def watch_training(
    supervisor: Supervisor,
    watchdog: Watchdog,
    display: Display,
    trackers: Trackers,
    root: Path,
    call: str,
    growth: Growth | None = None,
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
        if growth:
            growth.check(watchdog.status)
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


def shut_down_saved(supervisor: Supervisor) -> None:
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
