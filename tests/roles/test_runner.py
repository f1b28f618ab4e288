"""Roles that take turns, and the reporter that needs no thread."""

import contextlib
import threading
import types

import pytest

from distrl.core.errors import Diverged, Interrupted
from distrl.monitoring.reporter import Activity, Reporter
from distrl.roles.runner import run_role, take_turns
from distrl.system.stop import Stop


class Scripted:
    """A role whose steps return, or raise, the entries of `script`."""

    def __init__(self, name, events, *script):
        self.name = name
        self.events = events
        self.script = list(script)

    @property
    def done(self):
        return not self.script

    def step(self):
        self.events.append(self.name)
        if isinstance(result := self.script.pop(0), Exception):
            raise result
        return result

    def wait(self):
        self.events.append("wait")

    def counters(self):
        return {"env_steps": 7}

    def close(self, error):
        self.events.append((self.name, error))


def test_roles_take_turns_until_all_are_done_and_wait_only_when_none_has_work():
    events = []
    take_turns([Scripted("a", events, True, False, True), Scripted("b", events, False, False)])
    assert events == ["a", "b", "a", "b", "wait", "a", ("a", None), ("b", None)]


def test_turns_end_at_a_condition():
    events = []
    take_turns([Scripted("a", events, True, True)], until=lambda: events)
    assert events == ["a", ("a", None)]


def test_every_role_is_closed_with_the_error_of_one():
    events = []
    error = Diverged()
    with pytest.raises(Diverged):
        take_turns([Scripted("a", events, error), Scripted("b", events, True)])
    assert events == ["a", ("a", error), ("b", error)]


def test_a_role_that_is_stopped_while_it_joins_is_closed_before_its_last_heartbeat():
    events = []
    reason = Interrupted(15)

    @contextlib.contextmanager
    def beating():
        try:
            yield
        finally:
            events.append("left")

    stop = Stop()
    heartbeat = types.SimpleNamespace(beating=beating, join=lambda: stop.request(reason))
    with pytest.raises(Interrupted):
        run_role(lambda: Scripted("a", events, True), heartbeat, stop)
    assert events == [("a", reason), "left"]
    assert heartbeat.counters() == {"env_steps": 7}


def test_the_plain_reporter_times_activities_and_gives_a_status_without_a_thread():
    threads = set(threading.enumerate())
    reporter = Reporter(read_status=lambda: {"roles": []})
    reporter.doing(Activity.TRAINING)
    assert reporter.seconds().keys() == {Activity.STARTING, Activity.TRAINING}
    assert reporter.take_status() == {"roles": []}
    assert set(threading.enumerate()) <= threads
