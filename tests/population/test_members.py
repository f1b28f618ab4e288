"""Two members that clone through a real server."""

import json
import types

import numpy as np
import pytest

from distrl.core.errors import Diverged
from distrl.replay.messages import CollectReport
from distrl.roles.train.policy_state import PolicyState
from distrl.testing.bench import Bench, assert_same_state
from tests.population.helpers import batch_for, serving, spec_of, trained_part
from tests.replay.helpers import eventually
from tests.toy_envs import Sign

PERIOD = 1000


def population(*bindings):
    evolving = ("PBT.ranges = {'learning_rate': (0, 0)}", "PBT.initial = {'learning_rate': [0.01, 0.02]}")
    sizes = ("PBT.size = 2", f"PBT.period = {PERIOD}", "PBT.min_episodes = 5")
    return spec_of("toy_envs:Sign-v0", "Policies.population = @PBT()", *evolving, *sizes, *bindings)


@pytest.fixture
def pair(tmp_path):
    run_spec = population()
    with serving(run_spec, tmp_path) as start_member:

        def start(name):
            # Each has a folder of its own, so nothing but the server joins them.
            return start_member(PolicyState(run_spec, run_spec.policies[name], tmp_path / name))

        items = Bench(run_spec.policies["main_0"].algorithm, Sign).collect()
        yield types.SimpleNamespace(worse=start("main_0"), better=start("main_1"), start=start, items=items)


def end_period(pair, period=1, episodes=5, age=0):
    for member, each in ((pair.better, 9.0), (pair.worse, 1.0)):
        member.state.clock.env_steps = period * PERIOD
        member.on_collect_report(
            CollectReport(0, 0, {}, {}, None, member.state.clock.generation - age, episodes, episodes * each)
        )

    def decided():
        for member in (pair.better, pair.worse):
            member._read_at_step = -1
            member.run_periodic_tasks()
        return pair.worse._decided == pair.better._decided == period

    eventually(decided)


def test_a_clone_with_a_learning_rate_of_zero_stays_its_donor_across_a_restart(pair, tmp_path):
    for member in (pair.worse, pair.better):
        member.train(batch_for(member, pair.items))
    traced, donor = pair.worse.state.learner._fused._loop._traced, pair.better.state.checkpoint()
    end_period(pair)
    assert_same_state(pair.worse.state.checkpoint().state, donor.state)
    pair.worse.train(batch_for(pair.worse, pair.items))
    assert pair.worse.state.learner._fused._loop._traced is traced
    pair.worse.save()
    again = pair.start("main_0")
    again.train(batch_for(again, pair.items))
    assert again.state.clock.train_steps == 12
    assert_same_state(trained_part(again.state.weights()), trained_part(donor.weights))
    lineage = [json.loads(line) for line in (tmp_path / "main_0/train/lineage/main_0.jsonl").read_text().splitlines()]
    told = [(row["event"], row.get("parent"), row["hyperparameters"]["learning_rate"]) for row in lineage]
    assert told == [("start", None, 0.01), ("clone", "main_1", 0.0)]
    assert pair.better.state.clock.generation == 1


def test_what_was_queued_before_a_clone_is_skipped_and_counted(pair, caplog):
    stale = batch_for(pair.worse, pair.items)
    end_period(pair)
    before = pair.worse.state.checkpoint().state
    for _ in range(20):
        pair.worse.train(stale)
    values = pair.worse.log.take_values()
    assert_same_state(pair.worse.state.checkpoint().state, before)
    assert (values["train/empty_batches"], values["policy/masked_share"], values["population/clones"]) == (20, 1, 1)
    assert np.isfinite(list(values.values())).all()
    assert "max_policy_lag" not in caplog.text


def test_too_few_episodes_or_those_of_an_older_generation_rank_nobody(pair):
    end_period(pair, 1, episodes=4)
    end_period(pair, 2, episodes=50, age=1)
    assert pair.worse.state.clock.generation == 1
    end_period(pair, 3, episodes=1)
    assert pair.worse.state.clock.generation == 2


def test_a_member_that_diverges_is_replaced_until_that_proves_useless(pair):
    eventually(lambda: pair.better.run_periodic_tasks() or len(pair.worse._exchange.standings()) == 2)
    poison = pair.items._replace(reward=pair.items.reward + np.inf)
    with np.errstate(all="ignore"):
        for _ in range(10):
            pair.worse.train(batch_for(pair.worse, poison))
            assert_same_state(pair.worse.state.checkpoint().state, pair.better.state.checkpoint().state)
        with pytest.raises(Diverged):
            pair.worse.train(batch_for(pair.worse, poison))


def test_a_member_that_has_not_posted_this_period_is_not_ranked(pair):
    end_period(pair)
    pair.worse.state.clock.env_steps = int(2.5 * PERIOD)
    pair.worse.on_collect_report(CollectReport(0, 0, {}, {}, None, 2, 5, 0.0))
    pair.worse.run_periodic_tasks()
    assert (pair.worse._decided, pair.worse.state.clock.generation) == (2, 2)
    assert (pair.worse.state.checkpoint().score, pair.better.state.checkpoint().score) == (0, 9)


def test_a_member_that_is_periods_ahead_still_takes_from_one_that_is_behind(pair):
    for member, steps, each in ((pair.better, PERIOD, 9.0), (pair.worse, 5 * PERIOD, 1.0)):
        member.state.clock.env_steps = steps
        member.on_collect_report(CollectReport(0, 0, {}, {}, None, 1, 5, 5 * each))
        member.run_periodic_tasks()
    eventually(
        lambda: pair.better.run_periodic_tasks() or getattr(pair.worse._exchange.standings().get("main_1"), "score", 0)
    )
    pair.worse.state.clock.env_steps += PERIOD // 2
    pair.worse.run_periodic_tasks()
    assert pair.worse.state.clock.generation == 2
