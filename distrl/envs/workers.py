"""A batch of envs in worker processes. Each worker goes at its own pace, and one that fails is made again.

Actions and rows pass through shared memory. A pipe to each worker carries only short commands and their answers.
"""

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
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, InAnotherProcess, RunError, trace_of
from distrl.core.experiment import Runtime
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import TimeStep
from distrl.envs.batch import POLL_SECONDS, Envs, StepResult, SyncEnvs, Tick
from distrl.envs.goals import NotedEnvs
from distrl.envs.overrides import Executed
from distrl.envs.spaces import EnvError
from distrl.envs.wrappers.rewards import OwnRewardEnvs
from distrl.system import env_progress
from distrl.system.env_progress import START_FACTOR
from distrl.system.fork_server import SHOW_STACK, WorkerForkServer
from distrl.system.machine import usable_cores
from distrl.system.waits import STEADY_SECONDS, AwakeClock, Backoff, WaitTimer

# Any other command is a reset, as a JSON list of seeds.
_STEP, _CLOSE, _TAKE_NOTES = b"", b"close", b"notes"
_DONE = b""  # Any other answer is a pickled `_Ready`, `_Failure` or `_Objects`.
_ALIGNMENT = 64  # Bytes, of each array in the shared memory.
_MOST_WORKERS = 32  # By default, unless there are more cores.
_ALWAYS_WARNED_REBUILDS = 8  # After that, only the 16th, 32nd and so on are warnings.

log = logging.getLogger(__name__)


class _Ready(NamedTuple):
    """A worker's first answer, once it has made its envs."""

    spaces: dict[str, Spaces]
    takes_turns: bool
    has_own_rewards: bool
    declared_limit: int


class _Failure(NamedTuple):
    """What has gone wrong in a worker, with the traceback as text."""

    error: RunError
    trace: str = ""

    def reraise(self) -> NoReturn:
        raise self.error from (InAnotherProcess(self.trace) if self.trace else None)


class _Objects(NamedTuple):
    """The parts of a tick that are no arrays of numbers, and so go through the pipe."""

    notes: Any
    executed: Executed


@dataclasses.dataclass(eq=False)
class _Worker:
    """What the role's process knows of one worker."""

    number: int
    envs: np.ndarray
    name: str  # For messages.
    silence: WaitTimer  # Since it last made progress.
    pipe: Connection | None = None  # None while it waits to be made again.
    is_made: bool = False  # Whether its envs' constructors have returned.
    is_busy: bool = True  # Whether it owes an answer.
    needs_reset: bool = False  # In place of its next step.
    seeds: Sequence[int] = ()
    backoff: Backoff = dataclasses.field(default_factory=Backoff)  # A finished episode resets it.
    started_at: float = 0.0  # Or when it is due to start.
    beats: int = -1  # Its count of progress, as last seen.
    executed: Executed = dataclasses.field(default_factory=dict)  # Of its latest rows.

    def send(self, command: bytes) -> None:
        try:
            if self.pipe:
                self.pipe.send_bytes(command)
        except OSError:  # Reading its answer reports it.
            pass

    def advance(self) -> None:
        """Has it take a step, or the reset that is due."""
        command = json.dumps(self.seeds).encode() if self.needs_reset else _STEP
        self.needs_reset = False
        self.is_busy = True
        self.beats = -1
        self.send(command)


class SubprocessEnvs(Envs):
    """Steps envs in worker processes. Make it before this process opens a connection or runs TensorFlow.

    Args:
        make_share: Makes the envs with these indices, in a worker.
        together: Holds rows back until every env has one. The last bits of a policy's output depend on its batch, so
            only that plays the same episodes each time.
        first_index: The `distrl_index` of the first env, for messages.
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
        self.size = size
        self._runtime = runtime
        self.is_ordered = together
        count = min(size, runtime.env_workers or max(usable_cores(), _MOST_WORKERS))
        # Time in which this process was frozen or waited for room is no sign of a hung env.
        clock = AwakeClock(longest_tick=1.0)
        self._workers = [
            _Worker(number, envs, _name_of(envs + first_index), WaitTimer(every=30.0, clock=clock))
            for number, envs in enumerate(np.array_split(np.arange(size), count))
        ]
        self._ready: list[_Worker] = []  # Their rows have not been received yet.
        self._received: tuple[list[_Worker], np.ndarray]  # The workers and envs that wait for actions.
        self._lost: list[int] = []
        self._notes: Any = ()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

        def attach(ready: _Ready) -> _SharedRows:
            return _SharedRows(self._file, ready, info_names, size)

        def run(number: int, pipe: Connection) -> None:
            envs = self._workers[number].envs
            _run_worker(make_share, range(envs[0], envs[-1] + 1), attach, pipe)

        self._fork_server = WorkerForkServer(run)
        self._selector = selectors.DefaultSelector()
        atexit.register(self.close)  # At exit, multiprocessing would wait for the workers for ever.
        try:
            ready = self._make_all()
            self._rows = attach(ready)
        except BaseException:
            self.close()
            raise
        self.spaces = ready.spaces
        self.takes_turns = ready.takes_turns
        self.declared_limit = ready.declared_limit

    def take_notes(self) -> None:
        """Has the ticks come with notes for hindsight. Call it before `start`."""
        self._notes = np.zeros(self.size, object)
        for worker in self._workers:
            worker.send(_TAKE_NOTES)

    def start(self, seeds: Sequence[int]) -> None:
        self._ready = []
        self._lost = []
        self._checked_at = time.monotonic()
        for worker in self._workers:
            worker.seeds = [seeds[env] for env in worker.envs]
            worker.needs_reset = True
            if not worker.is_busy:
                worker.advance()

    def receive(self) -> StepResult:
        for key, _ in self._selector.select(POLL_SECONDS):
            self._handle_answer(key.data)
        if time.monotonic() > self._checked_at + POLL_SECONDS:
            self._check_workers()
        lost, self._lost = self._lost, []
        if not self._ready or (self.is_ordered and len(self._ready) < len(self._workers)):
            return StepResult(lost=lost)
        workers = sorted(self._ready, key=lambda worker: worker.number)
        envs = np.concatenate([worker.envs for worker in workers])
        self._ready = []
        self._received = (workers, envs)
        tick = nests.take(self._rows.tick._replace(notes=self._notes), envs)
        for worker in workers:
            for (agent, row), action in worker.executed.items():
                tick.executed[agent, int(np.searchsorted(envs, worker.envs[row]))] = action
        return StepResult(envs, tick, lost)

    def send(self, actions: dict[str, Nest]) -> None:
        workers, envs = self._received
        nests.put(self._rows.actions, envs, actions)
        for worker in workers:
            worker.advance()

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self._workers:
            worker.send(_CLOSE)
        self._fork_server.close()
        self._selector.close()
        self._file.close()

    def _make_all(self) -> _Ready:
        """Starts every worker and waits for its envs. One that cannot be made the first time is not tried again."""
        for worker in self._workers:
            self._launch(worker)
        answers = []
        for worker in self._workers:
            answer = self._read_answer(worker)
            if isinstance(answer, _Failure):
                answer.reraise()
            assert answer
            answers.append(answer)
            worker.is_made = True
            worker.is_busy = False
        return max(answers, key=lambda ready: ready.declared_limit)

    def _launch(self, worker: _Worker) -> None:
        worker.pipe = self._fork_server.start(worker.number)
        worker.started_at = time.monotonic()
        worker.silence.restart()
        self._selector.register(worker.pipe, selectors.EVENT_READ, worker)
        if len(self._notes):
            worker.send(_TAKE_NOTES)

    def _read_answer(self, worker: _Worker) -> _Ready | _Failure | None:
        """Returns a worker's answer, or None if it has only stepped. After a failure, its process has been ended."""
        assert worker.pipe
        try:
            data = worker.pipe.recv_bytes()
        except (EOFError, ConnectionError):
            code = self._fork_server.exit_code(worker.number)
            how = f"of {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"with exit code {code}"
            return _Failure(EnvError(f"An env's worker process died {how}."))
        answer = None if data == _DONE else pickle.loads(data)  # noqa: S301 - from a process of our own.
        worker.executed = {}
        if isinstance(answer, _Objects):
            worker.executed = answer.executed
            if len(answer.notes):
                self._notes[worker.envs] = answer.notes
            return None
        if isinstance(answer, _Failure):
            self._fork_server.end(worker.number)
        return answer

    def _handle_answer(self, worker: _Worker) -> None:
        answer = self._read_answer(worker)
        if isinstance(answer, _Failure):
            if isinstance(answer.error, ConfigError) and worker.is_made:
                raise answer.error  # A new env would meet the same setting.
            self._schedule_rebuild(worker, answer)
        elif worker.needs_reset:
            worker.is_made = True
            worker.advance()
        else:
            worker.is_busy = False
            self._ready.append(worker)
            if worker.backoff.failures and self._rows.tick.ended[worker.envs].any():
                worker.backoff.reset()

    def _check_workers(self) -> None:
        """Starts the workers whose delay is over, and looks for those that hang."""
        self._checked_at = time.monotonic()
        for worker in self._workers:
            beats = int(self._rows.beats[worker.envs[0]])
            if not worker.pipe:
                if self._checked_at >= worker.started_at:
                    self._launch(worker)
            elif beats != worker.beats or not worker.is_busy:
                worker.beats = beats
                worker.silence.restart()
            else:
                self._check_not_hung(worker)

    def _check_not_hung(self, worker: _Worker) -> None:
        part = "one step" if worker.is_made else "its constructor"
        limit = self._runtime.env_timeout * (1 if worker.is_made else START_FACTOR * len(worker.envs))
        seconds = worker.silence.seconds
        if seconds > limit:
            self._fork_server.end(worker.number, is_hung=True)
            problem = f"The env has been in {part} for {limit:g} s. If it is only slow, raise Runtime.env_timeout."
            self._schedule_rebuild(worker, _Failure(EnvError(problem)))
        elif worker.silence.is_due():
            message = f"waiting for {worker.name}, in {part} for {seconds:.0f} s; giving up at {limit:g} s."
            log.log(logging.WARNING if seconds > limit / 2 else logging.INFO, message)

    def _schedule_rebuild(self, worker: _Worker, failure: _Failure) -> None:
        """Gives up a failed worker's episodes, and sets when it starts again. Raises if the batch is beyond repair."""
        assert worker.pipe
        self._selector.unregister(worker.pipe)
        worker.pipe.close()
        worker.pipe = None
        worker.is_made = False
        worker.is_busy = True
        has_lasted = time.monotonic() - worker.silence.seconds > worker.started_at + STEADY_SECONDS
        delay = worker.backoff.fail(has_lasted)
        self._ready = [other for other in self._ready if other is not worker]
        self._lost += worker.envs.tolist()
        are_broken = [other.backoff.failures > self._runtime.max_restarts for other in self._workers]
        if any(are_broken) if self.is_ordered else all(are_broken):
            failure.reraise()
        # The same seeds could lead to the same failure.
        worker.seeds = (np.random.SeedSequence(worker.seeds).generate_state(len(worker.envs)) >> 1).tolist()
        worker.needs_reset = True
        worker.started_at = time.monotonic() + (delay if worker.backoff.failures > 1 else 0.0)
        self.rebuilds += 1
        is_warning = self.rebuilds <= _ALWAYS_WARNED_REBUILDS or self.rebuilds.bit_count() == 1
        cause = str(failure.error).rstrip(".")
        outcome = f"Its episode is cut short, and it is made again (rebuild {self.rebuilds})."
        log.log(logging.WARNING if is_warning else logging.INFO, f"{worker.name}: {cause}. {outcome}")
        if failure.trace:
            log.info(failure.trace.rstrip())


def _name_of(indices: np.ndarray) -> str:
    return f"env {indices[0]}" if len(indices) == 1 else f"one of the envs {indices[0]} to {indices[-1]}"


class _SharedRows:
    """The latest action, row and count of progress of every env, in a file that all the processes map."""

    def __init__(self, file: IO[bytes], ready: _Ready, info_names: Sequence[str], size: int) -> None:
        def column(dtype: Any, *shape: int) -> np.ndarray:
            """Returns an array with the shape and dtype of a column, which takes no memory."""
            return np.broadcast_to(np.zeros((), dtype), (size, *shape))

        actions = {}
        steps = {}
        for agent, spaces in ready.spaces.items():
            actions[agent] = nests.map_leaves(lambda spec: column(spec.dtype, *spec.shape), spaces.action)
            observation = nests.map_leaves(lambda spec: column(spec.stored_dtype, *spec.shape), spaces.observation)
            steps[agent] = TimeStep(column(np.int32), column(np.float32), column(np.float32), observation)
        info = {name: column(float) for name in info_names}
        own_rewards = {agent: column(float) for agent in ready.spaces if ready.has_own_rewards}
        layout = (actions, Tick(steps, column(bool), info, own_rewards), column(np.uint64))
        columns = nests.leaves(layout)
        *offsets, total = np.cumsum([0, *(one.nbytes + -one.nbytes % _ALIGNMENT for one in columns)])
        if not os.fstat(file.fileno()).st_size:
            file.write(bytes(total))  # A full disk is an error here. Behind a sparse file, it would be a crash.
            file.flush()
        memory = mmap.mmap(file.fileno(), total)
        views: list[np.ndarray] = [
            np.ndarray(one.shape, one.dtype, memory, offset) for one, offset in zip(columns, offsets, strict=True)
        ]
        self.actions, self.tick, self.beats = nests.unflatten(layout, views)


def _run_worker(
    make_share: Callable[[range], SyncEnvs], share: range, attach: Callable[[_Ready], _SharedRows], pipe: Connection
) -> None:
    """Makes a worker's envs and steps them, in its own process. Any error is sent back as a `_Failure`."""
    faulthandler.register(SHOW_STACK, 2, all_threads=False)
    with contextlib.ExitStack() as stack:
        try:
            envs = stack.enter_context(contextlib.closing(make_share(share)))
            ready = _Ready(envs.spaces, envs.takes_turns, isinstance(envs, OwnRewardEnvs), envs.declared_limit)
            pipe.send(ready)
            command = pipe.recv_bytes()  # The shared memory is there by the time that this comes.
            if command != _CLOSE:
                _follow_commands(envs, attach(ready), slice(share.start, share.stop), command, pipe)
        except RunError as error:
            pipe.send(_Failure(error, trace_of(error.__cause__)))
        except (Exception, SystemExit) as error:
            message = f"An env failed in its worker process: {type(error).__name__}: {error}"
            with contextlib.suppress(ConnectionError):
                pipe.send(_Failure(EnvError(message), trace_of(error)))


def _follow_commands(envs: SyncEnvs, rows: _SharedRows, share: slice, command: bytes, pipe: Connection) -> None:
    """Carries out `command` and those that follow it, until it is told to close."""
    env_progress.beats = rows.beats[share]
    actions = nests.take(rows.actions, share)
    columns = nests.leaves(nests.take(rows.tick, share))
    if command == _TAKE_NOTES:
        envs = NotedEnvs(envs)
        command = pipe.recv_bytes()
    while command != _CLOSE:
        tick = envs.step(nests.map_leaves(np.array, actions)) if command == _STEP else envs.reset(json.loads(command))
        *shared, notes, executed = tick
        for column, leaf in zip(columns, nests.leaves(shared), strict=True):
            column[...] = leaf
        pipe.send_bytes(pickle.dumps(_Objects(notes, executed)) if len(notes) or executed else _DONE)
        command = pipe.recv_bytes()
