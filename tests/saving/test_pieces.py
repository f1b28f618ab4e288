"""Large tables: snapshots of only what is new, and holding replay short of the memory's limit."""

import contextlib
import dataclasses
import math
import types

import pytest

from distrl.core.errors import ConfigError
from distrl.replay import tables
from distrl.replay.reverb.checkpoints import write_piece
from distrl.roles.replay import experience
from distrl.saving.snapshots import Snapshots
from distrl.system.machine import Memory
from tests.ports import registered, serving_tables
from tests.replay.helpers import PATIENCE, eventually
from tests.saving.storage import EPISODES, REPLAY, damage, draw, put, serving
from tests.saving.test_checkpoints import state_in

SPEC = dataclasses.replace(REPLAY, capacity=30).with_limiter(samples_per_insert=2000.0, slack=10**6)
UNSAVED, OLDEST = tables.unsaved("main"), tables.oldest("main")


def item(number):
    return number.to_bytes(8, "little")


def write(connection, companion, numbers):
    with contextlib.closing(connection.writer(EPISODES, [companion])) as writer:
        for number in numbers:
            writer.write_bytes(item(number))
        assert writer.flush(PATIENCE)


def save_piece(store, connection, folder, deadline=math.inf):
    items = write_piece(connection, {"main": 8}, folder / "piece", lambda: deadline)
    store.keep(folder / "piece", {"items": items, "sizes": {EPISODES: connection.info().tables[EPISODES].size}})


def restored(store, folder):
    roomy = dataclasses.replace(SPEC, capacity=100)
    with serving(folder, roomy, store.restore_point(lambda _: ""), [UNSAVED]) as connection:
        put(connection, EPISODES, b"the next")
        return sorted(int.from_bytes(data, "little") for data in set(draw(connection, 2000)) - {b"the next"})


@pytest.fixture
def store(tmp_path):
    """Six pieces of ten items, from a table that holds thirty."""
    store = Snapshots(tmp_path / "snapshots", {}, {"Experiment.env": "a"})
    with serving(tmp_path, SPEC, companions=[UNSAVED]) as connection:
        for first in range(0, 60, 10):
            write(connection, UNSAVED, range(first, first + 10))
            save_piece(store, connection, tmp_path)
    return store


def test_pieces_give_the_table_back_and_spare_ones_go(store, tmp_path):
    assert restored(store, tmp_path) == [*range(30, 60)]
    assert len([*(tmp_path / "snapshots").iterdir()]) == 4


def test_items_that_a_full_disk_cannot_take_are_in_the_next_piece(tmp_path, monkeypatch):
    store = Snapshots(tmp_path / "snapshots", {})
    with serving(tmp_path, SPEC, companions=[UNSAVED]) as connection:
        write(connection, UNSAVED, range(10))
        with monkeypatch.context() as patch:
            patch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=0))
            assert write_piece(connection, {"main": 8}, tmp_path / "none", lambda: math.inf) == {}
        save_piece(store, connection, tmp_path)
    assert restored(store, tmp_path) == [*range(10)]


def test_a_damaged_piece_costs_only_its_own_items(store, tmp_path):
    damage(tmp_path / "snapshots/00000005/chunks.tfrecord")
    assert restored(store, tmp_path) == [*range(20, 40), *range(50, 60)]


@pytest.mark.parametrize("why", ["another env", "diverged"])
def test_stale_experience_is_set_aside_and_not_deleted(store, tmp_path, caplog, why):
    if why == "diverged":
        store.mark_diverged(is_over=True)
    assert store.restore_point(lambda _: "" if why == "diverged" else "length is 5") is None
    assert why in caplog.text
    with serving(tmp_path, SPEC, companions=[UNSAVED]) as connection:
        write(connection, UNSAVED, [99])
        save_piece(store, connection, tmp_path)
    assert restored(store, tmp_path) == [99]

    assert len([*tmp_path.glob("snapshots-set-aside-1/0*")]) == 4


@pytest.mark.parametrize("warmup", [16, 1600])
def test_replay_stops_growing_when_memory_is_short(tmp_path, monkeypatch, caplog, warmup):
    registration = registered(state_in(tmp_path, f"DQN.warmup_steps = {warmup}").run_spec)
    free = [1000]
    monkeypatch.setattr(experience, "memory", lambda: Memory(free[0], 1000, "in this test"))
    guard = experience.MemoryGuard(registration.off_policy)
    spec = registration.trained["main"].replay.with_limiter(slack=10**6)
    signatures = {EPISODES: registration.signature("main", [OLDEST]).encode()}
    with serving_tables({"main": spec}, signatures, tmp_path / "scratch", companions=[OLDEST]) as connection:
        write(connection, OLDEST, range(40))
        free[0] = 100
        if warmup > 40 * spec.length:
            with pytest.raises(ConfigError, match=r"before DQN\.warmup_steps"):
                guard.check(connection)
            return
        with guard.running(connection):
            eventually(lambda: "is held at 640 steps" in caplog.text)
            write(connection, OLDEST, range(40, 70))
            eventually(lambda: connection.info().tables[EPISODES].size == 40)
        assert min(int.from_bytes(data, "little") for data in draw(connection, 100)) >= 30
