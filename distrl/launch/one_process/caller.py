"""Prepares the caller's process for a run, and afterwards undoes that as far as the libraries allow."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from distrl.backends import use_backend
from distrl.config.build import RunSettings
from distrl.core.errors import ConfigError
from distrl.core.lazy import is_whole_install, torch
from distrl.envs.instance import instances_in
from distrl.envs.parameters import set_parameters
from distrl.envs.wrappers.seeding import OwnGenerators
from distrl.launch.local.display import Display
from distrl.system.libraries import set_library_defaults
from distrl.system.machine import usable_cores
from distrl.system.stop import Stop, stop_if_a_thread_fails


class StopInCaller(Stop):
    """A `Stop` that never ends the process, which may be a notebook's."""

    def exit_now(self, signal_number: int) -> None:
        raise KeyboardInterrupt


@contextlib.contextmanager
def borrowing_process(setup: RunSettings, stop: Stop) -> Iterator[None]:
    """Sets the backend, its threads, the random generators and the signal handlers for the length of the block."""
    if setup.backend == "tensorflow" and not is_whole_install():
        raise ConfigError(
            "Runtime.one_process trains in this Python, and distrl's light install has no TensorFlow here. "
            "Set Runtime.backend to 'torch'."
        )
    threads = setup.runtime.learner_threads or usable_cores()
    with contextlib.ExitStack() as stack:
        stack.callback(use_backend, use_backend(setup.backend))
        stack.enter_context(_torch_settings(threads) if setup.backend == "torch" else _tensorflow_settings(threads))
        stack.enter_context(OwnGenerators().in_use())  # Or the caller would draw the same numbers after each run.
        if setup.experiment.env_parameters:
            stack.callback(set_parameters, {})
        for instance in instances_in(setup.experiment):
            stack.enter_context(instance.borrowed())
        stack.callback(setattr, threading, "excepthook", threading.excepthook)
        stop_if_a_thread_fails(stop)
        stack.callback(stop.on_signals())
        yield


@contextlib.contextmanager
def _torch_settings(threads: int) -> Iterator[None]:
    """Sets the threads, and afterwards restores those and what the backend changes as it takes its device."""
    deterministic = torch.utils.deterministic
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_flush_denormal, False)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        stack.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        yield


@contextlib.contextmanager
def _tensorflow_settings(threads: int) -> Iterator[None]:
    """Sets the variables that TensorFlow reads as it starts. The caller's later child processes must not get them."""
    before = dict(os.environ)
    set_library_defaults()
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
    changed = [name for name, value in os.environ.items() if value != before.get(name)]
    try:
        yield
    finally:
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in changed if name in before})


class _ShowsWarnings(logging.Handler):
    """Shows each warning once."""

    def __init__(self, display: Display) -> None:
        super().__init__(logging.WARNING)
        self._display = display
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._shown:
            self._shown.add(text)
            self._display.say(text[:1].upper() + text[1:])


@contextlib.contextmanager
def logging_to(path: Path, display: Display) -> Iterator[None]:
    """Sends distrl's log to a file during the block, and its warnings to the display too."""
    logger = logging.getLogger("distrl")
    before = logger.handlers, logger.propagate, logger.level
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname).1s %(message)s", "%H:%M:%S"))
    logger.handlers, logger.propagate = [file, _ShowsWarnings(display)], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)
        with contextlib.suppress(OSError):  # On a full disk, there is a better error to tell.
            file.close()
