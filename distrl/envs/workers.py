"""A batch of envs in worker processes. Each goes at its own pace, and one that fails is made again."""

import atexit
import contextlib
import dataclasses
import faulthandler
import json
import logging
import mmap
import os
import pickle
import selectors
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, InAnotherProcess, RunError, trace_of
from distrl.core.experiment import Runtime
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import TimeStep
from distrl.envs.batch import POLL_SECONDS, Envs, StepResult, SyncEnvs, Tick
from distrl.envs.goals import NotedEnvs
from distrl.envs.spaces import EnvError
from distrl.envs.wrappers.rewards import OwnRewardEnvs
from distrl.system import env_progress
from distrl.system.env_progress import START_FACTOR
from distrl.system.fork_server import SHOW_STACK, WorkerForkServer
from distrl.system.machine import usable_cores
from distrl.system.waits import STEADY_SECONDS, Backoff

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


def work(make: Callable[[], SyncEnvs], share: range, attach: Callable[[Form], SharedRows], pipe: Connection) -> None:
    faulthandler.register(SHOW_STACK, 2, all_threads=False)
    with contextlib.ExitStack() as stack:
        try:
            envs = stack.enter_context(contextlib.closing(make()))
            form = Form(envs.spaces, envs.takes_turns, isinstance(envs, OwnRewardEnvs), envs.declared_limit)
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


def _obey(envs: SyncEnvs, rows: SharedRows, share: slice, order: bytes, pipe: Connection) -> None:
    env_progress.beats = rows.beats[share]
    actions, columns = nests.take(rows.actions, share), nests.leaves(nests.take(rows.tick, share))
    if order == TAKE_NOTES:
        envs, order = NotedEnvs(envs), pipe.recv_bytes()
    while order != CLOSE:
        tick = envs.step(nests.map_leaves(np.array, actions)) if order == STEP else envs.reset(json.loads(order))
        for column, leaf in zip(columns, nests.leaves(tick[:-1]), strict=True):
            column[...] = leaf
        pipe.send_bytes(pickle.dumps(tick.notes) if len(tick.notes) else DONE)
        order = pipe.recv_bytes()


_MOST_WORKERS = 32  # By default, unless there are more cores.
_LONGEST_TICK, _FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 1.0, 5.0, 30.0

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class _Worker:
    number: int
    envs: np.ndarray
    name: str
    pipe: Connection | None = None  # None while it waits to be made again.
    is_made: bool = False
    is_busy: bool = True  # It owes an answer.
    reset: bytes | None = None  # The order that is due in place of its next step.
    seeds: Sequence[int] = ()
    backoff: Backoff = dataclasses.field(default_factory=Backoff)  # A finished episode resets it.
    started_at: float = 0.0  # Or when it is due to.
    beats: int = -1
    silence: float = 0.0
    word_due: float = _FIRST_WORD_SECONDS


class SubprocessEnvs(Envs):
    """Make it before the process opens a connection or runs TensorFlow.

    `together` holds rows back until every env has one. The last bits of a policy's output depend on its batch, so only
    that plays the same episodes each time.
    """

    def __init__(
        self,
        make_share: Callable[[range], SyncEnvs],
        size: int,
        runtime: Runtime,
        info_names: Sequence[str] = (),
        together: bool = False,
        first_index: int = 0,
    ) -> None:
        self.size, self._runtime, self._together = size, runtime, together
        count = min(size, runtime.env_workers or max(usable_cores(), _MOST_WORKERS))
        shares = enumerate(np.array_split(np.arange(size), count))
        self._workers = [_Worker(number, envs, _named(envs + first_index)) for number, envs in shares]
        self._ready: list[_Worker] = []
        self._asked: tuple[list[_Worker], np.ndarray]
        self._lost: list[int] = []
        self._notes: Any = ()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

        def attach(form: Form) -> SharedRows:
            return SharedRows(self._file, form, tuple(info_names), size)

        def run(number: int, pipe: Connection) -> None:
            share = range(self._workers[number].envs[0], self._workers[number].envs[-1] + 1)
            work(lambda: make_share(share), share, attach, pipe)

        self._fork_server, self._selector = WorkerForkServer(run), selectors.DefaultSelector()
        atexit.register(self.close)  # At exit, multiprocessing would wait for the workers for ever.
        try:
            form = self._make_all()
            self.spaces, self.takes_turns, self._rows = form.spaces, form.takes_turns, attach(form)
            self.declared_limit = form.declared_limit
        except BaseException:
            self.close()
            raise

    def take_notes(self) -> None:
        """Has the ticks come with notes. Call it before `start`."""
        self._notes = np.zeros(self.size, object)
        for worker in self._workers:
            self._tell(worker, TAKE_NOTES)

    def start(self, seeds: Sequence[int]) -> None:
        self._ready, self._lost, self._tended_at = [], [], time.monotonic()
        for worker in self._workers:
            worker.seeds = [seeds[env] for env in worker.envs]
            worker.reset = json.dumps(worker.seeds).encode()
            if not worker.is_busy:
                self._order(worker)

    def receive(self) -> StepResult:
        for key, _ in self._selector.select(POLL_SECONDS):
            self._hear(key.data)
        if time.monotonic() > self._tended_at + POLL_SECONDS:
            self._tend()
        lost, self._lost = self._lost, []
        if not self._ready or (self._together and len(self._ready) < len(self._workers)):
            return StepResult(lost=lost)
        ready, self._ready = sorted(self._ready, key=lambda worker: worker.number), []
        envs = np.concatenate([worker.envs for worker in ready])
        self._asked = (ready, envs)
        return StepResult(envs, nests.take(self._rows.tick._replace(notes=self._notes), envs), lost)

    def send(self, actions: dict[str, Nest]) -> None:
        workers, envs = self._asked
        nests.put(self._rows.actions, envs, actions)
        for worker in workers:
            self._order(worker)

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self._workers:
            self._tell(worker, CLOSE)
        self._fork_server.close()
        self._selector.close()
        self._file.close()

    def _make_all(self) -> Form:
        """An env that cannot be made the first time is no accident."""
        for worker in self._workers:
            self._launch(worker)
        answers = []
        for worker in self._workers:
            answer = self._answer(worker)
            if isinstance(answer, Failure):
                raise answer.error from (InAnotherProcess(answer.trace) if answer.trace else None)
            worker.is_made, worker.is_busy = True, False
            assert answer
            answers.append(answer)
        return max(answers, key=lambda form: form.declared_limit)

    def _launch(self, worker: _Worker) -> None:
        worker.pipe, worker.started_at = self._fork_server.start(worker.number), time.monotonic()
        worker.silence, worker.word_due = 0.0, _FIRST_WORD_SECONDS
        self._selector.register(worker.pipe, selectors.EVENT_READ, worker)
        if len(self._notes):
            self._tell(worker, TAKE_NOTES)

    def _order(self, worker: _Worker) -> None:
        order, worker.reset, worker.is_busy, worker.beats = worker.reset or STEP, None, True, -1
        self._tell(worker, order)

    @staticmethod
    def _tell(worker: _Worker, order: bytes) -> None:
        try:
            if worker.pipe:
                worker.pipe.send_bytes(order)
        except OSError:  # Reading its answer reports it.
            pass

    def _answer(self, worker: _Worker) -> Form | Failure | None:
        """After a failure, the worker has been ended."""
        assert worker.pipe
        try:
            data = worker.pipe.recv_bytes()
        except (EOFError, ConnectionError):
            code = self._fork_server.exit_code(worker.number)
            how = f"of {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"with exit code {code}"
            return Failure(EnvError(f"An env's worker process died {how}."), "")
        answer = None if data == DONE else pickle.loads(data)  # noqa: S301 - from a process of our own.
        if isinstance(answer, np.ndarray):
            self._notes[worker.envs], answer = answer, None
        if isinstance(answer, Failure):
            self._fork_server.end(worker.number)
        return answer

    def _hear(self, worker: _Worker) -> None:
        answer = self._answer(worker)
        if isinstance(answer, Failure) and isinstance(answer.error, ConfigError) and worker.is_made:
            raise answer.error  # A new env would meet the same setting.
        if isinstance(answer, Failure):
            self._fail(worker, answer)
        elif worker.reset:
            worker.is_made = True
            self._order(worker)
        else:
            worker.is_busy = False
            self._ready.append(worker)
            if worker.backoff.failures and self._rows.tick.ended[worker.envs].any():
                worker.backoff.reset()

    def _tend(self) -> None:
        # If this process was frozen or waited for room, that time is no sign of a hung env.
        now = time.monotonic()
        elapsed, self._tended_at = min(now - self._tended_at, _LONGEST_TICK), now
        for worker in self._workers:
            if not worker.pipe:
                if now >= worker.started_at:
                    self._launch(worker)
            elif (beats := int(self._rows.beats[worker.envs[0]])) != worker.beats or not worker.is_busy:
                worker.beats, worker.silence, worker.word_due = beats, 0.0, _FIRST_WORD_SECONDS
            else:
                worker.silence += elapsed
                self._check_not_hung(worker)

    def _check_not_hung(self, worker: _Worker) -> None:
        part = "one step" if worker.is_made else "its constructor"
        limit = self._runtime.env_timeout * (1 if worker.is_made else START_FACTOR * len(worker.envs))
        if worker.silence > limit:
            self._fork_server.end(worker.number, is_hung=True)
            problem = f"The env has been in {part} for {limit:g} s. If it is only slow, raise Runtime.env_timeout."
            self._fail(worker, Failure(EnvError(problem), ""))
        elif worker.silence > worker.word_due:
            worker.word_due += _NEXT_WORD_SECONDS
            words = f"waiting for {worker.name}, in {part} for {worker.silence:.0f} s; giving up at {limit:g} s."
            log.log(logging.WARNING if worker.silence > limit / 2 else logging.INFO, words)

    def _fail(self, worker: _Worker, failure: Failure) -> None:
        assert worker.pipe
        self._selector.unregister(worker.pipe)
        worker.pipe.close()
        has_lasted = time.monotonic() - worker.silence > worker.started_at + STEADY_SECONDS
        delay = worker.backoff.fail(has_lasted)
        worker.pipe, worker.is_made, worker.is_busy = None, False, True
        self._ready = [other for other in self._ready if other is not worker]
        self._lost += worker.envs.tolist()
        are_broken = [other.backoff.failures > self._runtime.max_restarts for other in self._workers]
        if any(are_broken) if self._together else all(are_broken):
            raise failure.error from (InAnotherProcess(failure.trace) if failure.trace else None)
        # The same seeds could lead to the same failure.
        worker.seeds = (np.random.SeedSequence(worker.seeds).generate_state(len(worker.envs)) >> 1).tolist()
        worker.reset = json.dumps(worker.seeds).encode()
        worker.started_at = time.monotonic() + (delay if worker.backoff.failures > 1 else 0.0)
        self.rebuilds += 1
        level = logging.WARNING if self.rebuilds <= 8 or self.rebuilds.bit_count() == 1 else logging.INFO
        outcome = f"Its episode is cut short, and it is made again (rebuild {self.rebuilds})."
        log.log(level, f"{worker.name}: {str(failure.error).rstrip('.')}. {outcome}")
        if failure.trace:
            log.info(failure.trace.rstrip())


def _named(indices: np.ndarray) -> str:
    return f"env {indices[0]}" if len(indices) == 1 else f"one of the envs {indices[0]} to {indices[-1]}"
