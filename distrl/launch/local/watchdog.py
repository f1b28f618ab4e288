"""Watches a local run's roles through its server, and kills one that has gone silent."""

import contextlib
import dataclasses
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from distrl.config.build import RunSettings
from distrl.launch.children import Child
from distrl.launch.supervisor import STEADY_SECONDS
from distrl.monitoring import explain
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import Status, read_status
from distrl.replay.tables import NoSuchTable, Tables, Unreachable

_STATUS_SECONDS = 0.5
_LONGEST_TICK = 3.0
_LONGEST_START_SECONDS = 120.0
_COUNTERS = ("env_steps", "train_steps")


@dataclasses.dataclass
class _Health:
    """Of one process, since its start."""

    joined: bool = False
    silence: float = 0.0
    worked: float = 0.0  # Seconds in which it was neither silent nor hung.


class Watchdog:
    def __init__(self, setup: RunSettings, connection: Tables, learners: Iterable[str]) -> None:
        self.status: Status | None = None
        self._setup, self._connection = setup, connection
        self._status_at, self._answering, self._looked_at = 0.0, False, time.monotonic()
        self._health: dict[int, _Health] = {}
        self._progress = {name: dict.fromkeys(_COUNTERS, 0) for name in learners}  # As each last told it.
        self._failed_at = dict.fromkeys(self._progress, 0)  # Env steps.
        self._begun: set[str] = set()
        self._starting_until = 0.0

    @property
    def slowest(self) -> dict[str, int]:
        return {name: min(counters[name] for counters in self._progress.values()) for name in _COUNTERS}

    @property
    def all_have_begun(self) -> bool:
        """Whether every learner has taken the run on. One that will refuse it shows the restored steps too."""
        return self._begun == self._progress.keys()

    def look(self, children: Sequence[Child], say: Callable[[str], None]) -> None:
        # The port stays open while the server is down, so a question would wait until it timed out.
        self._poll_status(is_down=any(child.role == "replay" and child.exit_code is not None for child in children))
        # If this process was itself suspended, that time counts against nobody.
        elapsed, self._looked_at = min(time.monotonic() - self._looked_at, _LONGEST_TICK), time.monotonic()
        limit = self._setup.runtime.heartbeat_timeout
        for child in children:
            if child.exit_code is None and self._listen(child, elapsed) > limit:
                say(f"{child.name} has been silent for {limit:g} s (Runtime.heartbeat_timeout); killing it.")
                child.send(signal.SIGKILL)
                self._of(child).silence = 0.0

    def is_starting(self, child: Child) -> bool:
        return not self._of(child).joined and not child.is_stopped

    def are_starting(self, children: Sequence[Child]) -> bool:
        """Whether some role has yet to join, or had a moment ago, and nothing has gone wrong."""
        now = time.monotonic()
        running = [child for child in children if child.exit_code is None]
        if any(self.is_starting(child) and now < child.started_at + _LONGEST_START_SECONDS for child in running):
            self._starting_until = now + _LONGEST_TICK
        is_amiss = any(child.failures or child.is_stopped for child in children)
        is_amiss |= bool(self.status and explain.troubles(self.status, "train", "collect", "eval"))
        return now < self._starting_until and not is_amiss

    def is_forgiven(self, child: Child) -> bool:
        """A learner that resumes, works for a while and fails at the same step again is getting nowhere."""
        got_further = True
        if child.role == "train":
            steps = self._progress[child.name]["env_steps"]
            got_further = steps > self._failed_at[child.name] + self._setup.experiment.save_period
            self._failed_at[child.name] = steps
        return got_further and self._of(child).worked >= STEADY_SECONDS

    def trouble(self, child: Child) -> str | None:
        """What the server cannot know about a role."""
        code, health = child.exit_code, self._of(child)
        if code is not None:
            return "restarting" if code else "done"
        if child.role == "env":  # It never talks to the server.
            return "ok"
        if not health.joined:
            return "restarting" if child.failures else None
        return "silent" if child.role == "replay" and health.silence > _LONGEST_TICK else None

    def _of(self, child: Child) -> _Health:
        return self._health.setdefault(child.process.pid, _Health())

    def _listen(self, child: Child, elapsed: float) -> float:
        """Returns the seconds that it has been silent. One that is still starting may take its time."""
        if child.role == "replay":
            heard = working = self._answering
        elif child.role == "env":
            heard = working = not child.is_stopped
        else:
            roles = self.status["roles"] if self.status and self._answering else []
            beats = [x for x in roles if child.has_sent(x) and x["heartbeat_age"] < _LONGEST_TICK + x["period"]]
            heard, working = bool(beats), any(not explain.trouble(role) for role in beats)
        health = self._of(child)
        health.worked += elapsed * working
        health.joined |= heard
        can_tell = health.joined and (self._answering or child.role == "replay")
        health.silence = health.silence + elapsed if not heard and (can_tell or child.is_stopped) else 0.0
        return health.silence

    def _poll_status(self, is_down: bool) -> None:
        if time.monotonic() < self._status_at + _STATUS_SECONDS:
            return
        status = None
        with contextlib.suppress(Unreachable, NoSuchTable):
            status = None if is_down else read_status(self._connection)
        self.status, self._answering, self._status_at = status or self.status, status is not None, time.monotonic()
        for role in status["roles"] if status else ():
            if role["name"] in self._progress and role["state"] == "alive" and role["env_steps"]:
                self._progress[role["name"]] = {name: role[name] for name in _COUNTERS}
                if role["activity"] in (Activity.TRAINING, Activity.FOR_DATA):
                    self._begun.add(role["name"])


_WEIGHT_STEP, _MOST_NICE = 1.25, 19  # Each level of niceness divides a process's share by the first.


class Priorities:
    """Together, the processes that step envs get the weight of one process for each core."""

    def __init__(self, children: Sequence[Child], cores: int) -> None:
        self._children = [child for child in children if child.role in ("collect", "env")]
        crowding = max(1.0, len(self._children) / cores)
        self._nice = min(_MOST_NICE, round(math.log(crowding, _WEIGHT_STEP)))
        self._lowered: set[int] = set()

    def tend(self) -> None:
        """Call it often: children restart, and Linux lets a user change ten sessions a second."""
        for child in self._children if self._nice else ():
            if (pid := child.process.pid) in self._lowered or child.exit_code is not None:
                continue
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, pid, os.nice(0) + self._nice)
            try:
                # Outside a container, Linux first divides the cores among sessions, and each child is one.
                Path(f"/proc/{pid}/autogroup").write_text(str(self._nice))
            except BlockingIOError:
                return
            except OSError:
                pass  # This system has no such groups.
            self._lowered.add(pid)
