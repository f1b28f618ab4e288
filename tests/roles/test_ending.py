import threading

from distrl.core.experiment import Runtime
from distrl.roles.replay.server import Ending
from distrl.system.stop import Stop, start_thread, stop_if_a_thread_fails

RUNTIME = Runtime(connect_timeout=60)


def status(*shards):
    roles = [{"state": "alive", "heartbeat_age": 0, "period": 0, "shard": shard} for shard in shards]
    return {"outcome": None, "tables": {}, "roles": roles}


def test_a_further_shard_that_has_missed_the_end_leaves_even_after_a_restart(tmp_path):
    assert not Ending(RUNTIME, tmp_path).has_come(status(1), 0)
    assert Ending.shard_timeout(tmp_path) == 60
    restarted = Ending(RUNTIME, tmp_path)
    assert [restarted.has_come(status(), now) for now in (59, 61)] == [False, True]


def test_the_first_server_waits_for_its_roles(tmp_path):
    ending = Ending(RUNTIME, tmp_path)
    assert not ending.has_come(status(0), 0)
    assert not ending.has_come(status(), 1e6)
    assert Ending.shard_timeout(tmp_path) is None


def test_a_thread_that_dies_stops_its_role(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    stop_if_a_thread_fails(stop := Stop())
    start_thread("read items", lambda: 1 / 0).join()
    assert "The thread 'read items' failed: ZeroDivisionError" in str(stop.reason)
