"""What a sender concludes from its role's progress. No server is needed for that."""

import time
import types

import pytest

from distrl.core.errors import Hung
from distrl.core.experiment import Runtime
from distrl.monitoring import heartbeat
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import SILENT_SECONDS
from distrl.system.stop import Stop


@pytest.fixture
def sender(monkeypatch):
    monkeypatch.setattr(heartbeat, "Link", lambda *_: types.SimpleNamespace(unreachable=0.0))
    return heartbeat.HeartbeatSender([None], "train", "train", types.SimpleNamespace(runtime=Runtime()), Stop())


def update(sender, seconds):
    sender.doing(Activity.TRAINING)
    sender.updates += 1
    sender._check_progress(0.0)
    sender._check_progress(seconds)


def test_an_update_may_take_ten_times_as_long_as_the_longest_before_it(sender):
    update(sender, 100)
    update(sender, 1)
    sender._check_progress(998)
    with pytest.raises(Hung, match="in one update for 1000 s"):
        sender._check_progress(2)


def test_a_collector_backs_off_from_a_slow_server_until_it_knows_that_the_run_is_small(sender):
    assert sender._pause_after(time.monotonic() - 2) == 0
    sender._home = 0
    assert 2 <= sender._pause_after(time.monotonic() - 0.2) < SILENT_SECONDS
    assert sender._pause_after(time.monotonic() - 60) < SILENT_SECONDS
    sender._has_joined = True
    assert sender._pause_after(time.monotonic() - 2) == 0


def test_a_wait_is_never_a_hang(sender):
    sender.doing(Activity.FOR_DATA)
    sender._check_progress(0.0)
    sender._check_progress(1e6)
    update(sender, 1)
    with pytest.raises(Hung, match="for 3600 s"):
        sender._check_progress(3600)
