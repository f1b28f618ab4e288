"""What a role is, and the two ways to run one: by turns with others, or in a process of its own.

A role's command imports this before it reads its flags, so it imports nothing heavy.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from distrl.core.errors import HOW_TO_DEBUG, ConfigError, Hung, Interrupted, NotSaved, RunError, as_run_error, trace_of
from distrl.system import env_isolation, notices
from distrl.system.process import die_with_parent, exit_at_once
from distrl.system.stop import Ended, Stop, start_thread, stop_if_a_thread_fails

if TYPE_CHECKING:
    from distrl.monitoring.heartbeat import HeartbeatSender

_STUCK_SECONDS = 4.0  # That a role with an env has to leave by itself, once it has a reason to.
_POLL_SECONDS = 0.2

log = logging.getLogger("distrl")


class Role(Protocol):
    """A collector, a learner or an evaluator. It has no loop of its own, and speaks through its `Reporter`."""

    @property
    def done(self) -> bool:
        """Whether it has nothing left to do."""

    def step(self) -> bool:
        """Does one bounded piece of work, and returns whether there was any. It does not wait for another role."""

    def wait(self) -> None:
        """Blocks until there is likely to be work, for about a second at most. It follows a step that did none."""

    def counters(self) -> dict[str, Any]:
        """Returns its `env_steps`, `train_steps` and `policies`, or those that it has. Another thread may call it."""

    def close(self, error: BaseException | None) -> None:
        """Saves what it must, and frees what it holds. It is called once, even if there was no step.

        Args:
            error: What ends the role, or None if nothing has gone wrong and no stop was requested.
        """


def take_turns(roles: Sequence[Role], until: Callable[[], Any] | None = None, stop: Stop | None = None) -> None:
    """Steps the roles in turn in this thread, until all are done or `until()` is true, and then closes them.

    It raises the error of any role, or the reason of `stop`, after it has closed all of them with that. When none has
    work, it waits on the first, so put the learner first.
    """
    with _closing(roles):
        _step_roles(roles, stop or Stop(), until)


def run_role(make_role: Callable[[], Role], heartbeat: "HeartbeatSender", stop: Stop) -> None:
    """Runs one role with heartbeats until it is done. Raises the reason if it has to stop before that.

    The heartbeats begin before the role is made, which can take long. Its first step follows the server's answer.
    """
    with heartbeat.beating():
        role = make_role()
        with _closing([role]):
            heartbeat.counters = role.counters
            heartbeat.join()
            _step_roles([role], stop, until=None)


def _step_roles(roles: Sequence[Role], stop: Stop, until: Callable[[], Any] | None) -> None:
    while (active := [role for role in roles if not role.done]) and not (until and until()):
        stop.check()
        stop.reclaim_signals()
        worked = [role.step() for role in active]
        if not any(worked) and not active[0].done:
            active[0].wait()


@contextlib.contextmanager
def _closing(roles: Sequence[Role]) -> Iterator[None]:
    """Closes each role, in order, with the error that ended the block. One that fails to close stops no other."""
    with contextlib.ExitStack() as stack:
        for role in reversed(roles):
            stack.push(lambda _kind, error, _trace, role=role: role.close(error))
        yield


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    caller = sys._getframe(1)
    raise ConfigError(f"{caller.f_code.co_filename}:{caller.f_lineno} has a breakpoint(). {HOW_TO_DEBUG}")


class RoleProcess:
    """The process around a role: its signals, its tie to the supervisor, its restart and its exit.

    Make it first of all, since it records the folder, variables and descriptors that the process started with.
    `has_env` says that an env's code will share the process, and `can_restart` that `restart` may be called.

    Attributes:
        stop: Holds the reason to stop, once there is one.
        at_exit: What to close as the process ends, which skips Python's `atexit`.
        first_folder: Where the process started. An env may move it to another folder.
    """

    def __init__(self, has_env: bool, can_restart: bool = False) -> None:
        self.stop = Stop()
        self.stop.on_signals()
        self.at_exit = contextlib.ExitStack()
        self.first_folder = Path.cwd()
        self._has_env = has_env
        self._first_environment = dict(os.environ)
        # The role closes the descriptors that its supervisor gave it, so a restart needs copies.
        names = notices.DESCRIPTOR_VARIABLES if can_restart else ()
        self._descriptors = {name: os.dup(int(os.environ[name])) for name in names if name in os.environ}
        self._exiting = threading.Lock()  # The thread that ends a stuck role must not cut short the wait for a sink.
        self._supervisor = os.environ.pop(notices.PARENT_VARIABLE, None)
        stop_if_a_thread_fails(self.stop)
        if not (os.isatty(0) or os.environ.get("PYTHONBREAKPOINT")):  # That may name a debugger that needs no terminal.
            sys.breakpointhook = _refuse_breakpoint
        if self._supervisor:
            self._stop_with_parent(int(self._supervisor))

    def run(self, main: Callable[[], None]) -> NoReturn:
        """Calls `main`, and ends the process with the message and the exit code of whatever ended that."""
        start_thread("exit if stuck", self._exit_if_stuck)
        try:
            if self._has_env:
                env_isolation.make_exits_failures()
                env_isolation.give_children_default_signals()
                self.at_exit.callback(env_isolation.end_children)
            with env_isolation.sys_exit_refused():
                main()
        except Exception as error:
            self.exit(as_run_error(error))
        self.exit(Ended("finished."))

    def restart(self) -> NoReturn:
        """Restarts this process with the arguments and environment that it was started with."""
        self.at_exit.close()
        for descriptor in self._descriptors.values():
            os.set_inheritable(descriptor, True)
        with contextlib.suppress(OSError):
            os.chdir(self.first_folder)
        environment = self._first_environment | {name: str(copy) for name, copy in self._descriptors.items()}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

    def exit(self, reason: RunError) -> NoReturn:
        """Logs `reason`, and ends the process with its exit code.

        Everything is saved by now, so it skips Python's shutdown, which a thread inside gRPC or an env can abort.
        """
        self._exiting.acquire()
        try:
            trace = reason.stack if isinstance(reason, Hung) else trace_of(reason.__cause__)
            with contextlib.suppress(OSError):
                os.write(2, trace.encode(errors="backslashreplace"))
            try:
                self.at_exit.close()  # First, so that the reason stays the last line of the log.
            except NotSaved as error:
                if isinstance(reason, Ended | Interrupted):
                    reason = error
            env_isolation.revive_logging()
            is_failure = reason.exit_code and not isinstance(reason, Interrupted)
            log.log(logging.ERROR if is_failure else logging.INFO, reason, extra={"traceback": trace})
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if isinstance(reason, NotSaved) and self._supervisor:
                exit_at_once(reason.supervised_exit_code)
            exit_at_once(reason.exit_code)

    def _exit_if_stuck(self) -> None:
        """Ends a role that hangs. One with an env has nothing to save, so it is also ended if it is slow to stop."""
        while not (reason := self.stop.reason if self._has_env else self.stop.hung):
            time.sleep(_POLL_SECONDS)
        if not isinstance(reason, Hung):
            time.sleep(_STUCK_SECONDS)
        self.exit(reason)

    def _stop_with_parent(self, parent: int) -> None:
        def check(*_: Any) -> None:
            if os.getppid() != parent:
                self.stop.request(Interrupted(signal.SIGTERM))

        # Of the signals that allow a save, only SIGCONT reaches a role that is frozen.
        signal.signal(signal.SIGCONT, check)
        die_with_parent(signal.SIGCONT)
        check()
