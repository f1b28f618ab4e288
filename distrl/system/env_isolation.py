"""Keeps what an env does to its process, such as exiting or silencing the log, from harming the run."""

import contextlib
import ctypes
import logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import psutil

from distrl.core.errors import RunError
from distrl.system.process import exit_at_once


def make_exits_failures() -> None:
    """Makes `os._exit` and C's `exit` end this process with 1, whatever code they are given.

    An env's exit with 0 would pass for a finished role, and one with 2 or 3 for a verdict on the whole run.
    """
    role = os.getpid()

    def fail(status: int) -> NoReturn:
        if os.getpid() != role:
            exit_at_once(status)
        logging.getLogger(__name__).error(f"The env called os._exit({status}).")
        exit_at_once(RunError.exit_code)

    os._exit = fail
    if sys.platform == "linux":
        # A role never leaves through C's exit(), so whoever calls that is not distrl.
        libc = ctypes.CDLL(None)
        getattr(libc, "__cxa_atexit")(libc._exit, ctypes.c_void_p(RunError.exit_code), None)


@contextlib.contextmanager
def sys_exit_refused() -> Iterator[None]:
    """Turns an env's `sys.exit()`, or a `KeyboardInterrupt` that no Ctrl-C caused, into a `RunError`."""
    try:
        yield
    except (SystemExit, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            raise
        raise RunError(f"The env tried to end its process, with {error!r}.") from error


def give_children_default_signals() -> None:
    """Resets SIGTERM in forked children, which would otherwise ignore the `terminate()` of the env that forked."""
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def end_children() -> None:
    """Kills the processes that an env has left running, unless it gave them a process group of their own."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(child.pid) == os.getpgrp():
                child.kill()


def revive_logging() -> None:
    """Turns distrl's loggers on again after `logging.disable` or `dictConfig`. The launcher depends on their output."""
    logging.disable(logging.NOTSET)
    for name, logger in logging.Logger.manager.loggerDict.items():
        if name.partition(".")[0] == "distrl" and isinstance(logger, logging.Logger):
            logger.disabled = False


@contextlib.contextmanager
def folder_kept() -> Iterator[None]:
    """Restores the working directory after the block, in which the user's modules may change it."""
    folder = Path.cwd()
    try:
        yield
    finally:
        os.chdir(folder)
