"""One worker process: it steps a share of the envs, and leaves their rows in memory that it shares with the role."""

import contextlib
import faulthandler
import json
import mmap
import os
import pickle
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple

import numpy as np

from distrl.core import nests, pulse
from distrl.core.errors import RunError, trace_of
from distrl.core.specs import Spaces
from distrl.core.types import TimeStep
from distrl.envs.batch import Envs, Tick
from distrl.envs.goals import NotedEnvs
from distrl.envs.nursery import SHOW_STACK
from distrl.envs.scores import Scored
from distrl.envs.spaces import EnvError

STEP, CLOSE, TAKE_NOTES = b"", b"close", b"notes"  # Any other order is a reset, as a JSON list of seeds.
DONE = b""  # Any other answer is a pickled `Form` or `Failure`, or the notes of a tick.
_ALIGNMENT = 64


class Form(NamedTuple):
    """A worker's first answer, once it has made its envs."""

    spaces: dict[str, Spaces]
    takes_turns: bool
    is_scored: bool
    declared_limit: int


class Failure(NamedTuple):
    error: RunError
    trace: str


class SharedRows:
    """The latest action and row of every env, and its pulse."""

    def __init__(self, file: IO[bytes], form: Form, info_names: tuple[str, ...], size: int) -> None:
        def column(dtype: Any, *shape: int) -> np.ndarray:
            return np.broadcast_to(np.zeros((), dtype), (size, *shape))

        actions, steps = {}, {}
        for agent, spaces in form.spaces.items():
            actions[agent] = nests.map_leaves(lambda spec: column(spec.dtype, *spec.shape), spaces.action)
            observation = nests.map_leaves(lambda spec: column(spec.stored_dtype, *spec.shape), spaces.observation)
            steps[agent] = TimeStep(column(np.int32), column(np.float32), column(np.float32), observation)
        info = {name: column(float) for name in info_names}
        own_rewards = {agent: column(float) for agent in form.spaces if form.is_scored}
        layout = (actions, Tick(steps, column(bool), info, own_rewards), column(np.uint64))
        ends = np.cumsum([0, *(-(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT for leaf in nests.leaves(layout))])
        if not os.fstat(file.fileno()).st_size:
            file.write(bytes(ends[-1]))  # A full disk is an error here. Behind a sparse file, it would be a crash.
            file.flush()
        memory = mmap.mmap(file.fileno(), ends[-1])
        views: list[np.ndarray] = [
            np.ndarray(x.shape, x.dtype, memory, at) for x, at in zip(nests.leaves(layout), ends, strict=False)
        ]
        self.actions, self.tick, self.beats = nests.unflatten(layout, views)


def work(make: Callable[[], Envs], share: range, attach: Callable[[Form], SharedRows], pipe: Connection) -> None:
    faulthandler.register(SHOW_STACK, 2, all_threads=False)
    with contextlib.ExitStack() as stack:
        try:
            envs = stack.enter_context(contextlib.closing(make()))
            form = Form(envs.spaces, envs.takes_turns, isinstance(envs, Scored), envs.declared_limit)
            pipe.send(form)
            order = pipe.recv_bytes()  # The memory is there by then.
            if order != CLOSE:
                _obey(envs, attach(form), slice(share.start, share.stop), order, pipe)
        except RunError as error:
            pipe.send(Failure(error, trace_of(error.__cause__)))
        except (Exception, SystemExit) as error:
            message = f"An env failed in its worker process: {type(error).__name__}: {error}"
            with contextlib.suppress(ConnectionError):
                pipe.send(Failure(EnvError(message), trace_of(error)))


def _obey(envs: Envs, rows: SharedRows, share: slice, order: bytes, pipe: Connection) -> None:
    pulse.beats = rows.beats[share]
    actions, columns = nests.take(rows.actions, share), nests.leaves(nests.take(rows.tick, share))
    if order == TAKE_NOTES:
        envs, order = NotedEnvs(envs), pipe.recv_bytes()
    while order != CLOSE:
        tick = envs.step(nests.map_leaves(np.array, actions)) if order == STEP else envs.reset(json.loads(order))
        for column, leaf in zip(columns, nests.leaves(tick[:-1]), strict=True):
            column[...] = leaf
        pipe.send_bytes(pickle.dumps(tick.notes) if len(tick.notes) else DONE)
        order = pipe.recv_bytes()
