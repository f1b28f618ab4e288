"""The first worker's stand-ins for a learner and a reader, which have the other workers do the same."""

import contextlib
import dataclasses
import json
import threading
from typing import Any

import numpy as np

from distrl.config.run_spec import PolicySpec
from distrl.core.algorithm import Clock, ShowsRollouts, Update
from distrl.core.types import Trajectory, Weights
from distrl.replay.readers import Batch, BatchReader
from distrl.roles.train.workers import orders
from distrl.roles.train.workers.peers import Peers, WorkerLost


class SharedLearner:
    def __init__(self, peers: Peers, spec: PolicySpec, learner: Any) -> None:
        self.peers, self._spec, self._learner = peers, spec, learner
        self.weights, self.state = learner.weights, learner.state
        if isinstance(learner, ShowsRollouts):
            self.rollouts = learner.rollouts
        self._joined: Batch | None = None  # The latest that every worker has.
        self.load(learner.state())

    def order(self, kind: str, **fields: Any) -> None:
        orders.pass_order(self.peers, json.dumps({"kind": kind, "policy": self._spec.name, **fields}).encode())

    def join(self, share: Batch | None) -> Batch:
        self._joined = orders.pass_batch(self.peers, self._spec.layout.blank, share)
        return self._joined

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
        orders.pass_arrays(self.peers, state)

    def _call(
        self, method: str, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None
    ) -> Any:
        is_new = not self._joined or items is not self._joined.items  # Such as held-out items.
        self.order(method, clock=dataclasses.asdict(clock), hyper=hyper, is_new=is_new, weighs=chances is not None)
        if is_new:
            zeros = np.zeros(len(items.step_type), int)
            self.join(Batch(items, zeros, zeros.tolist(), zeros if chances is None else chances))
        assert self._joined
        with self.peers.losses_named():
            return getattr(self._learner, method)(self._joined.items, clock, hyper, chances)


class SharedReader:
    """`reader` samples this worker's share."""

    def __init__(self, learner: SharedLearner, reader: BatchReader, arrived: threading.Event) -> None:
        self.table = reader.table
        self._learner, self._reader, self._arrived = learner, reader, arrived
        self._items: int | None = None
        self._share: Batch | None = None

    @property
    def held(self) -> int:
        return (len(self._share.keys) if self._share else self._reader.held) * self._learner.peers.place.count

    def resize(self, items: int) -> None:
        self._items = items
        self._reader.resize(items)

    def poll(self) -> Batch | None:
        self._share = self._share or self._reader.poll()
        is_ready = bool(self._share or self._reader.is_idle)
        self._learner.order("sample", items=self._items, waits=is_ready)
        if not all(self._learner.peers.exchange(b"ready" * is_ready)):
            if is_ready:
                self._arrived.set()  # The others have done the waiting.
            return None
        share, self._share = self._share, None
        return self._learner.join(share)


def dismiss(peers: Peers, outcome: str) -> None:
    with contextlib.suppress(WorkerLost):
        orders.pass_order(peers, json.dumps({"kind": "end", "outcome": outcome}).encode())
        peers.exchange()  # Or this process might be gone before that has arrived.
