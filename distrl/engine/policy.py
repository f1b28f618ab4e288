"""A policy that needs TensorFlow, for a process that has none: a child in the engine computes its steps."""

import atexit
import contextlib
import functools
import io
import logging
import os
import pickle
import socket
import subprocess
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import RunError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import Array, PolicyStep, Weights

log = logging.getLogger(__name__)


class _Pickler(pickle.Pickler):
    """Pickles arrays as plain bytes, since NumPy's own pickles name modules that differ between its versions."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return _array, (bytearray(value.tobytes()), value.dtype.str, value.shape)
        return NotImplemented


def _array(data: bytearray, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape)


def send(pipe: Connection, message: Any) -> None:
    """Sends a message through the pipe between a parent and its child, which no other process can open."""
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(message)
    pipe.send_bytes(file.getbuffer())


class _Host:
    """The child process in the engine, which `cli/policy_host.py` runs. It exits when the pipe closes."""

    def __init__(self, modules: tuple[str, ...]) -> None:
        from distrl.engine import python as engine  # Late, since it is only for Linux.

        os.register_at_fork(after_in_child=_host.cache_clear)  # A fork must not read its parent's replies.
        python = engine.ensure(log.warning)  # A first build logs its progress.
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = ["distrl-policy", str(theirs.fileno())]
            command = engine.command(python, "distrl.cli.policy_host:main", arguments, modules)
            self._process = subprocess.Popen(
                command.arguments, env=command.environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        self._pipe = Connection(ours.detach())
        self._owed = 0  # Replies that are still to come. Ctrl-C in the caller can leave one unread.
        atexit.register(self._close)

    def call(self, *request: Any) -> Any:
        """Calls a method in the child, and returns its result or raises its error."""
        try:
            send(self._pipe, request)
            self._owed += 1
            while self._owed:
                reply = self._pipe.recv()
                self._owed -= 1
        except (EOFError, OSError):
            raise RunError(f"The engine's process for this policy has exited with {self._process.wait()}.") from None
        if isinstance(reply, RunError):
            raise reply
        return reply

    def _close(self) -> None:
        self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1.0)


_host = functools.cache(_Host)  # One serves all the policies of a run.


class EnginePolicy:
    """A policy whose methods run in the engine. Nothing starts until it is first used.

    `recipe` is what `config.build.algorithm_from` takes.
    """

    needs_tensorflow = False

    def __init__(self, recipe: bytes, modules: Iterable[str], spaces: Spaces) -> None:
        self.spaces = spaces
        self._recipe = recipe
        self._modules = tuple(sorted(modules))
        self._sent: dict[bool, tuple[Any, Weights]] = {}  # By `greedy`: whose weights the child has, and which.

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return dict(self._call("initial_weights", int(rng.integers(2**31))))

    def initial_state(self, batch: int) -> Nest:
        return self._call("initial_state", batch)

    def act(self, ops: Any, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        self._load(ops, weights, greedy)
        return PolicyStep(*self._call("act", greedy, observation, state, len(nests.leaves(observation)[0])))

    def value(self, ops: Any, weights: Weights, observation: Nest, state: Nest) -> Array:
        self._load(ops, weights, True)
        return self._call("value", observation, state)

    def probabilities(self, ops: Any, weights: Weights, observation: Nest, state: Nest) -> Nest:
        self._load(ops, weights, True)
        return self._call("probabilities", observation, state)

    def after_action(self, ops: Any, state: Nest, action: Nest) -> Nest:
        return self._call("after_action", state, action)

    @functools.cached_property
    def _number(self) -> int:
        """The policy's index in the child, which builds it on first use."""
        return int(_host(self._modules).call("build", self._recipe, self.spaces.to_json()))

    def _call(self, method: str, *arguments: Any) -> Any:
        return _host(self._modules).call(method, self._number, *arguments)

    def _load(self, ops: Any, weights: Weights, greedy: bool) -> None:
        """Sends the weights if they are new. Each actor has `ops` of its own, from which its seed follows."""
        sent_ops, sent_weights = self._sent.get(greedy, (None, None))
        if ops is not sent_ops:
            self._call("start", greedy, int(ops.uniform_like(np.zeros(1))[0] * 2**31))
        if ops is not sent_ops or weights is not sent_weights:
            self._call("load", greedy, weights)
        self._sent[greedy] = ops, weights
