"""Adds collectors to a local run for as long as they help and fit, for `--num_collectors=auto`."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from distrl.config.env_description import EnvDescription
from distrl.launch.children import Child
from distrl.launch.supervisor import Supervisor
from distrl.monitoring import explain
from distrl.monitoring.reporter import Activity
from distrl.monitoring.resources import usage_of
from distrl.monitoring.status import Status
from distrl.system.machine import memory, usable_cores

MOST_COLLECTORS = 64
_WINDOW_SECONDS = 3.0  # Of one measurement.
_LEAST_GAIN = 0.25  # Of what the new collectors would have added, had each been as fast as the earlier ones.
_BUSY_LEARNER = 0.8  # The share of its time from which a learner has no use for more steps.
_SHARE_OF_MEMORY = 0.5  # Of what is free. Replay may still grow.


class Load(NamedTuple):
    """What a run and its machine have done during one measurement."""

    collectors: int
    steps_per_second: float  # Of all collectors.
    collecting: float  # The share of their time in which they did not wait.
    training: float  # The same for the learners.
    cores_each: float  # That a collector kept busy, with its workers.
    free_cores: float
    bytes_each: float
    free_bytes: float


def have_helped(load: Load, earlier: Load) -> bool:
    """Returns whether the latest collectors have added enough steps. `earlier` is the load before they came."""
    expected = earlier.steps_per_second * (load.collectors / earlier.collectors - 1)
    return load.steps_per_second - earlier.steps_per_second >= _LEAST_GAIN * expected


def more_collectors(load: Load) -> tuple[int, str]:
    """Returns how many collectors to add, and why not more."""
    count = load.collectors
    if load.training > min(load.collecting, _BUSY_LEARNER) or load.collecting < 0.5:
        return 0, "collecting is not the bottleneck"
    room = {
        f"{MOST_COLLECTORS} is the most": MOST_COLLECTORS - count,
        "the cores are busy": round(load.free_cores / max(load.cores_each, 0.01)),
        "memory is short": int(_SHARE_OF_MEMORY * load.free_bytes / max(load.bytes_each, 1)),
    }
    reason = min(room, key=room.__getitem__)
    return max(0, min(room[reason], 3 * count)), reason


class _Counters(NamedTuple):
    """Running totals, of which two make a `Load`."""

    time: float
    env_steps: int
    collectors_cpu: float  # In seconds, as are the others.
    run_cpu: float
    machine_idle: float


class Growth:
    """Measures a run again and again, and starts more collectors with `start`, which takes a task's number.

    The supervisor gets a new collector once that has joined. So one that cannot make its env, as when licences have run
    out, only ends the growth.
    """

    def __init__(self, supervisor: Supervisor, start: Callable[[int], Child], root: Path) -> None:
        self._root = root
        self._supervisor = supervisor
        self._start = start
        self._joining: list[Child] = []
        self._next_task = 1
        self._has_ended = False  # Whether it will add no more.
        self._began: _Counters | None = None
        self._earlier: Load | None = None  # Before the latest collectors came, until they have been judged.
        self._cores_each = 0.0  # The most since the count changed. After a pause, a collector looks cheaper than it is.
        self._said_count = 0  # The count in the latest message about keeping one.

    def check(self, status: Status | None) -> None:
        """Admits the collectors that have joined, and adds more if a measurement is complete and says so."""
        alive = explain.alive(status, "collect") if status else []
        self._admit([child for child in self._joining if any(map(child.has_sent, alive))])
        collectors = [child for child in self._supervisor.children if child.role == "collect"]
        if not status or self._has_ended or self._joining or not _is_steady(status, len(collectors)):
            self._began = None
            return
        if self._began and time.monotonic() < self._began.time + _WINDOW_SECONDS:
            return
        began, self._began = self._began, self._read(status, collectors)
        if began:
            self._decide(_load(began, self._began, status, collectors))

    def close(self) -> None:
        """Ends the collectors that have not joined. They have nothing to save."""
        for child in self._joining:
            child.close()

    def _admit(self, joined: Sequence[Child]) -> None:
        self._supervisor.children += joined
        for child in list(self._joining):
            if child in joined:
                self._joining.remove(child)
            elif child.exit_code is not None:
                self._joining.remove(child)
                if child.exit_code and not self._has_ended:
                    self._end(f"Adding no more collectors, since {child.name} failed. See {child.log}.")
                self._has_ended = True
                child.close()

    def _decide(self, load: Load) -> None:
        self._cores_each = max(self._cores_each, load.cores_each)
        added, reason = more_collectors(load._replace(cores_each=self._cores_each))
        count = load.collectors
        earlier, self._earlier = self._earlier, None
        if earlier and not have_helped(load, earlier):
            self._end(f"Keeping {count} collectors, since the latest ones have added little.")
        elif added and (env := EnvDescription.stored(self._root)) and env.is_external:
            self._end("Keeping 1 collector, since clients choose their collector.")
        elif added:
            self._supervisor.say(f"Collecting is the bottleneck: going from {count} to {count + added} collectors.")
            self._joining = [self._start(self._next_task + number) for number in range(added)]
            self._next_task += added
            self._earlier = load
            self._cores_each = 0.0
        elif count != self._said_count:
            self._said_count = count
            self._supervisor.say(f"Keeping {count} collector{'s' * (count > 1)} for now, since {reason}.")

    def _end(self, message: str) -> None:
        self._has_ended = True
        self._supervisor.say(message)

    def _read(self, status: Status, collectors: Sequence[Child]) -> _Counters:
        steps = sum(role["env_steps"] for role in explain.alive(status, "collect"))
        everyone = self._supervisor.children
        return _Counters(time.monotonic(), steps, _usage(collectors)[0], _usage(everyone)[0], psutil.cpu_times().idle)


def _is_steady(status: Status, collectors: int) -> bool:
    """Returns whether every role is at work and replay has warmed up, so that the run's speed says something."""
    if explain.warming_up(status):
        return False
    at_work = (Activity.COLLECTING, Activity.FOR_ROOM)
    working = [role for role in explain.alive(status, "collect") if role["activity"] in at_work]
    learners = explain.alive(status, "train")
    return len(working) == collectors and bool(learners) and not any(map(explain.is_starting, learners))


def _load(began: _Counters, ended: _Counters, status: Status, collectors: Sequence[Child]) -> Load:
    seconds, steps, collectors_cpu, run_cpu, idle = (new - old for old, new in zip(began, ended, strict=True))
    count = len(collectors)
    return Load(
        collectors=count,
        steps_per_second=steps / seconds,
        collecting=explain.time_share(explain.alive(status, "collect"), Activity.COLLECTING),
        training=explain.time_share(explain.alive(status, "train"), Activity.TRAINING),
        cores_each=collectors_cpu / seconds / count,
        # The machine's idle time knows of other programs, and the run's own use knows of a container's quota.
        free_cores=min(idle / seconds, usable_cores() - run_cpu / seconds),
        bytes_each=_usage(collectors)[1] / count,
        free_bytes=memory().free,
    )


def _usage(children: Sequence[Child]) -> tuple[float, int]:
    """Returns the CPU seconds so far and the bytes now of these roles, with the processes that they have started."""
    seconds, size = 0.0, 0
    for child in children:
        with contextlib.suppress(psutil.Error):
            own_seconds, own_size = usage_of(psutil.Process(child.process.pid))
            seconds += own_seconds
            size += own_size
    return seconds, size
