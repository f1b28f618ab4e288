"""The board and the words made from it, on a clock that the tests set."""

import pytest

from distrl.core.algorithm import Limiter, ReplaySpec
from distrl.monitoring import explain
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import StatusTracker
from distrl.replay.messages import Heartbeat
from distrl.replay.tables import ServerInfo, TableInfo

TABLE = "episodes/main"


@pytest.fixture
def board():
    return StatusTracker(
        {"main": ReplaySpec("pack", length=10, batch=8, capacity=1000, limiter=Limiter("ratio", 4, min_size=100))},
        1,
    )


def beat(name, **changes):
    fields = {"instance": name, "pid": 1, "activity": "starting", "stalled": 0.0, "seconds": {}, "outcome": None}
    fields |= {"env_steps": 0, "train_steps": 0, "policies": {"main": {}}, "left": False}
    return Heartbeat(name=name, role=name.partition("-")[0], **fields | changes)


def look(board, now, size=0, samples=0):
    return board.status(ServerInfo(1, {TABLE: TableInfo(size, 1000, 100, 4.0, size, samples)}), now)


def work(board, learner_share=1.0, collector_share=1.0):
    """Two seconds, in which a collector takes 100 steps."""
    roles = {"train": (Activity.TRAINING, learner_share), "collect-0": (Activity.COLLECTING, collector_share)}
    for now in (0, 2):
        for name, (activity, share) in roles.items():
            board.hear(beat(name, activity=activity, env_steps=50 * now, seconds={activity: share * now}), now)


def test_a_filling_table_is_told_with_its_rate_and_the_time_left(board):
    work(board)
    assert explain.explain_wait(look(board, 2, size=20), Activity.FOR_DATA, TABLE) == (
        "waiting for episodes/main, 200 of 1,000 steps; filling: 1 collector writes 50 steps/s; about 16 s left."
    )


def test_a_table_without_collectors_says_what_to_start(board):
    assert "nobody is writing. Start distrl-collect" in explain.about_data(look(board, 0), TABLE)


def test_a_collector_whose_env_has_just_hung_does_not_count_as_filling(board):
    work(board)
    board.hear(beat("collect-0", activity=Activity.COLLECTING, env_steps=100, stalled=6.0), 8)
    assert "nobody is writing: collect-0 has been in one env step" in explain.about_data(look(board, 8), TABLE)


def test_a_silent_collector_is_named_and_its_old_rate_ignored(board):
    work(board)
    assert "nobody is writing: collect-0 has sent no heartbeat for 8 s" in explain.about_data(look(board, 10), TABLE)


@pytest.mark.parametrize("activity", [Activity.FOR_WEIGHTS, Activity.FOR_ROOM])
def test_a_wait_on_the_learner_tells_a_missing_a_busy_and_a_silent_one_apart(board, activity):
    assert "no learner is connected" in explain.explain_wait(look(board, 0), activity, TABLE)
    work(board)
    assert "train is training" in explain.explain_wait(look(board, 2), activity, TABLE)
    assert "train has sent no heartbeat" in explain.explain_wait(look(board, 9), activity, TABLE)


def test_a_run_needs_a_learner_and_a_collector_but_no_eval(board):
    assert explain.problems(look(board, 0)) == ["no learner is connected", "no collector is connected"]
    work(board)
    assert explain.problems(look(board, 2)) == []


@pytest.mark.parametrize(("activity", "hung"), [(Activity.COLLECTING, True), (Activity.FOR_ROOM, False)])
def test_a_stall_is_blamed_on_the_env_only_while_it_is_stepped(board, activity, hung):
    board.hear(beat("collect-0", activity=activity, stalled=9.0), 0)
    assert bool(explain.troubles(look(board, 0), "collect")) == hung


def test_a_restarted_role_replaces_its_silent_self(board):
    board.hear(beat("train"), 0)
    board.hear(beat("train", instance="second"), 8)
    assert [(role["state"], role["starts"]) for role in look(board, 8)["roles"]] == [("alive", 1)]


def test_a_silent_role_is_forgotten_in_the_end(board):
    board.hear(beat("collect-0"), 0)
    assert [len(look(board, now)["roles"]) for now in (100, 130)] == [1, 0]


def test_resumed_steps_do_not_count_as_speed(board):
    board.hear(beat("train"), 0)
    for now in (1, 2):
        board.hear(beat("train", activity=Activity.TRAINING, env_steps=10**6 + 10 * now), now)
    assert look(board, 2)["roles"][0]["env_steps_per_second"] == 10


def test_the_actual_ratio_leaves_out_the_warm_up(board):
    assert look(board, 0, size=100)["tables"][TABLE]["actual_samples_per_insert"] is None
    assert look(board, 1, size=150, samples=200)["tables"][TABLE]["actual_samples_per_insert"] == 4


@pytest.mark.parametrize(
    ("size", "shares", "words"),
    [
        (20, (0, 1), "Warming up"),
        (200, (1, 0.3), "The learner is"),
        (200, (0.3, 1), "Collecting is"),
        (200, (0.2, 0.2), "Transfer is"),
    ],
)
def test_the_bottleneck_is_whoever_is_busiest(board, size, shares, words):
    work(board, *shares)
    assert explain.bottleneck(look(board, 2, size)).startswith(words)


@pytest.mark.parametrize(("outcome", "problems"), [("finished", []), ("diverged", ["training has diverged"])])
def test_once_training_has_ended_only_divergence_is_a_problem(board, outcome, problems):
    board.hear(beat("train", outcome=outcome, left=True), 0)
    assert explain.problems(look(board, 0)) == problems
