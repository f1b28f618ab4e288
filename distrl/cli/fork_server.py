"""The process behind `launch.forks`."""

import contextlib
import gc
import importlib
import json
import os
import select
import socket
import sys
from typing import NoReturn

from distrl.cli import environment
from distrl.core.lazy import import_tf_agents, set_tensorflow_threads, tf
from distrl.core.notices import PARENT_VARIABLE
from distrl.core.process import exit_at_once

_MOST_BYTES, _MOST_FILES, _POLL_SECONDS = 1 << 16, 8, 0.05
_PRELOADED = ("reverb", "distrl.roles.replay.loop", "distrl.roles.train.start")


def serve() -> NoReturn:
    """Imports start no threads, and no operation runs here, so that a fork is safe."""
    environment.set_defaults()
    set_tensorflow_threads(1, 1)
    tf.nest  # noqa: B018
    import_tf_agents("policies")
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    requests, children = socket.socket(fileno=0), dict[int, int]()
    while True:
        if select.select([requests], [], [], _POLL_SECONDS)[0]:
            data, files, *_ = socket.recv_fds(requests, _MOST_BYTES, _MOST_FILES)
            if not data:  # The sweep has gone. The roles save and leave when their parent does.
                exit_at_once(0)
            pid = os.fork()
            if not pid:
                _become(json.loads(data), files[1:], [files[0], *children.values()])
            children[pid] = files[0]
            _tell(files[0], pid)
            for file in files[1:]:
                os.close(file)
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            news = children.pop(ended[0])
            _tell(news, os.waitstatus_to_exitcode(ended[1]))
            os.close(news)


def _tell(pipe: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, b"%d\n" % number)


def _become(request: dict, files: list[int], others: list[int]) -> NoReturn:
    try:
        os.setsid()
        for file in others:
            os.close(file)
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
    serve()
