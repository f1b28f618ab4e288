"""A role's heartbeat thread. It watches the servers, tells them what the role is doing, and explains every wait."""

import collections
import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from distrl.config.run_spec import RunSpec
from distrl.core import pulse
from distrl.core.errors import Hung, RunError
from distrl.core.notices import Topic
from distrl.core.stop import Ended, Stop
from distrl.core.threads import start_thread
from distrl.monitoring import explain, prometheus, resources
from distrl.monitoring.crowd import Crowd
from distrl.monitoring.env_watch import main_stack
from distrl.monitoring.link import Link, giving_up, waiting
from distrl.monitoring.status import Status, read_document, read_status
from distrl.replay import messages, tables
from distrl.replay.messages import Activity, Heartbeat
from distrl.replay.tables import NoSuchTable, Tables, Unreachable

_BEAT_SECONDS = 0.5
_NEWS_SECONDS = 0.9
_POLL_SECONDS = 0.05
_FIRST_WORD_SECONDS = 5.0
_NEXT_WORD_SECONDS = 10.0
_NEXT_SHARD_WORD_SECONDS = 60.0
_LONGEST_TICK = 5.0
_FIRST_COUNT_SECONDS, _LONGEST_COUNT_SECONDS = 15.0, 600.0
_LEAST_UPDATE_SECONDS, _FIRST_UPDATE_SECONDS = 600.0, 3600.0  # The first also traces and compiles.
_ACTING = (Activity.COLLECTING, Activity.EVALUATING)

log = logging.getLogger(__name__)


class HeartbeatSender:
    """The main thread says what it is `doing`. `counters` is called from the other thread, for each heartbeat."""

    def __init__(
        self,
        shards: Sequence[Tables],
        role: Literal["collect", "train", "eval"],
        name: str,
        run_spec: RunSpec,
        stop: Stop,
        home: int | None = None,
    ) -> None:
        """A collector has a `home` shard, which alone hears from it often when the run is large."""
        self.counters: Callable[[], dict[str, Any]] = dict
        self.outcome: Literal["finished", "diverged"] | None = None  # The learner sets it.
        self.device: str | None = None  # And this.
        self.updates = 0  # Calls that the learner has begun.
        self.stops_on: set[str] = set()  # The outcomes of training that leave this role nothing to do.
        self._role, self._name, self._run_spec, self._stop = role, name, run_spec, stop
        self._links = [Link(shard, run_spec) for shard in shards]
        self._connection, self._home = shards[0], home
        self._crowd, self._born = Crowd(), time.monotonic()
        self._count_due = self._born + _FIRST_COUNT_SECONDS
        self._instance = secrets.token_hex(8)
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._doing = (Activity.STARTING, "", time.monotonic())
        self._switching = threading.Lock()  # Prometheus takes any dip in a counter for a restart.
        self._progress: Any = None
        self._stalled = self._latest_stall = self._longest = 0.0
        self._explained: dict[Link, float] = {}
        self._wake, self._closed = threading.Event(), False
        self._meter = resources.Meter(run_spec.runtime.resource_seconds, uses_gpu=role == "train")
        self._statuses: dict[Link, Status] = {}
        self._reads_status = False
        self._news: collections.deque[Status | None] = collections.deque(maxlen=1)
        self._news_due: float | None = None
        self._status_due = dict.fromkeys(self._links, 0.0)

    @property
    def server_id(self) -> int | None:
        """Changes when the first server restarts."""
        return self._links[0].server_id

    @property
    def activity(self) -> Activity:
        return self._doing[0]

    def doing(self, activity: Activity, table: str = "") -> None:
        before, before_table, since = self._doing
        if (activity, table) != (before, before_table):
            with self._switching:
                self._doing = (activity, table, now := time.monotonic())
                self._seconds[before] += now - since

    def seconds(self) -> dict[str, float]:
        """Spent on each activity so far."""
        with self._switching:
            activity, _, since = self._doing
            return dict(self._seconds) | {activity: self._seconds.get(activity, 0.0) + time.monotonic() - since}

    def wait(self, activity: Activity, table: str, ready: Callable[[], Any]) -> Any:
        """Polls `ready` until it returns something, and returns that. Raises the reason if the role must stop."""
        self.doing(activity, table)
        while not (result := ready()):
            self._stop.check()
            time.sleep(_POLL_SECONDS)
        return result

    def status(self) -> Status | None:
        try:
            status = read_status(self._connection)
        except (Unreachable, NoSuchTable):
            return None
        if status:
            self._crowd = Crowd(len(status["roles"]))
        return status

    def take_status(self) -> Status | None:
        """A new one about once a second. Only the first call waits for it, and starts the reading."""
        if self._news_due is None:
            self._news_due = time.monotonic() + _NEWS_SECONDS
            return self.status()
        return self._news.pop() if self._news else None

    def take_resources(self) -> dict[str, float]:
        """The whole run's use of its machines, once for each `resource_seconds`. The first call starts the reading."""
        self._reads_status = True
        if not (first := self._statuses.pop(self._links[0], None)):
            return {}
        try:
            usages = [(role["role"], role["resources"]) for role in first["roles"] if role["state"] == "alive"]
            servers = [("replay", status["resources"]) for status in (first, *self._statuses.copy().values())]
            return resources.by_role(usages + servers)
        except (TypeError, KeyError, AttributeError, ValueError):  # Something else has written over the status.
            return {}

    def join(self) -> int:
        """Waits until the server knows this role, and returns how often it has seen one of this name start before."""

        def own_entry() -> list[dict[str, Any]]:
            time.sleep(_POLL_SECONDS * (self._crowd.patience - 1))
            status = self.status() if self.server_id is not None else None
            return [role for role in status["roles"] if role["instance"] == self._instance] if status else []

        starts = self.wait(Activity.FOR_SERVER, "", own_entry)[0]["starts"]
        self.doing(Activity.STARTING)
        return int(starts)

    def beat_now(self) -> None:
        self._wake.set()

    @contextlib.contextmanager
    def beating(self) -> Iterator["HeartbeatSender"]:
        def samples() -> Iterator[prometheus.Sample]:
            return prometheus.of_role(self._heartbeat(left=False))

        with self._meter.running(), prometheus.serving(self._run_spec.runtime, self._role, self._name, samples):
            # A thread for each shard, so that a frozen one delays no other's heartbeats.
            for link in self._links:
                beat = self._beat if link is self._links[0] else self._beat_shard
                start_thread("heartbeat", self._run, link, beat)
            start_thread("await the end", self._await_ending)
            try:
                yield self
            finally:
                self._closed = True
                for link in self._links:
                    link.part(messages.encode(self._heartbeat(left=True, link=link)))

    def _run(self, link: Link, beat: Callable[[Link, float], None]) -> None:
        before = time.monotonic()
        while not self._closed:
            # If this process was frozen, that time is no sign of a dead server or a hung env.
            elapsed, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
            try:
                beat(link, elapsed)
                self._read_status(link)
            except RunError as error:
                self._stop.request(error)
            # A late answer from a busy server is followed by a question. Fewer of those let it catch up.
            pause = max(_BEAT_SECONDS, min(self._crowd.home_period, link.period))
            self._wake.wait(2 * _POLL_SECONDS if link.server_id is None else pause)
            self._wake.clear()

    def _beat(self, link: Link, elapsed: float) -> None:
        progress = (self._doing, self._progress_mark())
        self._stalled = self._stalled + elapsed if progress == self._progress else 0.0
        self._progress = progress
        self._check_not_hung()
        try:
            self._greet(link, elapsed)
        except Unreachable as error:
            self._lose_server(link, error)
            return
        if self._news_due and time.monotonic() > self._news_due:
            self._news_due = time.monotonic() + _NEWS_SECONDS + self._crowd.home_period
            self._news.append(self.status())
        if self._home is not None:
            self._count_the_crowd()
        activity, table, _ = self._doing
        patience = 1.0 if self._home is None else self._crowd.patience
        if activity.is_wait and self._may_speak(link, self._stalled, patience=patience) and (status := self.status()):
            level = logging.INFO if explain.waits_for_start(status, activity) else logging.WARNING
            topic = Topic.WAIT if level == logging.WARNING and activity != Activity.FOR_CLIENTS else Topic.OTHER
            log.log(level, explain.explain_wait(status, activity, table), extra={"topic": topic})

    def _count_the_crowd(self) -> None:
        """The first collectors join a small run. They look again, ever less often, since a large status is dear."""
        if (now := time.monotonic()) > self._count_due:
            self._count_due = now + min(now - self._born, _LONGEST_COUNT_SECONDS)
            self.status()

    def _beat_shard(self, link: Link, elapsed: float) -> None:
        try:
            self._greet(link, elapsed)
        except Unreachable as error:
            if self._may_speak(link, link.unreachable, every=_NEXT_SHARD_WORD_SECONDS):
                address = link.connection.address
                log.warning(
                    f"going on without the replay shard at {address}: {error}. It is used again once it answers."
                )

    def _greet(self, link: Link, elapsed: float) -> None:
        was_missed = link.unreachable >= _FIRST_WORD_SECONDS
        link.watch(elapsed)
        if was_missed:
            log.warning(
                f"reached the replay server at {link.connection.address} again.", extra={"topic": Topic.SERVER_FOUND}
            )
        if not self._closed:
            link.beat(lambda: messages.encode(self._heartbeat(left=False, link=link)), self._period(link))

    def _period(self, link: Link) -> float:
        if self._home is None:
            return 0.0
        return self._crowd.home_period if link is self._links[self._home] else self._crowd.away_period

    def _read_status(self, link: Link) -> None:
        period = self._run_spec.runtime.resource_seconds
        if period and self._reads_status and time.monotonic() >= self._status_due[link]:
            self._status_due[link] = time.monotonic() + period
            self._statuses.pop(link, None)
            with contextlib.suppress(Unreachable, NoSuchTable):
                if not link.unreachable and (status := read_status(link.connection)):
                    self._statuses[link] = status

    def _progress_mark(self) -> Any:
        activity = self._doing[0]
        if activity in _ACTING:
            return pulse.beats[0]
        # A learner counts steps while its table warms up, and is waiting all the same.
        return None if activity.is_wait else (self.counters().get("env_steps"), self.updates)

    def _check_not_hung(self) -> None:
        """In distrl's own work. `EnvWatch` looks after the env's."""
        activity = self._doing[0]
        if activity not in (*_ACTING, Activity.TRAINING) or pulse.inside:
            return
        if not self._stalled:
            self._longest, self._latest_stall = max(self._longest, self._latest_stall), 0.0
            return
        self._latest_stall = self._stalled
        usual = max(_LEAST_UPDATE_SECONDS, 10 * self._longest) if self.updates > 1 else _FIRST_UPDATE_SECONDS
        limit = self._run_spec.runtime.update_timeout or usual
        if self._stalled > limit:
            call = "update" if activity == Activity.TRAINING else "call of the policy"
            fix = "If it is only slow, raise Runtime.update_timeout."
            raise Hung(f"This role has been in one {call} for {limit:g} s. {fix}", main_stack())

    def _await_ending(self) -> None:
        """The table is empty until training first ends, and a request for it waits in the server."""
        while not (self._closed or self._stop.reason):
            with contextlib.suppress(Unreachable, NoSuchTable):
                if self.stops_on and self.server_id is not None:
                    list(self._connection.sample(tables.ENDED, 1, wait=None))
                    self._check_ending()
            time.sleep(_BEAT_SECONDS + self._crowd.home_period)

    def _check_ending(self) -> None:
        ended = read_document(self._connection, tables.ENDED, lambda ended: isinstance(ended["outcome"], str))
        if ended and ended["outcome"] in self.stops_on and self._connection.info().id == self.server_id:
            self._stop.request(Ended(f"training has {ended['outcome']}."))

    def _lose_server(self, link: Link, error: Unreachable) -> None:
        address, limit = self._connection.address, self._run_spec.runtime.connect_timeout
        if link.absent > limit:
            raise giving_up(address, error, limit)
        if self._may_speak(link, link.unreachable):
            log.warning(waiting(address, error, limit - link.absent), extra={"topic": Topic.SERVER_LOST})

    def _may_speak(self, link: Link, waited: float, every: float = _NEXT_WORD_SECONDS, patience: float = 1.0) -> bool:
        due = self._explained.get(link, 0.0) + min(waited, every * patience)
        if waited < _FIRST_WORD_SECONDS * patience or time.monotonic() < due:
            return False
        self._explained[link] = time.monotonic()
        return not self._stop.reason

    def _heartbeat(self, left: bool, link: Link | None = None) -> Heartbeat:
        counters: dict[str, Any] = {"env_steps": 0, "train_steps": 0, "policies": {}} | self.counters()
        return Heartbeat(
            name=self._name,
            role=self._role,
            instance=self._instance,
            pid=os.getpid(),
            activity=self._doing[0],
            # To others, a stall while acting means a slow env. One in the policy is not that.
            stalled=0.0 if self._doing[0] in _ACTING and not pulse.inside else self._stalled,
            seconds=self.seconds(),
            outcome=self.outcome,
            left=left,
            shard=self._links.index(link) if link else 0,
            resources=self._meter.latest,
            device=self.device,
            updates=self.updates,
            period=self._period(link) if link else 0.0,
            **counters,
        )
