"""The flags that make `distrl-train` one of several workers, and how such a one starts over."""

import contextlib
import fcntl
import os
import sys
from typing import Any, NoReturn

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import ConfigError
from distrl.core.notices import NOTICES_VARIABLE, PORT_VARIABLE, SETUP_VARIABLE
from distrl.roles.train.workers.place import Place


def define_flags(values: Any) -> None:
    words = "HOST:PORT of each of this learner's workers, with commas, the same for all of them. Default: it is alone."
    absl_flags.DEFINE_string("workers", None, words, values)
    flags.define_count(values, "worker", None, "Which of --workers this is, from 0. Only 0 publishes and saves.")
    flags.listen_flag(values)


def place_of(values: Any) -> Place:
    if values.workers is None and not values.worker:
        return Place()
    advice = "Give the HOST:PORT of every worker, such as --workers=localhost:8200,localhost:8201."
    addresses = flags.addresses("workers", values.workers, advice, "worker")
    if values.worker is None or values.worker >= len(addresses):
        given = "missing" if values.worker is None else values.worker
        raise ConfigError(f"--worker is {given}. Say which of --workers this is, from 0 to {len(addresses) - 1}.")
    return Place(values.worker, tuple(addresses), not flags.listens_everywhere(values))


class Relaunch:
    """Make it before the role has used up what its parent gave it."""

    def __init__(self) -> None:
        self._environment, self._folder = dict(os.environ), os.getcwd()  # noqa: PTH109
        self._descriptors = {
            variable: fcntl.fcntl(int(os.environ[variable]), fcntl.F_DUPFD_CLOEXEC, 3)
            for variable in (SETUP_VARIABLE, NOTICES_VARIABLE, PORT_VARIABLE)
            if variable in os.environ
        }
        self._environment |= {variable: str(copy) for variable, copy in self._descriptors.items()}

    def __call__(self) -> NoReturn:
        for descriptor in self._descriptors.values():
            os.set_inheritable(descriptor, True)
        with contextlib.suppress(OSError):
            os.chdir(self._folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)
