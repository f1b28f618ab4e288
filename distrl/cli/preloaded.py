"""The process behind `launch.children.Preloaded`: it imports TensorFlow, and then starts roles as stdin orders."""

import gc
import importlib
import os
import sys
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import NoReturn

from distrl.cli import environment
from distrl.core.lazy import import_tf_agents, set_role_threads, tf
from distrl.system import fork_server
from distrl.system.notices import PARENT_VARIABLE
from distrl.system.process import exit_at_once

_FOR_LEARNERS = ("distrl.cli.role_setup", "distrl.roles.train.learner")
_FOR_SWEEPS = (*_FOR_LEARNERS, "reverb", "distrl.roles.replay.server")


def main() -> NoReturn:
    if sys.argv[-1] == "distrl-forks":
        _preload(_FOR_SWEEPS)
        import_tf_agents("policies")
        gc.freeze()  # Otherwise each fork's garbage collector would copy the pages that they share.
    else:
        _preload(_FOR_LEARNERS)
    fork_server.serve(Connection(os.dup(0)), _run_role)
    exit_at_once(0)  # The launcher has gone. Each fork saves and exits when its parent does.


def _preload(modules: Iterable[str]) -> None:
    """Imports TensorFlow and `modules`. That starts no threads, so a fork is safe, and can still choose its devices."""
    environment.set_defaults()
    set_role_threads(1, 1)
    tf.nest  # noqa: B018
    for module in modules:
        importlib.import_module(module)


def _run_role(request: tuple[str, list[str], list[str]], files: list[int]) -> NoReturn:
    """Makes this process a role, with the session, streams and variables that `Child` would have given it."""
    try:
        role, sys.argv, variables = request
        log, *named_files = files
        if os.getsid(0) != os.getpid():
            os.setsid()
        for stream, file in enumerate([os.open(os.devnull, os.O_RDONLY), log, log]):
            os.dup2(file, stream)
        os.environ.update(zip(variables, map(str, named_files), strict=True))
        os.environ[PARENT_VARIABLE] = str(os.getppid())
        getattr(importlib.import_module("distrl.cli.roles"), role)()
    finally:
        exit_at_once(1)


if __name__ == "__main__":
    main()
