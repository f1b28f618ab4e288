"""Reads a run's settings, and starts it on this machine in the way that they ask for.

It imports the launcher of processes only when that is needed, since a run in one process also works without Linux.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from distrl.config.build import RunSettings
from distrl.config.earlier_defaults import with_earlier_defaults
from distrl.config.gin.python_objects import advising
from distrl.config.gin.resolve import own_gin_state
from distrl.config.gin.statements import read_statements
from distrl.config.limits import bound_number, bound_timeout
from distrl.config.python import changes
from distrl.config.run_settings import bind, checked
from distrl.core.errors import ConfigError, Hung, InAnotherProcess
from distrl.datasets.opening import check_tables
from distrl.launch.callbacks import Callback
from distrl.launch.plan import NumCollectors
from distrl.system.env_isolation import folder_kept
from distrl.system.env_progress import EnvWatch
from distrl.system.stop import Stop

if TYPE_CHECKING:
    from distrl.launch.children import Preloaded

_UNAVAILABLE = "Define it at the top level of a module, and name it in the config, or for the env with --env."


def read_setup(gin_files: Sequence[str], bindings: Sequence[str]) -> RunSettings:
    """Returns the settings that gin files and bindings give, and leaves the caller's own gin config as it was."""
    statements = read_statements(gin_files, bindings)
    with contextlib.ExitStack() as stack:
        if bound_number(statements, "Runtime.one_process"):
            # The run uses the modules that are imported here. An import may be stopped in a debugger for long.
            stack.enter_context(changes.installed(changes.recorded(statements)))
        else:
            stack.enter_context(_interrupting_hung_imports(bound_timeout(statements)))
        with own_gin_state(), folder_kept(), advising(_UNAVAILABLE):
            setup = bind(checked(statements))
    return setup


def run_setup(
    setup: RunSettings,
    root: Path,
    num_collectors: NumCollectors,
    num_learners: int,
    callbacks: Sequence[Callback] = (),
    sweep: Stop | None = None,
    preloaded: "Preloaded | None" = None,
) -> None:
    """Trains, and raises the reason if training does not finish.

    A run of a `sweep` stops with that, and prints only to its log. `preloaded` is a fork server that has started early.
    """
    setup = with_earlier_defaults(setup, root)
    if num_collectors == "auto":
        _check_can_grow(setup)
    elif not isinstance(num_collectors, int) or num_collectors < 1:
        raise ConfigError(f"num_collectors is {num_collectors!r}, but must be a whole number, 1 or more, or 'auto'.")
    if not isinstance(num_learners, int) or num_learners < 1:
        raise ConfigError(f"num_learners is {num_learners!r}, but must be a whole number, 1 or more.")
    if not setup.runtime.one_process:
        if sys.platform == "win32":
            raise ConfigError("On Windows, distrl runs only with Runtime.one_process and the torch backend. Set both.")
        from distrl.launch.local.run import run_processes

        check_tables(setup.experiment)
        run_processes(setup, root, num_collectors, num_learners, None, callbacks, sweep, preloaded)
        return
    if num_learners > 1:
        raise ConfigError(f"num_learners is {num_learners}, but Runtime.one_process has one learner. Leave it out.")
    if preloaded:
        preloaded.close()
    from distrl.launch.one_process.run import run_in_one_process

    run_in_one_process(setup, root, int(num_collectors), callbacks, sweep)


def _check_can_grow(setup: RunSettings) -> None:
    """Refuses `num_collectors='auto'` for a run whose collectors must be known from the start."""
    for name in ("one_process", "repeatable", "env_hosts"):
        if getattr(setup.runtime, name):
            raise ConfigError(f"num_collectors is 'auto', but Runtime.{name} needs a fixed number. Give one.")


@contextlib.contextmanager
def _interrupting_hung_imports(timeout: float) -> Iterator[None]:
    """Raises `Hung` in an import that outlasts `timeout`. Only a signal can get the main thread out of one."""
    is_main = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGUSR2")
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
