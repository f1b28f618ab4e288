"""What every kind of `Tables` must do. A new kind joins by an entry in `KINDS`."""

import contextlib
import math
import threading

import numpy as np
import pytest

from distrl.replay.memory import MemoryTables
from distrl.replay.registration import RateLimits, TableSpec
from distrl.replay.reverb.checkpoints import RestorePoint, write_piece
from distrl.replay.tables import NoSuchTable, TableInfo, Unreachable, key_in_table
from tests.ports import serving_specs
from tests.replay.helpers import PATIENCE, drain, eventually


def reverb_tables(specs, folder, snapshot):
    return serving_specs(specs, folder / "scratch", RestorePoint([snapshot]) if snapshot else None)


def memory_tables(specs, folder, snapshot):
    return contextlib.closing(MemoryTables(specs, folder, RestorePoint([snapshot]) if snapshot else None))


# Each takes `TableSpec`s, a folder of its own, and a snapshot or None. It returns a context manager for the tables.
KINDS = {"reverb": reverb_tables, "memory": memory_tables}


@pytest.fixture(params=KINDS)
def open_tables(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield lambda *specs, snapshot=None: stack.enter_context(
            KINDS[request.param](specs, tmp_path_factory.mktemp("tables"), snapshot)
        )


def queue(size=1000):
    return TableSpec("items", "fifo", size, serves_once=True, limits=RateLimits(min_diff=0.0, max_diff=float(size)))


def put(tables, numbers, priority=1.0, other_tables=()):
    """Inserts an item of one byte for each number."""
    with contextlib.closing(tables.writer("items", other_tables)) as writer:
        writer.write([np.array(numbers, np.uint8)], priority)
        assert writer.flush(PATIENCE)


def draw(tables, count, table="items"):
    return [sample for part in tables.sample(table, count, PATIENCE) for sample in part]


def numbers_of(samples):
    return [bytes(sample.data)[0] for sample in samples]


def test_info_counts_what_went_in_and_out(open_tables):
    tables = open_tables(queue(9))
    assert (tables.newest("items"), drain(tables)) == (None, [])
    put(tables, [1, 2, 3])
    assert bytes(tables.newest("items")) == b"\1"
    expected = TableInfo(size=2, max_size=9, min_size=1, samples_per_insert=1, inserts=3, samples=1)
    assert tables.info().tables == {"items": expected}
    assert tables.table("items") == expected


def test_each_start_has_an_id_of_its_own(open_tables):
    assert open_tables(queue()).info().id != open_tables(queue()).info().id


def test_a_wait_of_zero_does_not_mean_for_ever(open_tables):
    assert list(open_tables(queue()).sample("items", 1, 0, PATIENCE)) == []


def test_a_sample_without_a_limit_waits_for_an_insert(open_tables):
    tables, received = open_tables(queue()), []
    reader = threading.Thread(target=lambda: received.extend(*tables.sample("items", 1, wait=None)))
    reader.start()
    put(tables, [7])
    reader.join(PATIENCE)
    assert numbers_of(received) == [7]


def test_a_missing_table_is_named_by_every_call_and_every_flush(open_tables):
    tables = open_tables(queue())
    with contextlib.closing(tables.writer("other")) as writer:
        writer.write_bytes(b"x")
        flushes = [lambda: writer.flush(PATIENCE)] * 2
        for call in (lambda: tables.newest("other"), lambda: tables.table("other"), *flushes):
            with pytest.raises(NoSuchTable, match=f"{tables.address} has no table 'other'"):
                call()


def test_an_items_columns_come_back_one_after_the_other(open_tables):
    tables = open_tables(queue())
    columns = [np.arange(6, dtype=np.float32).reshape(2, 3), np.array([True, False])]
    with contextlib.closing(tables.writer("items")) as writer:
        with pytest.raises(TypeError, match="numbers and booleans"):
            writer.write([np.array(["text"])])
        assert writer.pending == 0
        writer.write(columns)
        assert writer.flush(PATIENCE)
    assert drain(tables) == [b"".join(column[row].tobytes() for column in columns) for row in range(2)]


def test_large_items_arrive_in_order(open_tables):
    tables = open_tables(queue())
    items = np.random.default_rng(0).integers(256, size=(3, 5 << 20), dtype=np.uint8)
    put(tables, items)
    assert drain(tables) == [item.tobytes() for item in items]


def test_a_full_queue_holds_items_back_without_loss(open_tables):
    tables, received = open_tables(queue(2)), []
    with contextlib.closing(tables.writer("items")) as writer:
        writer.write([np.arange(5, dtype=np.uint8)])
        assert writer.flush(PATIENCE, leave=3)
        assert (writer.flush(0.05), writer.pending) == (False, 3)
        eventually(lambda: received.extend(drain(tables)) or len(received) >= 5)
        assert b"".join(received) == bytes(range(5))
        assert writer.flush(PATIENCE)


@pytest.mark.parametrize(("sampler", "order"), [("fifo", [2, 3, 4]), ("lifo", [4, 3, 2])])
def test_a_full_table_without_limits_drops_its_oldest_item(open_tables, sampler, order):
    tables = open_tables(TableSpec("items", sampler, 3, serves_once=True))
    put(tables, range(5))
    assert numbers_of(draw(tables, 3)) == order


def test_samples_wait_for_the_warm_up_and_then_keep_to_the_ratio(open_tables):
    tables = open_tables(TableSpec("items", "uniform", 100, limits=RateLimits(2.0, 3, 6.0, 100.0)))
    put(tables, range(3))
    assert tables.newest("items") is None
    put(tables, [3, 4])
    assert len(draw(tables, 4)) == 4
    assert tables.newest("items") is None


def test_priorities_decide_the_chances(open_tables):
    tables = open_tables(TableSpec("items", "prioritized", 10, priority_exponent=0.5))
    put(tables, range(3))
    samples = draw(tables, 200)
    keys = dict(zip(numbers_of(samples), (sample.key for sample in samples), strict=True))
    tables.update_priorities("items", {keys[0]: 0.0, keys[1]: 9.0, 12345: 5.0})
    samples = draw(tables, 200)
    chances = dict(zip(numbers_of(samples), (sample.chance for sample in samples), strict=True))
    assert chances == pytest.approx({1: 3 * 3 / 4, 2: 3 * 1 / 4})


def test_other_tables_share_an_item_and_each_deletes_it_by_its_own_key(open_tables):
    tables = open_tables(TableSpec("items", "fifo", 10), TableSpec("other", "fifo", 10))
    put(tables, [1, 2], other_tables=["other"])
    (first,) = draw(tables, 1)
    tables.delete("other", [key_in_table(first.key, 1), 12345])
    assert (numbers_of(draw(tables, 1)), numbers_of(draw(tables, 1, "other"))) == ([1], [2])


def test_a_snapshot_restores_the_newest_items_of_the_tables_that_ask_for_them(open_tables):
    specs = TableSpec("items", "fifo", 10, serves_once=True, restored_from="items"), TableSpec("other", "fifo", 10)
    tables = open_tables(*specs)
    for number in range(5):
        put(tables, [number], other_tables=["other"])
    restored = open_tables(specs[0]._replace(capacity=3), specs[1], snapshot=tables.snapshot())
    assert (numbers_of(draw(restored, 3)), restored.table("other").size) == ([2, 3, 4], 0)


def test_inserts_wait_once_they_are_too_far_ahead_of_the_ratio(open_tables):
    tables = open_tables(TableSpec("items", "uniform", 100, limits=RateLimits(2.0, 3, 6.0, 10.0)))
    with contextlib.closing(tables.writer("items")) as writer:
        writer.write([np.arange(7, dtype=np.uint8)])
        assert writer.flush(PATIENCE, leave=2)
        assert not writer.flush(0.05, leave=1)
        assert len(draw(tables, 4)) == 4
        assert writer.flush(PATIENCE)


def test_uniform_samples_are_even_over_the_newest_items(open_tables):
    tables = open_tables(TableSpec("items", "uniform", 4))
    put(tables, range(6))
    samples = draw(tables, 2000)
    assert np.bincount(numbers_of(samples)).tolist() == pytest.approx([0, 0, 500, 500, 500, 500], abs=120)
    assert {sample.chance for sample in samples} == {1}


@pytest.mark.parametrize("other_kind", KINDS)
def test_either_kind_restores_a_snapshot_with_its_priorities_and_owes_no_samples(open_tables, other_kind, tmp_path):
    first = TableSpec("items", "uniform", 10, limits=RateLimits(2.0, 1, 2.0, 100.0), restored_from="items")
    specs = first, TableSpec("ranked", "prioritized", 10, restored_from="items")
    tables = open_tables(*specs)
    put(tables, range(3), priority=0.0, other_tables=["ranked"])
    put(tables, [3], priority=2.0, other_tables=["ranked"])
    (sample,) = draw(tables, 1, "ranked")
    tables.update_priorities("ranked", {sample.key: 5.0})
    with KINDS[other_kind](specs, tmp_path, tables.snapshot()) as restored:
        assert (restored.table("items").size, restored.newest("items")) == (4, None)
        (sample,) = {(one.key, bytes(one.data), one.chance) for one in draw(restored, 50, "ranked")}
        assert sample[1:] == (b"\3", 4.0)
        put(restored, [4], priority=5.0, other_tables=["ranked"])
        assert {one.chance for one in draw(restored, 50, "ranked")} == {2.5}


@pytest.mark.parametrize("other_kind", KINDS)
def test_either_kind_restores_a_piece_in_the_order_of_its_inserts(open_tables, other_kind, tmp_path):
    items = TableSpec("episodes/main", "fifo", 10, serves_once=True, restored_from="episodes/main")
    tables = open_tables(items, TableSpec("unsaved/main", "lifo", 10, serves_once=True))
    with contextlib.closing(tables.writer(items.name, ["unsaved/main"])) as writer:
        for number in range(5):
            writer.write_bytes(bytes([number]))
            assert writer.flush(PATIENCE)
    assert write_piece(tables, {"main": 1}, tmp_path / "piece", lambda: math.inf) == {items.name: 5}
    with KINDS[other_kind]([items._replace(capacity=4)], tmp_path, tmp_path / "piece") as restored:
        assert numbers_of(draw(restored, 4, items.name)) == [1, 2, 3, 4]


def test_closed_tables_say_so(open_tables):
    tables = open_tables(queue())
    tables.close()
    with pytest.raises(Unreachable, match="closed"):
        tables.info()
