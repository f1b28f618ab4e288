import dataclasses
import shutil

import numpy as np
import pytest

from distrl.core.errors import ConfigError
from distrl.replay import tables
from distrl.replay.tables import Refused
from distrl.saving import snapshots
from distrl.saving.snapshots import Snapshots
from tests.saving.storage import DAMAGE, EPISODES, REPLAY, damage, draw, files_in, flip, full_disk, put, serving

CONTENTS = {"observation shape": [4]}
ITEMS = [np.random.default_rng(number).bytes(8) for number in range(1000)]


def snapshot(store, connection):
    store.keep(connection.snapshot())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two snapshots, of half of the items and of all."""
    folder = tmp_path_factory.mktemp("saved")
    with serving(folder) as connection:
        put(connection, tables.variables("main"), b"stale weights")
        for half in (ITEMS[:500], ITEMS[500:]):
            put(connection, EPISODES, *half)
            snapshot(Snapshots(folder / "snapshots", CONTENTS), connection)
    return folder / "snapshots"


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "snapshots")


@pytest.fixture
def store(folder):
    return Snapshots(folder, CONTENTS)


def test_every_item_and_nothing_else_comes_back_on_each_restart(store, folder, tmp_path):
    # Restored items earn no samples, so one item more pays for enough draws to see them all.
    plan = REPLAY.with_limiter(samples_per_insert=20_000.0)
    for _ in range(3):
        with serving(tmp_path, plan, snapshot=store.latest()) as connection:
            sizes = {name: table.size for name, table in connection.info().tables.items() if table.size}
            assert sizes == {EPISODES: 1000}
            snapshot(store, connection)
    with serving(tmp_path, plan, snapshot=store.latest()) as connection:
        put(connection, EPISODES, ITEMS[0], ITEMS[0])
        seen = set()
        while len(seen) < len(ITEMS) and (drawn := draw(connection, 1000)):
            seen.update(drawn)
    assert seen == set(ITEMS)
    assert sorted(path.name for path in folder.iterdir()) == ["00000004", "00000005"]


def test_a_new_capacity_and_ratio_apply_and_the_newest_items_stay(store, tmp_path):
    plan = dataclasses.replace(REPLAY, capacity=10).with_limiter(samples_per_insert=1000.0)
    with serving(tmp_path, plan, snapshot=store.latest()) as connection:
        table = connection.info().tables[EPISODES]
        assert (table.size, table.max_size, table.samples_per_insert) == (10, 10, 1000)
        assert not list(connection.sample(EPISODES, 1, wait=0.05))
        put(connection, EPISODES, b"the next")
        assert set(draw(connection, 1000)) == {*ITEMS[-9:], b"the next"}


@pytest.mark.parametrize("part", ["tables.tfrecord", "items.tfrecord", "chunks.tfrecord", "manifest.json"])
@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_snapshot_is_set_aside_for_the_one_before(store, folder, caplog, part, how):
    damage(folder / "00000002" / part, how)
    assert store.latest() == folder / "00000001"
    assert "00000002 is damaged" in caplog.text
    assert (folder / "00000002.damaged").is_dir()


def test_a_damaged_description_is_not_taken_for_another_setup(store, folder):
    data = (path := folder / "00000002" / "manifest.json").read_bytes()
    path.write_bytes(flip(data, 8 * data.index(b"4")))
    assert store.latest() == folder / "00000001"


def test_replay_starts_empty_with_a_warning_if_every_snapshot_is_damaged(store, folder, caplog):
    for path in folder.glob("*/chunks.tfrecord"):
        path.unlink()
    assert store.latest() is None
    assert caplog.text.count("is damaged") == 2


def test_experience_of_another_setup_is_refused_and_nothing_changes(folder):
    damage(folder / "00000002" / "items.tfrecord")
    before = files_in(folder)
    with pytest.raises(ConfigError, match=r"observation shape is \[5\] here and \[4\] in the snapshot"):
        Snapshots(folder, {"observation shape": [5]}).latest()
    assert files_in(folder) == before


def test_a_snapshot_of_a_newer_format_is_refused_and_nothing_changes(store, folder, monkeypatch):
    before = files_in(folder)
    monkeypatch.setattr(snapshots, "FORMAT", snapshots.FORMAT - 1)
    with pytest.raises(ConfigError, match="Upgrade distrl"):
        store.latest()
    assert files_in(folder) == before


def test_a_full_disk_keeps_the_earlier_snapshots_and_the_server(store, folder, tmp_path):
    before = files_in(folder)
    with serving(tmp_path, snapshot=store.latest()) as connection:
        with full_disk(), pytest.raises((Refused, OSError)):
            snapshot(store, connection)
        assert files_in(folder) == before
        snapshot(store, connection)
    assert store.latest() == folder / "00000003"
