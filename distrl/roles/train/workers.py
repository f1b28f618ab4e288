"""Runs one learner as several processes, its workers.

Each samples a share of a batch, and all receive the whole. They then make the same call of the same learner, so they
agree on its statistics and on its number of updates, and only the gradients are shared out. The first worker leads: it
alone has the clock, publishes and saves, and it sends the followers orders. They exchange only JSON and raw arrays.
"""

import contextlib
import dataclasses
import functools
import io
import json
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.backends import current_backend
from distrl.backends.workers import Peers, WorkerLeft, WorkerLost
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.core import nests
from distrl.core.algorithm import Clock, ShowsRollouts, Update
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, Interrupted, RunError
from distrl.core.settings import name_of
from distrl.core.types import Trajectory, Weights
from distrl.learning import Neural
from distrl.monitoring.reporter import Activity, Reporter
from distrl.replay import tables
from distrl.replay.readers import Batch, BatchReader
from distrl.replay.tables import Tables
from distrl.roles.train.policy_state import make_learner
from distrl.system.stop import Ended, Stop, start_thread

_LEAVING = b"leaving"  # What a follower says in place of nothing, once it has been stopped.
_POLL_SECONDS = 0.1
_LEAVING_SECONDS = 2.0  # That a stopped follower waits for its chance to say so.


def join(peers: Peers, run_spec: RunSpec, trained: list[str], reporter: Reporter) -> None:
    """Waits for the other workers. Raises `ConfigError` if they differ, or if this run cannot be shared."""
    if any(spec.replay.from_dataset for spec in run_spec.trained.values()):
        raise ConfigError("Workers cannot share Experiment.dataset or demonstrations. Use one worker.")
    for algorithm in (run_spec.policies[name].algorithm for name in trained):
        if not isinstance(algorithm, Neural):
            raise ConfigError(
                f"{name_of(algorithm)} computes its own gradients, so workers cannot share them. Use one worker."
            )
    peers.join(functools.partial(reporter.wait, Activity.FOR_WORKERS))
    reporter.doing(Activity.STARTING)
    # The server compares the rest of their configs.
    ours = {"--policies": trained, "the devices": current_backend().devices.names, "Runtime.xla": run_spec.runtime.xla}
    for index, theirs in enumerate(peers.exchange(json.dumps(ours).encode())):
        if found := differences(ours, json.loads(theirs)):
            words = in_words(found, f"on worker {index}")
            raise ConfigError(f"The workers differ: {words}. Give all the same flags, and as many GPUs.")


def dismiss(peers: Peers, outcome: str) -> None:
    """Tells the followers that training has ended."""
    with contextlib.suppress(WorkerLost):
        _exchange_order(peers, json.dumps({"kind": "end", "outcome": outcome}).encode())
        peers.exchange()  # Or this process might be gone before the order has arrived.


def exchange_arrays(peers: Peers, arrays: Weights | None = None) -> list[Weights]:
    """Returns the arrays of each worker that has given any. Every worker must call it."""
    file = io.BytesIO()
    if arrays:
        np.savez(file, **arrays)
    return [dict(np.load(io.BytesIO(data))) for data in peers.exchange(file.getvalue()) if data]


def join_shares(peers: Peers, blank: Trajectory, share: Batch | None) -> Batch:
    """Returns the batch that the workers' shares make up. Every worker must call it."""
    own = [*nests.leaves(share.items), share.shards, np.array(share.keys, np.uint64), share.chances] if share else []
    parts = exchange_arrays(peers, {str(index): leaf for index, leaf in enumerate(own)})
    *items, shards, keys, chances = (np.concatenate([part[name] for part in parts]) for name in parts[0])
    return Batch(nests.unflatten(blank, items), shards, keys.tolist(), chances)


def _exchange_order(peers: Peers, message: bytes) -> dict[str, Any]:
    """Returns the leader's order. Raises `WorkerLeft` if a follower says that it is leaving."""
    messages = peers.exchange(message)
    if _LEAVING in messages:
        raise WorkerLeft(f"worker {messages.index(_LEAVING)} has been stopped.")
    return dict(json.loads(messages[0]))


class SharedLearner:
    """Wraps the leader's `AlgorithmLearner`, and has the followers make each call too."""

    def __init__(self, peers: Peers, spec: PolicySpec, learner: Any) -> None:
        self.peers = peers
        self.weights = learner.weights
        self.state = learner.state
        if isinstance(learner, ShowsRollouts):
            self.rollouts = learner.rollouts
        self._spec = spec
        self._learner = learner
        self._batch: Batch | None = None  # The latest that every worker has.
        self.load(learner.state())

    def order(self, kind: str, **fields: Any) -> None:
        _exchange_order(self.peers, json.dumps({"kind": kind, "policy": self._spec.name, **fields}).encode())

    def join(self, share: Batch | None) -> Batch:
        self._batch = join_shares(self.peers, self._spec.layout.blank, share)
        return self._batch

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        update: Update = self._call("update", items, clock, hyper, chances)
        return update

    def gradients(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Weights:
        return dict(self._call("gradients", items, clock, hyper, chances))

    def load(self, state: Weights) -> None:
        self._learner.load(state)
        self.order("load")
        exchange_arrays(self.peers, state)

    def _call(
        self, method: str, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None
    ) -> Any:
        is_new = not self._batch or items is not self._batch.items  # Such as held-out items, which only this one has.
        self.order(method, clock=dataclasses.asdict(clock), hyper=hyper, is_new=is_new, weighs=chances is not None)
        if is_new:
            zeros = np.zeros(len(items.step_type), int)
            self.join(Batch(items, zeros, zeros.tolist(), zeros if chances is None else chances))
        assert self._batch
        with self.peers.detecting_loss():
            return getattr(self._learner, method)(self._batch.items, clock, hyper, chances)


class SharedReader:
    """Wraps the `reader` of the leader's share, and gives a batch once every worker has its own."""

    def __init__(self, learner: SharedLearner, reader: BatchReader, arrived: threading.Event) -> None:
        self.table = reader.table
        self.close = reader.close
        self._learner = learner
        self._reader = reader
        self._arrived = arrived
        self._batch_size: int | None = None  # If it has been resized.
        self._share: Batch | None = None

    @property
    def held(self) -> int:
        own = len(self._share.keys) if self._share else self._reader.held
        return own * self._learner.peers.place.count

    def resize(self, items: int) -> None:
        self._batch_size = items
        self._reader.resize(items)

    def poll(self) -> Batch | None:
        self._share = self._share or self._reader.poll()
        is_ready = bool(self._share or self._reader.is_idle)
        self._learner.order("sample", items=self._batch_size, waits=is_ready)
        if not all(self._learner.peers.exchange(b"ready" if is_ready else b"")):
            if is_ready:
                self._arrived.set()  # The followers have done the waiting.
            return None
        share, self._share = self._share, None
        return self._learner.join(share)


class _LearnerCopy:
    """A follower's copy of one policy's learner, with a method for each order."""

    def __init__(self, peers: Peers, run_spec: RunSpec, spec: PolicySpec, shards: Sequence[Tables]) -> None:
        self.clock = Clock()
        self._peers = peers
        self._blank = spec.layout.blank
        self._arrived = threading.Event()
        names = tables.pools(spec.name, spec.replay)
        self._reader = BatchReader(shards, names, spec.replay, spec.layout, self._arrived, peers.place.share_of)
        self._learner = make_learner(run_spec, spec)
        self._share: Batch | None = None
        self._batch: Batch | None = None  # The latest that every worker has.

    def load(self) -> None:
        self._learner.load(*exchange_arrays(self._peers))

    def sample(self, items: int | None, waits: bool) -> None:
        """Answers `SharedReader.poll`. It `waits` a moment for its share if the leader has its own."""
        if items:
            self._reader.resize(items)
        self._arrived.clear()
        self._share = self._share or self._reader.poll()
        if waits and not (self._share or self._reader.is_idle) and self._arrived.wait(_POLL_SECONDS):
            self._share = self._reader.poll()
        if all(self._peers.exchange(b"ready" if self._share or self._reader.is_idle else b"")):
            self._batch = join_shares(self._peers, self._blank, self._share)
            self._share = None

    def call(self, method: str, clock: dict[str, int], hyper: dict[str, float], is_new: bool, weighs: bool) -> None:
        """Makes the call that `SharedLearner` makes."""
        if is_new:
            self._batch = join_shares(self._peers, self._blank, None)
        assert self._batch
        self.clock = Clock(**clock)
        chances = self._batch.chances if weighs else None
        with self._peers.detecting_loss():
            getattr(self._learner, method)(self._batch.items, self.clock, hyper, chances)


class Follower:
    """The role of every worker but the first. It gets its state from the leader, and needs no disk.

    A thread carries out the orders, since no signal is handled while the main thread is in a collective. That thread
    ends the role through `stop`.
    """

    done = False

    def __init__(
        self,
        peers: Peers,
        run_spec: RunSpec,
        trained: list[str],
        shards: Sequence[Tables],
        reporter: Reporter,
        stop: Stop,
    ) -> None:
        self._peers = peers
        self._reporter = reporter
        self._stop = stop
        self._copies = {name: _LearnerCopy(peers, run_spec, run_spec.policies[name], shards) for name in trained}
        self._thread = start_thread("follow", self._follow)

    def step(self) -> bool:
        return False

    def wait(self) -> None:
        time.sleep(_POLL_SECONDS)

    def counters(self) -> dict[str, Any]:
        clocks = [copy.clock for copy in self._copies.values()]
        return {key: min(getattr(clock, key) for clock in clocks) for key in ("env_steps", "train_steps")}

    def close(self, error: BaseException | None) -> None:
        """Gives the thread a moment to tell the leader that this worker is leaving."""
        patience = _LEAVING_SECONDS
        while self._thread.is_alive() and patience > 0:
            self._thread.join(_POLL_SECONDS)
            # The leader can save only if this worker sees its update through.
            if not (isinstance(error, Interrupted) and self._reporter.activity == Activity.TRAINING):
                patience -= _POLL_SECONDS

    def _follow(self) -> None:
        try:
            while True:
                self._reporter.doing(Activity.IDLE_UNTIL_UPDATE)
                self._carry_out(_exchange_order(self._peers, _LEAVING if self._stop.reason else b""))
        except RunError as error:
            self._stop.request(error)

    def _carry_out(self, order: dict[str, Any]) -> None:
        kind = order.pop("kind")
        if kind == "end":
            with contextlib.suppress(WorkerLost):
                self._peers.exchange()
            raise Ended(f"training has {order['outcome']}.")
        copy = self._copies[order.pop("policy")]
        if kind == "load":
            copy.load()
        elif kind == "sample":
            copy.sample(**order)
        else:
            self._reporter.doing(Activity.TRAINING)
            self._reporter.updates += 1
            # The method's name is never taken from the message.
            copy.call("gradients" if kind == "gradients" else "update", **order)
