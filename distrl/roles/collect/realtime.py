"""What a collector needs for `Runtime.realtime`: the thread that acts never touches the network."""

import collections
import gc
import logging
import math
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from distrl.acting.episodes import Episode
from distrl.config.run_spec import PolicySpec
from distrl.core.nests import Nest
from distrl.core.types import Trajectory
from distrl.envs.batch import Envs, StepResult
from distrl.replay.messages import Publication
from distrl.replay.observers import TableWriter
from distrl.replay.tables import Tables
from distrl.replay.windows import Judge
from distrl.roles.collect.policy_client import PolicyClient
from distrl.system.machine import require_memory
from distrl.system.stop import start_thread
from distrl.system.waits import WaitTimer

_SWITCH_SECONDS = 0.0005  # That another thread may hold Python's lock. By default it is 5 ms, at each call into NumPy.
_POLL_SECONDS = 0.1
_QUEUE_BATCHES = 2  # Older steps would be too old for an on-policy learner.

log = logging.getLogger(__name__)


def prepare_process() -> None:
    """Shortens the pauses that Python itself makes. Call it once the collector has started."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A full collection would go through every module's objects.


def timed(envs: Envs, latencies: collections.deque[float]) -> Envs:
    """Returns a stand-in for a batch of envs, which adds the latency of each answer to `latencies`, in milliseconds.

    That is all the time since the previous answer that was not spent on the envs or on waiting for them. No env or
    client can have waited for longer.
    """
    return cast(Envs, _TimedEnvs(envs, latencies))


class _TimedEnvs:
    def __init__(self, envs: Envs, latencies: collections.deque[float]) -> None:
        self._envs = envs
        self._latencies = latencies
        self._busy = 0.0
        self._left_at: float | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def receive(self) -> StepResult:
        self._busy += time.perf_counter() - self._left_at if self._left_at else 0.0
        result = self._envs.receive()
        self._left_at = time.perf_counter()
        if not result.tick:
            self._busy = 0.0
        return result

    def send(self, actions: dict[str, Nest]) -> None:
        assert self._left_at
        self._latencies.append(1000 * (self._busy + time.perf_counter() - self._left_at))
        self._envs.send(actions)
        self._busy = 0.0
        self._left_at = time.perf_counter()


class _Round(NamedTuple):
    """The experience of one round, and how many env steps that took."""

    items: list[Trajectory]
    env_steps: int


class RealtimePolicyClient(PolicyClient):
    """A `PolicyClient` that never blocks. Its own thread pulls weights, and sends what waits in a bounded buffer.

    Env steps are reported once they leave the buffer, so that those which are dropped do not count as the run's.
    """

    def __init__(
        self,
        spec: PolicySpec,
        agents: Sequence[str],
        shards: Sequence[Tables],
        task: int,
        goals: Judge | None,
        buffer_steps: int,
    ) -> None:
        super().__init__(spec, agents, shards, task, goals)
        replay = spec.replay
        if replay.is_queue:
            buffer_steps = min(buffer_steps, _QUEUE_BATCHES * replay.batch * replay.steps_per_item)
        needed = buffer_steps * len(agents) / replay.steps_per_item * spec.layout.item_bytes
        require_memory(needed, f"{buffer_steps:,} steps of Runtime.realtime_buffer", "Lower that.")
        self._most_steps = buffer_steps
        self._sender = TableWriter(shards, self.writer.table, first=task)  # `writer` only gathers a round's items.
        self._lock = threading.Lock()  # For the buffer and for what is to be reported.
        self._buffer: collections.deque[_Round] = collections.deque()
        self._buffered_steps = 0
        self._sent_steps = 0
        self._episodes: list[Episode] = []
        self._amounts: collections.Counter[str] = collections.Counter()
        self._warning = WaitTimer(first=0.0, every=60.0)
        self._wake = threading.Event()
        self._ends_at = math.inf  # When the thread gives up on what is left.
        self._thread = start_thread(f"exchange {spec.name}", self._run)

    def pull(self) -> Publication | None:
        """Returns the newest weights that the thread has fetched."""
        return self.publication

    def send(self, env_steps: int, episodes: list[Episode], amounts: dict[str, float]) -> None:
        """Adds a round to the buffer, and drops the oldest rounds if that is then too full."""
        items = self.writer.take()
        with self._lock:
            self._episodes += episodes
            self._amounts.update(amounts)
            if env_steps or items:
                self._buffer.append(_Round(items, env_steps))
                self._buffered_steps += env_steps
            while self._buffered_steps > self._most_steps and len(self._buffer) > 1:
                oldest = self._buffer.popleft()
                self._buffered_steps -= oldest.env_steps
                self._dropped_steps += oldest.env_steps
        self._wake.set()

    def finish(self, timeout: float) -> None:
        self._ends_at = time.monotonic() + timeout
        self._wake.set()
        self._thread.join(timeout + 2 * _POLL_SECONDS)
        if self._buffered_steps:
            log.warning(f"the last {self._buffered_steps:,} steps of {self.name} did not reach replay before the stop.")

    def close(self) -> None:
        self._ends_at = 0.0

    def _run(self) -> None:
        while time.monotonic() < self._ends_at:
            is_finishing = self._ends_at < math.inf
            self._wake.clear()
            super().pull()
            deadline = time.monotonic() + _POLL_SECONDS
            while self._sender.flush(_POLL_SECONDS) and self._buffer and time.monotonic() < deadline:
                self._send_oldest()
            self._send_report()
            if self._buffer or self._sender.pending:
                continue
            if not is_finishing:
                self._wake.wait(_POLL_SECONDS)
            elif self._report_writer().flush(_POLL_SECONDS) and not (self._amounts or self._sent_steps):
                return

    def _send_oldest(self) -> None:
        with self._lock:
            oldest = self._buffer.popleft()
            self._buffered_steps -= oldest.env_steps
        self._sent_steps += oldest.env_steps
        if self.publication and self.is_wanted:
            for items in oldest.items:
                self._sender.add(items)
            self._sender.send(self.publication.priority)

    def _send_report(self) -> None:
        """Reports all that has happened since the last report, unless that has yet to reach the server."""
        writer = self._report_writer()
        if self._dropped_steps and self._warning.is_due():
            log.warning(
                f"dropping the oldest steps of {self.name}, since {self._most_steps:,} are waiting for the learner or "
                "the server. collect/dropped_steps counts them. Give the learner more cores, or less work per step."
            )
        if writer.pending or not (self._amounts or self._sent_steps):
            return
        with self._lock:
            episodes, self._episodes = self._episodes, []
            amounts, self._amounts = self._amounts, collections.Counter()
            amounts["collect/dropped_steps"], self._dropped_steps = self._dropped_steps, 0
        steps, self._sent_steps = self._sent_steps, 0
        self._write_report(steps, episodes, dict(amounts), {"collect/buffered_steps": self._buffered_steps})
