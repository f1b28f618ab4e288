"""A worker other than the first. It gets its state from that one, and needs no disk."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.config.weight_limits import refusing_sizes
from distrl.core.algorithm import Clock
from distrl.core.errors import Interrupted, RunError
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.monitoring.reporter import Activity
from distrl.replay import tables
from distrl.replay.readers import Batch, BatchReader
from distrl.replay.tables import Tables
from distrl.roles.train.policy_state import seed_of
from distrl.roles.train.workers import orders
from distrl.roles.train.workers.peers import Peers, WorkerLost
from distrl.system.stop import Ended, Stop, start_thread

_POLL_SECONDS = 0.1
_PARTING_SECONDS = 2.0


class _Copy:
    """Of one policy's learner."""

    def __init__(self, peers: Peers, run_spec: RunSpec, spec: PolicySpec, shards: Sequence[Tables]) -> None:
        self.clock = Clock()
        self._peers, self._blank, self._arrived = peers, spec.layout.blank, threading.Event()
        names = tables.pools(spec.name, spec.replay)
        self._reader = BatchReader(shards, names, spec.replay, spec.layout, self._arrived, peers.place.share_of)
        with refusing_sizes(spec.algorithm):
            self._learner = spec.algorithm.learner(spec.policy, seed_of(run_spec, spec))
        self._share: Batch | None = None
        self._joined: Batch | None = None

    def load(self) -> None:
        self._learner.load(*orders.pass_arrays(self._peers))

    def sample(self, items: int | None, waits: bool) -> None:
        if items:
            self._reader.resize(items)
        self._arrived.clear()
        self._share = self._share or self._reader.poll()
        if waits and not (self._share or self._reader.is_idle) and self._arrived.wait(_POLL_SECONDS):
            self._share = self._reader.poll()
        if all(self._peers.exchange(b"ready" * bool(self._share or self._reader.is_idle))):
            self._joined, self._share = orders.pass_batch(self._peers, self._blank, self._share), None

    def call(self, method: str, clock: dict[str, int], hyper: dict[str, float], is_new: bool, weighs: bool) -> None:
        if is_new:
            self._joined = orders.pass_batch(self._peers, self._blank, None)
        assert self._joined
        self.clock, chances = Clock(**clock), self._joined.chances if weighs else None
        with self._peers.losses_named():
            getattr(self._learner, method)(self._joined.items, self.clock, hyper, chances)


def follow(
    peers: Peers,
    run_spec: RunSpec,
    trained: list[str],
    shards: Sequence[Tables],
    heartbeat: HeartbeatSender,
    stop: Stop,
) -> None:
    """Raises the reason why it has stopped."""
    copies = {name: _Copy(peers, run_spec, run_spec.policies[name], shards) for name in trained}
    counted = ("env_steps", "train_steps")
    heartbeat.counters = lambda: {key: min(getattr(one.clock, key) for one in copies.values()) for key in counted}

    def obey() -> None:
        try:
            while True:
                heartbeat.doing(Activity.IDLE_UNTIL_UPDATE)
                order = orders.pass_order(peers, orders.LEAVING if stop.reason else b"")
                _carry_out(order, copies, peers, heartbeat)
        except RunError as error:
            stop.request(error)

    # No signal is handled while the main thread is in a collective.
    thread, patience = start_thread("follow", obey), _PARTING_SECONDS
    while thread.is_alive() and patience > 0:
        time.sleep(_POLL_SECONDS)
        # The first worker can save only if this one sees its update through.
        if stop.reason and not (isinstance(stop.reason, Interrupted) and heartbeat.activity == Activity.TRAINING):
            patience -= _POLL_SECONDS
    stop.check()


def _carry_out(order: dict[str, Any], copies: dict[str, _Copy], peers: Peers, heartbeat: HeartbeatSender) -> None:
    kind = order.pop("kind")
    if kind == "end":
        with contextlib.suppress(WorkerLost):
            peers.exchange()
        raise Ended(f"training has {order['outcome']}.")
    copy = copies[order.pop("policy")]
    if kind == "load":
        copy.load()
    elif kind == "sample":
        copy.sample(**order)
    else:
        heartbeat.doing(Activity.TRAINING)
        heartbeat.updates += 1
        copy.call("gradients" if kind == "gradients" else "update", **order)
