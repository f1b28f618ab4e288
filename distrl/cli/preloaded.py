"""The processes behind `launch.preloaded`. Their requests come on stdin."""

import contextlib
import gc
import importlib
import json
import os
import select
import socket
import sys
from collections.abc import Iterable
from typing import NoReturn

from distrl.cli import environment
from distrl.core.lazy import import_tf_agents, set_tensorflow_threads, tf
from distrl.system.notices import PARENT_VARIABLE
from distrl.system.process import exit_at_once

_MOST_BYTES, _MOST_FILES, _POLL_SECONDS = 1 << 16, 8, 0.05
_FOR_LEARNERS = ("distrl.cli.role_setup", "distrl.roles.train.learner")
_FOR_SWEEPS = (*_FOR_LEARNERS, "reverb", "distrl.roles.replay.server")


def stand_by() -> NoReturn:
    _preload(_FOR_LEARNERS)
    _become(*_next_request())


def serve() -> NoReturn:
    _preload(_FOR_SWEEPS)
    import_tf_agents("policies")
    gc.freeze()
    children = dict[int, int]()
    while True:
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            request, (*files, news) = _next_request()
            pid = os.fork()
            if not pid:
                os.setsid()
                for file in (news, *children.values()):
                    os.close(file)
                _become(request, files)
            children[pid] = news
            _tell(news, pid)
            for file in files:
                os.close(file)
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            news = children.pop(ended[0])
            _tell(news, os.waitstatus_to_exitcode(ended[1]))
            os.close(news)


def _preload(modules: Iterable[str]) -> None:
    """Imports start no threads, and no operation runs here. So a fork is safe, and a role can still choose devices."""
    environment.set_defaults()
    set_tensorflow_threads(1, 1)
    tf.nest  # noqa: B018
    for module in modules:
        importlib.import_module(module)


def _next_request() -> tuple[dict, list[int]]:
    with socket.socket(fileno=os.dup(0)) as requests:
        data, files, *_ = socket.recv_fds(requests, _MOST_BYTES, _MOST_FILES)
    if not data:  # The launcher has gone. Forks save and leave when their parent does.
        exit_at_once(0)
    return json.loads(data), files


def _tell(pipe: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, b"%d\n" % number)


def _become(request: dict, files: list[int]) -> NoReturn:
    try:
        for number, file in enumerate([os.open(os.devnull, os.O_RDONLY), files[0], files[0]]):
            os.dup2(file, number)
        os.environ.update(
            zip(request["variables"], map(str, files[1:]), strict=True), **{PARENT_VARIABLE: str(os.getppid())}
        )
        sys.argv = request["argv"]
        getattr(importlib.import_module("distrl.cli.roles"), request["role"])()
    finally:
        exit_at_once(1)


if __name__ == "__main__":
    {"distrl-train": stand_by, "distrl-forks": serve}[sys.argv[1]]()
