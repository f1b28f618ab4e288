"""The `Reporter` of a role that has a process of its own. Its threads send heartbeats, and explain every wait.

Status travels one way. Each role sends one record, its `Heartbeat`, to the servers. A server's `StatusTracker` joins
them into the run's status, which the roles, the supervisor and `distrl status` read.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from distrl.config.run_spec import RunSpec
from distrl.core.errors import Hung, RunError
from distrl.monitoring import explain, prometheus, resources
from distrl.monitoring.link import Link, giving_up, waiting
from distrl.monitoring.reporter import ACTING, POLL_SECONDS, WAITS, Activity, Reporter, Status
from distrl.monitoring.status import HeartbeatRate, read_document, try_read_status
from distrl.replay import messages, tables
from distrl.replay.messages import Heartbeat
from distrl.replay.tables import NoSuchTable, Tables, Unreachable
from distrl.system import env_progress
from distrl.system.notices import Topic
from distrl.system.stop import Ended, Stop, start_thread
from distrl.system.waits import AwakeClock, WaitTimer

_BEAT_SECONDS = 0.5
_STATUS_SECONDS = 0.9  # Between the statuses that `take_status` returns.
_MISSED_SECONDS = 5.0  # A server that is away for less is not mentioned.
_BACKOFF_FACTOR = 10  # A pause is this many times as long as the calls before it took.
_LONGEST_PAUSE_SECONDS = 4.0
_FIRST_RECOUNT_SECONDS = 15.0
_LONGEST_RECOUNT_SECONDS = 600.0
_FIRST_UPDATE_SECONDS = 3600.0  # The first update also traces and compiles.
_LEAST_UPDATE_SECONDS = 600.0

log = logging.getLogger(__name__)


class _Shard:
    """What the sender knows of one server. The first is essential, and a run goes on without any of the others."""

    def __init__(self, link: Link, index: int) -> None:
        self.link = link
        self.index = index
        self.status: Status | None = None
        self.read_at = time.monotonic()
        self.absence = WaitTimer(_MISSED_SECONDS, 60.0 if index else 10.0, clock=lambda: link.unreachable)


class _Stall:
    """Measures for how long a role has made no progress."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.longest = 0.0  # Of the stalls in distrl's own work that have ended.
        self._mark: Any = None
        self._in_own_work = 0.0

    def advance(self, mark: Any, elapsed: float, is_own_work: bool) -> None:
        """Adds `elapsed` to the stall, unless `mark` has changed, which is progress."""
        self.seconds = self.seconds + elapsed if mark == self._mark else 0.0
        self._mark = mark
        if is_own_work:
            if not self.seconds:
                self.longest = max(self.longest, self._in_own_work)
            self._in_own_work = self.seconds


class HeartbeatSender(Reporter):
    """Tells the servers what a role is doing, and requests a stop if it hangs, loses its server or is not needed.

    A collector has a `home` shard, which is the only one that hears from it often when the run is large.
    """

    def __init__(
        self,
        shards: Sequence[Tables],
        role: Literal["collect", "train", "eval"],
        name: str,
        run_spec: RunSpec,
        stop: Stop,
        home: int | None = None,
    ) -> None:
        super().__init__(stop=stop)
        self._role = role
        self._name = name
        self._runtime = run_spec.runtime
        self._home = home
        self._shards = [_Shard(Link(shard, run_spec), index) for index, shard in enumerate(shards)]
        self._first = self._shards[0]
        self._started_at = time.monotonic()
        self._rate = HeartbeatRate()
        self._meter = resources.Meter(self._runtime.resource_seconds, uses_gpu=role == "train")
        self._stall = _Stall()
        self._wait_timer = WaitTimer(clock=lambda: self._stall.seconds / (1 if home is None else self._rate.patience))
        self._wake = threading.Event()
        self._has_joined = False
        self._closed = False
        # When the statuses were read that `take_status` and `take_resources` last used. None until their first calls.
        self._status_taken: float | None = None
        self._resources_taken: float | None = None

    @property
    def server_id(self) -> int | None:
        return self._first.link.server_id

    def status(self) -> Status | None:
        status = try_read_status(self._first.link.connection)
        if status:
            self._rate = HeartbeatRate(len(status["roles"]))
        return status

    def take_status(self) -> Status | None:
        """Returns a new status about once a second. Only the first call waits for one, and starts the reading."""
        taken = self._status_taken
        self._status_taken = self._first.read_at
        if taken is None:
            return self.status()
        return self._first.status if self._status_taken > taken else None

    def take_resources(self) -> dict[str, float]:
        """Returns new metrics once for each `Runtime.resource_seconds`. The first call starts the reading."""
        if self._resources_taken is None:
            self._resources_taken = -math.inf
        period = self._runtime.resource_seconds
        status = self._first.status
        if not (period and status) or self._first.read_at < self._resources_taken + period:
            return {}
        self._resources_taken = self._first.read_at
        try:
            usages = [(role["role"], role["resources"]) for role in status["roles"] if role["state"] == "alive"]
            usages += [("replay", shard.status["resources"]) for shard in self._shards if shard.status]
            return resources.by_role(usages)
        except (TypeError, KeyError, AttributeError, ValueError):  # Something else has written over the status.
            return {}

    def beat_now(self) -> None:
        self._wake.set()

    def join(self) -> None:
        """Waits until the server knows this role, and sets `starts`."""

        def own_records() -> list[dict[str, Any]]:
            started = time.monotonic()
            status = self.status() if self.server_id is not None else None
            records = [role for role in status["roles"] if role["instance"] == self._instance] if status else []
            if not records:
                time.sleep(max(POLL_SECONDS * (self._rate.patience - 1), self._pause_after(started)))
            return records

        self.starts = int(self.wait(Activity.FOR_SERVER, "", own_records)[0]["starts"])
        self._has_joined = True
        self.doing(Activity.STARTING)

    @contextlib.contextmanager
    def beating(self) -> Iterator["HeartbeatSender"]:
        """Runs the threads until the block ends, and then tells the servers that the role has left."""

        def samples() -> Iterator[prometheus.Sample]:
            return prometheus.of_role(self._heartbeat(self._first))

        with self._meter.running(), prometheus.serving(self._runtime, self._role, self._name, samples):
            # A thread for each shard, so that a frozen one delays no other's heartbeats.
            for shard in self._shards:
                start_thread("heartbeat", self._run, shard)
            start_thread("await the end", self._await_end_of_training)
            try:
                yield self
            finally:
                self._closed = True
                for shard in self._shards:
                    shard.link.part(messages.encode(self._heartbeat(shard, left=True)))

    def _run(self, shard: _Shard) -> None:
        clock = AwakeClock()
        while not self._closed:
            started = time.monotonic()
            try:
                self._beat(shard, clock.tick())
            except RunError as error:
                self._stop.request(error)
            # Each wake asks a server that is late to confirm whether it is alive. Fewer wakes let it catch up.
            pause = max(_BEAT_SECONDS, min(self._rate.home_period, shard.link.period))
            if shard.link.server_id is None:
                pause = 2 * POLL_SECONDS
            self._wake.wait(max(pause, self._pause_after(started)))
            self._wake.clear()

    def _pause_after(self, started: float) -> float:
        """Returns how long a collector backs off, after calls that began at `started`.

        Slow answers mean a busy server, as when a thousand collectors start together, and retries would keep it busy.
        """
        is_in_small_run = self._has_joined and not self._rate.home_period  # There, a pause would pass for silence.
        if self._home is None or is_in_small_run:
            return 0.0
        return min(_BACKOFF_FACTOR * (time.monotonic() - started), _LONGEST_PAUSE_SECONDS)

    def _beat(self, shard: _Shard, elapsed: float) -> None:
        """Sends one heartbeat, and reads the status if that is due."""
        link = shard.link
        if shard is self._first:
            self._check_progress(elapsed)
        was_missed = link.unreachable >= _MISSED_SECONDS
        try:
            link.watch(elapsed)
        except Unreachable as error:
            shard.status = None
            self._explain_absence(shard, error)
            return
        shard.absence.restart()
        if was_missed:
            message = f"reached the replay server at {link.connection.address} again."
            log.warning(message, extra={"topic": Topic.SERVER_FOUND})
        if not self._closed:
            link.beat(lambda: messages.encode(self._heartbeat(shard)), self._heartbeat_period(shard))
        if time.monotonic() >= shard.read_at + self._status_period(shard):
            shard.status = self.status() if shard is self._first else try_read_status(link.connection)
            shard.read_at = time.monotonic()
        if shard is self._first:
            self._explain_wait()

    def _heartbeat_period(self, shard: _Shard) -> float:
        if self._home is None:
            return 0.0
        return self._rate.home_period if shard.index == self._home else self._rate.away_period

    def _status_period(self, shard: _Shard) -> float:
        """Returns the seconds between readings of a shard's status: the least that any of its uses asks for."""
        periods = [math.inf]
        if self._resources_taken is not None and self._runtime.resource_seconds:
            periods.append(self._runtime.resource_seconds)
        if shard is self._first and self._status_taken is not None:
            periods.append(_STATUS_SECONDS + self._rate.home_period)
        if shard is self._first and self._home is not None:
            # The first collectors join a small run. They count the roles again, ever less often, as that is costly.
            age = shard.read_at - self._started_at
            periods.append(min(max(age, _FIRST_RECOUNT_SECONDS), _LONGEST_RECOUNT_SECONDS))
        return min(periods)

    def _check_progress(self, elapsed: float) -> None:
        """Measures the stall, and raises `Hung` if distrl's own work has stopped. `EnvWatch` looks after the env's."""
        doing = self._doing
        activity = doing[0]
        if activity in ACTING:
            progress = env_progress.beats[0]
        elif activity in WAITS:  # A learner counts steps while its table warms up, and is waiting all the same.
            progress = None
        else:
            progress = (self.counters().get("env_steps"), self.updates)
        is_own_work = activity in (*ACTING, Activity.TRAINING) and not env_progress.inside
        self._stall.advance((doing, progress), elapsed, is_own_work)
        if not self._stall.seconds:
            self._wait_timer.restart()
        usual = max(_LEAST_UPDATE_SECONDS, 10 * self._stall.longest) if self.updates > 1 else _FIRST_UPDATE_SECONDS
        limit = self._runtime.update_timeout or usual
        if is_own_work and self._stall.seconds > limit:
            call = "update" if activity == Activity.TRAINING else "call of the policy"
            fix = "If it is only slow, raise Runtime.update_timeout."
            raise Hung(f"This role has been in one {call} for {limit:g} s. {fix}", env_progress.main_stack())

    def _explain_wait(self) -> None:
        """Logs why the role waits for another, if it has for long enough."""
        activity, table, _ = self._doing
        if activity not in WAITS or not self._wait_timer.is_due() or self._stop.reason:
            return
        if status := self.status():
            message = explain.explain_wait(status, activity, table)
            if explain.waits_for_start(status, activity):
                log.info(message)
            else:
                log.warning(message, extra={"topic": Topic.OTHER if activity == Activity.FOR_CLIENTS else Topic.WAIT})

    def _explain_absence(self, shard: _Shard, error: Unreachable) -> None:
        """Logs that a server does not answer. Raises if it is the first, and has been away for too long."""
        address = shard.link.connection.address
        limit = self._runtime.connect_timeout
        is_due = shard.absence.is_due() and not self._stop.reason
        if shard is self._first:
            self._wait_timer.restart()  # A server that has just come back knows too little to explain a wait.
            if shard.link.absent > limit:
                raise giving_up(address, error, limit)
            if is_due:
                log.warning(waiting(address, error, limit - shard.link.absent), extra={"topic": Topic.SERVER_LOST})
        elif is_due:
            log.warning(f"going on without the replay shard at {address}: {error}. It is used again once it answers.")

    def _await_end_of_training(self) -> None:
        """Requests a stop once the status has an outcome that is in `stops_on`.

        The table `ended` repeats that outcome, and is empty until there is one. So a request for it waits in the
        server, and a thousand collectors learn of the end at once without polling the status.
        """
        connection = self._first.link.connection
        while not (self._closed or self._stop.reason):
            with contextlib.suppress(Unreachable, NoSuchTable):
                if self.stops_on and self.server_id is not None:
                    list(connection.sample(tables.ENDED, 1, wait=None))
                    ended = read_document(connection, tables.ENDED, lambda ended: isinstance(ended["outcome"], str))
                    if ended and ended["outcome"] in self.stops_on and connection.info().id == self.server_id:
                        self._stop.request(Ended(f"training has {ended['outcome']}."))
            time.sleep(_BEAT_SECONDS + self._rate.home_period)

    def _heartbeat(self, shard: _Shard, left: bool = False) -> Heartbeat:
        """Returns the role's record as it stands, for one server."""
        # Readers blame a stall while acting on the env, so one in the policy is left out.
        is_in_policy = self.activity in ACTING and not env_progress.inside
        return self.heartbeat(
            self._role,
            self._name,
            stalled=0.0 if is_in_policy else self._stall.seconds,
            left=left,
            shard=shard.index,
            resources=self._meter.latest,
            period=self._heartbeat_period(shard),
        )
