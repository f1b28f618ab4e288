import types

from distrl.system import waits


def test_a_wait_is_explained_after_a_while_and_then_periodically():
    now = 0
    timer = waits.WaitTimer(first=5, every=10, clock=lambda: now)
    due = []
    for now in range(40):
        if now == 30:
            timer.restart()
        if timer.is_due():
            due.append(now)
    assert due == [5, 15, 25, 35]


def test_a_suspended_process_counts_only_one_tick(monkeypatch):
    monkeypatch.setattr(waits, "time", types.SimpleNamespace(monotonic=iter([0, 1, 1000, 1002]).__next__))
    clock = waits.AwakeClock(longest_tick=5)
    assert [clock(), clock(), clock.tick()] == [1, 6, 2]
