"""The interface through which a role says what it is doing, and reads the run's status."""

import collections
import enum
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from distrl.replay.messages import Heartbeat
from distrl.system.stop import Stop

Status = dict[str, Any]  # What `StatusTracker.status` returns, and `distrl status --json` prints.

POLL_SECONDS = 0.05


class Activity(str, enum.Enum):
    """What a role is doing. The values are what `distrl status` and the metrics show."""

    STARTING = "starting"
    COLLECTING = "collecting"
    TRAINING = "training"
    EVALUATING = "evaluating"
    SAVING = "saving"
    LEAVING = "leaving"
    IN_CALLBACK = "in Experiment.eval_callback"
    IDLE_UNTIL_END = "idle until training ends"
    IDLE_UNTIL_EVAL = "idle until the next eval"
    IDLE_UNTIL_UPDATE = "idle until the next update"
    FOR_SERVER = "waiting for the server"
    FOR_WEIGHTS = "waiting for weights"
    FOR_CLIENTS = "waiting for clients"
    FOR_ROOM = "waiting for room"
    FOR_DATA = "waiting for data"
    FOR_EVAL = "waiting for the final eval"
    FOR_LEARNERS = "waiting for the other learners"
    FOR_WORKERS = "waiting for the other workers"
    FOR_TURN = "waiting for its turn"

    def __str__(self) -> str:
        return self.value


# The activities in which a role waits for another, and says why if that lasts.
WAITS = (
    Activity.FOR_SERVER,
    Activity.FOR_WEIGHTS,
    Activity.FOR_CLIENTS,
    Activity.FOR_ROOM,
    Activity.FOR_DATA,
    Activity.FOR_EVAL,
    Activity.FOR_LEARNERS,
    Activity.FOR_WORKERS,
    Activity.FOR_TURN,
)
# The activities in which a role steps envs.
ACTING = (Activity.COLLECTING, Activity.EVALUATING)


class Reporter:
    """Keeps what a role says about itself, and gives it the run's status.

    This class needs no thread and no server, so it suits roles that take turns in one process. A role with a process
    of its own gets the subclass `HeartbeatSender`, which sends all of this to the servers.

    Attributes:
        counters: Returns the role's `env_steps`, `train_steps` and `policies`. Another thread may call it.
        outcome: How training ended, which the learner sets.
        device: What the learner trains on.
        updates: How many calls of its update the learner has begun.
        stops_on: The outcomes of training that leave this role nothing to do.
        starts: How often a role of this name has started before. It is known from the role's first step on.
    """

    def __init__(self, read_status: Callable[[], Status | None] = lambda: None, stop: Stop | None = None) -> None:
        self.counters: Callable[[], dict[str, Any]] = dict
        self.outcome: Literal["finished", "diverged"] | None = None
        self.device: str | None = None
        self.updates = 0
        self.stops_on: set[str] = set()
        self.starts = 0
        self._instance = secrets.token_hex(8)
        self._read_status = read_status
        self._stop = stop or Stop()
        self._doing = (Activity.STARTING, "", time.monotonic())  # The activity, its table, and since when.
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._switching = threading.Lock()  # `seconds` must never dip, which Prometheus takes for a restart.

    @property
    def server_id(self) -> int | None:
        """A number that changes when the first server restarts."""
        return 0

    @property
    def activity(self) -> Activity:
        """What the role last said that it is doing."""
        return self._doing[0]

    def doing(self, activity: Activity, table: str = "") -> None:
        """Says what the role does from now on. For a wait, `table` names what it waits for."""
        before, before_table, since = self._doing
        if (activity, table) != (before, before_table):
            with self._switching:
                now = time.monotonic()
                self._doing = (activity, table, now)
                self._seconds[before] += now - since

    def seconds(self) -> dict[str, float]:
        """Returns the time spent on each activity so far."""
        with self._switching:
            activity, _, since = self._doing
            return dict(self._seconds) | {activity: self._seconds.get(activity, 0.0) + time.monotonic() - since}

    def heartbeat(self, role: Literal["collect", "train", "eval"], name: str, **fields: Any) -> Heartbeat:
        """Returns the role's record as it stands. `fields` are those that only its sender knows."""
        defaults: dict[str, Any] = {"env_steps": 0, "train_steps": 0, "policies": {}, "stalled": 0.0, "left": False}
        return Heartbeat(
            name=name,
            role=role,
            instance=self._instance,
            pid=os.getpid(),
            activity=self.activity,
            seconds=self.seconds(),
            outcome=self.outcome,
            device=self.device,
            updates=self.updates,
            **defaults | self.counters() | fields,
        )

    def wait(self, activity: Activity, table: str, ready: Callable[[], Any]) -> Any:
        """Polls `ready` until it returns something, and returns that. Raises the reason if the role must stop.

        It blocks, so it is for a role's start-up, and not for its `step`.
        """
        self.doing(activity, table)
        while not (result := ready()):
            self._stop.check()
            time.sleep(POLL_SECONDS)
        return result

    def status(self) -> Status | None:
        """Asks for the run's status now. Returns None if there is none to be had."""
        return self._read_status()

    def take_status(self) -> Status | None:
        """Returns a newer status than last time, or None. Unlike `status`, it is cheap enough for every step."""
        return self.status()

    def take_resources(self) -> dict[str, float]:
        """Returns metrics of the whole run's use of its machines, if there are new ones."""
        return {}

    def beat_now(self) -> None:
        """Passes on what the role has said without the usual delay."""
