"""Shards, priorities and mixtures, on distrl's own tables."""

import contextlib
import threading

import numpy as np
import pytest

from distrl.core import nests
from distrl.core.algorithm import Limiter, Mixture, ReplaySpec
from distrl.replay import tables
from distrl.replay.items import Layout, RunSignature
from distrl.replay.observers import TableWriter
from distrl.replay.readers import BatchReader, PriorityWriter
from tests.ports import serving_tables
from tests.replay.helpers import PATIENCE, eventually, numbered


def stamped(count):
    items = numbered(count)
    return items._replace(policy_info={"version": items.step_type})


LAYOUT = Layout(nests.take(stamped(1), 0))
UNLIMITED = Limiter("ratio", samples_per_insert=1e6, slack=10**6)


@pytest.fixture
def start(tmp_path):
    """Starts `count` shards, writes numbered items to them in rounds of 10, and returns them with a reader."""
    with contextlib.ExitStack() as stack:

        def start(plan, count, items):
            shards, names = [], tables.pools("p", plan)
            signatures = dict.fromkeys(names, RunSignature(LAYOUT, (), 1, tuple(names[1:])).encode())
            for index in range(count):
                shards.append(stack.enter_context(serving_tables({"p": plan}, signatures, tmp_path / str(index))))
            writer = TableWriter(shards, names[0])
            for first in range(0, items, 10):
                writer.add(nests.take(stamped(items), slice(first, first + 10)))
                writer.send()
                assert writer.flush(PATIENCE)
            reader = BatchReader(shards, names, plan, LAYOUT, threading.Event())
            return shards, stack.enter_context(contextlib.closing(reader))

        yield start


def draw(reader, batches):
    """The numbers of the items in each batch."""
    return np.array([eventually(reader.poll).items.action[:, 0] for _ in range(batches)])


def assert_drawn_with(numbers, probabilities):
    """A chi-squared test that fails by chance about once in a million."""
    counts, possible = np.bincount(numbers.ravel(), minlength=len(probabilities)), probabilities > 0
    assert not counts[~possible].any()
    expected, freedom = numbers.size * probabilities[possible], possible.sum() - 1
    assert ((counts[possible] - expected) ** 2 / expected).sum() < freedom + 5 * np.sqrt(2 * freedom) + 15


def test_queues_on_several_shards_give_each_item_once(start):
    shards, reader = start(ReplaySpec("pack", 1, batch=20, capacity=100), 3, items=60)
    assert [shard.info().tables["episodes/p"].size for shard in shards] == [20, 20, 20]
    assert sorted(draw(reader, 3).ravel()) == list(range(60))


def test_a_priority_goes_to_the_shard_that_holds_the_item(start):
    plan = ReplaySpec("pack", 1, batch=200, capacity=100, limiter=UNLIMITED, mixture=Mixture(prioritized=200))
    shards, reader = start(plan, 2, items=20)
    prioritizer, favourites = PriorityWriter(shards, "p", plan), {3, 14}

    def only_favourites_come():
        batch = eventually(reader.poll)
        numbers = batch.items.action[:, 0]
        prioritizer.write(batch, np.isin(numbers, list(favourites)).astype(float))
        return set(numbers) == favourites and len(set(batch.shards)) == 2

    eventually(only_favourites_come)


def test_impossible_priorities_never_reach_the_table(start):
    plan = ReplaySpec("pack", 1, batch=400, capacity=100, limiter=UNLIMITED, mixture=Mixture(prioritized=400))
    shards, reader = start(plan, 1, items=10)
    batch = eventually(reader.poll)
    PriorityWriter(shards, "p", plan).write(
        batch, np.array([-1, np.inf, np.nan, 0, *[1] * 6])[batch.items.action[:, 0]]
    )
    eventually(lambda: set(draw(reader, 1)[0]) == set(range(10)) - {3})


def test_each_part_of_a_mixture_follows_its_own_distribution(start):
    mixture = Mixture(prioritized=300, priority_exponent=0.5, recent=200, recent_capacity=10)
    plan = ReplaySpec("pack", 1, batch=1000, capacity=100, limiter=UNLIMITED, mixture=mixture)
    shards, reader = start(plan, 1, items=40)
    prioritizer, priorities = PriorityWriter(shards, "p", plan), np.arange(1.0, 41) ** 2
    by_priority = priorities**0.5 / (priorities**0.5).sum()

    def chances_follow_priorities():
        batch = eventually(reader.poll)
        numbers = batch.items.action[:, 0]
        prioritizer.write(batch, priorities[numbers])
        expected = np.concatenate([np.ones(500), 40 * by_priority[numbers[500:800]], np.ones(200)])
        return np.allclose(batch.chances, expected)

    eventually(chances_follow_priorities)
    uniform, prioritized, recent = np.split(draw(reader, 12), [500, 800], axis=1)
    assert_drawn_with(uniform, np.full(40, 1 / 40))
    assert_drawn_with(prioritized, by_priority)
    assert_drawn_with(recent, (np.arange(40) >= 30) / 10)


@pytest.mark.parametrize("shards", [1, 2])
def test_each_fresh_item_is_served_once_ahead_of_the_samples(start, shards):
    # The only samples are of the newest item on each shard, so any other can only have come as a fresh one.
    plan = ReplaySpec("pack", 1, batch=8, capacity=100, limiter=UNLIMITED, mixture=Mixture(recent=8), fresh=50)
    connections, reader = start(plan, shards, items=20)
    sampled, served = {9, 19} if shards == 2 else {19}, []

    def all_have_come():
        served.extend(number for number in draw(reader, 1)[0] if number not in sampled)
        return len(served) >= 20 - len(sampled)

    eventually(all_have_come)
    assert sorted(served) == sorted(set(range(20)) - sampled)
    assert shards > 1 or served == sorted(served)
    assert set(draw(reader, 3).ravel()) <= sampled
    assert [connection.info().tables["episodes/p/fresh"].size for connection in connections] == [0] * shards
