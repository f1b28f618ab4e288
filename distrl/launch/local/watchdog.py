"""Watches a local run's processes: kills a role that has gone silent, and keeps collectors from starving the rest."""

import contextlib
import dataclasses
import math
import os
import signal
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from distrl.config.build import RunSettings
from distrl.launch.children import Child
from distrl.launch.local.screen import RoleState
from distrl.launch.supervisor import Say
from distrl.monitoring import explain
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import Status, try_read_status
from distrl.replay.tables import Tables
from distrl.system.waits import STEADY_SECONDS, AwakeClock

_STATUS_SECONDS = 0.5
_SLACK_SECONDS = 3.0  # A delay of this length is no sign of trouble.
_LONGEST_START_SECONDS = 120.0
_COUNTERS = ("env_steps", "train_steps")
_NICE_FACTOR = 1.25  # Each level of niceness divides a process's share of the CPU by this.
_MOST_NICE = 19


@dataclasses.dataclass
class _Health:
    """What is known of one process since its start."""

    has_joined: bool = False
    silent_seconds: float = 0.0
    working_seconds: float = 0.0  # Those in which it was neither silent nor hung.


class Watchdog:
    """Follows the roles through the server's status. `learners` are the names in their heartbeats."""

    def __init__(self, setup: RunSettings, connection: Tables, learners: Iterable[str]) -> None:
        self.status: Status | None = None  # The last that the server gave.
        self._setup = setup
        self._connection = connection
        self._clock = AwakeClock(longest_tick=_SLACK_SECONDS)
        self._polled_at = 0.0
        self._server_answers = False
        self._health: dict[int, _Health] = {}  # By pid.
        self._counters = {name: dict.fromkeys(_COUNTERS, 0) for name in learners}
        self._steps_at_failure = dict.fromkeys(self._counters, 0)
        self._begun: set[str] = set()
        self._starting_until = 0.0

    @property
    def all_have_begun(self) -> bool:
        """Whether every learner has accepted the run. One that will refuse it shows its restored steps too."""
        return self._begun == self._counters.keys()

    def slowest_counters(self) -> dict[str, int]:
        return {name: min(counters[name] for counters in self._counters.values()) for name in _COUNTERS}

    def check(self, children: Sequence[Child], say: Say) -> None:
        """Updates the status, and kills each child that has been silent for `Runtime.heartbeat_timeout`."""
        # The port stays open while the server is down, so a request would wait until it timed out.
        self._poll_status(is_down=any(child.role == "replay" and child.exit_code is not None for child in children))
        elapsed = self._clock.tick()
        limit = self._setup.runtime.heartbeat_timeout
        for child in children:
            if child.exit_code is not None:
                continue
            health = self._update_health(child, elapsed)
            if health.silent_seconds > limit:
                say(f"{child.name} has been silent for {limit:g} s (Runtime.heartbeat_timeout); killing it.")
                child.send(signal.SIGKILL)
                health.silent_seconds = 0.0

    def is_starting(self, child: Child) -> bool:
        return not self._health_of(child).has_joined and not child.is_stopped

    def are_starting(self, children: Sequence[Child]) -> bool:
        """Returns whether some role has yet to join, or had a moment ago, and nothing has gone wrong."""
        now = time.monotonic()
        running = [child for child in children if child.exit_code is None]
        if any(self.is_starting(child) and now < child.started_at + _LONGEST_START_SECONDS for child in running):
            self._starting_until = now + _SLACK_SECONDS
        has_trouble = any(child.backoff.failures or child.is_stopped for child in children)
        has_trouble |= bool(self.status and explain.troubles(self.status, "train", "collect", "eval"))
        return now < self._starting_until and not has_trouble

    def is_forgiven(self, child: Child) -> bool:
        """Returns whether a child that has just failed had made progress since its earlier failures.

        A learner that resumes, works for a while and fails at the same step again has made none.
        """
        got_further = True
        if child.role == "train":
            steps = self._counters[child.name]["env_steps"]
            got_further = steps > self._steps_at_failure[child.name] + self._setup.experiment.save_period
            self._steps_at_failure[child.name] = steps
        return got_further and self._health_of(child).working_seconds >= STEADY_SECONDS

    def state_of(self, child: Child) -> RoleState | None:
        """Returns a role's state where the server cannot know it, or else None."""
        code = child.exit_code
        health = self._health_of(child)
        if code is not None:
            return RoleState.RESTARTING if code else RoleState.DONE
        if child.role == "env":  # It never talks to the server.
            return RoleState.OK
        if not health.has_joined:
            return RoleState.RESTARTING if child.backoff.failures else None
        return RoleState.SILENT if child.role == "replay" and health.silent_seconds > _SLACK_SECONDS else None

    def _health_of(self, child: Child) -> _Health:
        return self._health.setdefault(child.process.pid, _Health())

    def _update_health(self, child: Child, elapsed: float) -> _Health:
        """Counts `elapsed` seconds as work, as silence or as neither. A role that is starting may take its time."""
        if child.role == "replay":
            is_heard = is_working = self._server_answers
        elif child.role == "env":
            is_heard = is_working = not child.is_stopped
        else:
            roles = self.status["roles"] if self.status and self._server_answers else []
            beats = [x for x in roles if child.has_sent(x) and x["heartbeat_age"] < _SLACK_SECONDS + x["period"]]
            is_heard = bool(beats)
            is_working = any(not explain.trouble(beat) for beat in beats)
        health = self._health_of(child)
        health.working_seconds += elapsed if is_working else 0.0
        health.has_joined |= is_heard
        would_be_heard = health.has_joined and (self._server_answers or child.role == "replay")
        is_silent = not is_heard and (would_be_heard or child.is_stopped)
        health.silent_seconds = health.silent_seconds + elapsed if is_silent else 0.0
        return health

    def _poll_status(self, is_down: bool) -> None:
        if time.monotonic() < self._polled_at + _STATUS_SECONDS:
            return
        status = None if is_down else try_read_status(self._connection)
        self._polled_at = time.monotonic()
        self._server_answers = status is not None
        if not status:
            return
        self.status = status
        for role in status["roles"]:
            if role["name"] in self._counters and role["state"] == "alive" and role["env_steps"]:
                self._counters[role["name"]] = {name: role[name] for name in _COUNTERS}
                if role["activity"] in (Activity.TRAINING, Activity.FOR_DATA):
                    self._begun.add(role["name"])


class Priorities:
    """Lowers the priority of the processes that step envs, until together they weigh one process for each core.

    Many collectors would otherwise crowd out the server and the learner, which they all wait for.
    """

    def __init__(self, children: Sequence[Child], cores: int) -> None:
        self._children = children  # More may be added to it.
        self._cores = cores
        self._lowered: dict[int, int] = {}  # The niceness of each process.

    def apply(self) -> None:
        """Lowers those that are new. Call it often: children restart, and Linux allows only ten changes a second."""
        children = [child for child in self._children if child.role in ("collect", "env")]
        per_core = max(1.0, len(children) / self._cores)
        nice = min(_MOST_NICE, round(math.log(per_core, _NICE_FACTOR)))
        for child in children:
            pid = child.process.pid
            if self._lowered.get(pid, 0) == nice or child.exit_code is not None:
                continue
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, pid, os.nice(0) + nice)
            try:
                # Outside a container, Linux first divides the cores among sessions, and each child is one.
                Path(f"/proc/{pid}/autogroup").write_text(str(nice))
            except BlockingIOError:
                return
            except OSError:
                pass  # This system has no such groups.
            self._lowered[pid] = nice
