"""Multi-agent runs. Those with several learners have real processes."""

import signal
import types

import numpy as np
import pytest

import distrl
from distrl.saving.checkpoints import Checkpoints
from distrl.testing.bench import assert_same_state
from tests.cluster import as_flags
from tests.in_process import run_in_process
from tests.population.helpers import SMALL_PPO

pytestmark = pytest.mark.slow

SMALL = ("hidden_sizes = [16]", "gamma = 0.0", "learning_rate = 0.01", "warmup_steps = 64", "batch_size = 32")
SMALL += ("sequence_length = 8", "updates_per_step = 0.25", "fused_updates = 4")


def settings(env, steps, *bindings):
    sizes = (f"Experiment.max_env_steps = {steps}", "Experiment.eval_period = 500")
    return (*SMALL_PPO, f"Experiment.env = 'tests.team_envs:{env}'", *sizes, *bindings)


def last(rows, policy, key="env_steps"):
    return [row for row in rows if row["policy"] == policy and key in row][-1]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    extras = ("Experiment.info_metrics = {'hit': 'sum', 'absent': 'last'}", "Experiment.held_out_steps = 100")
    callback = ("import tests.population.callbacks", "Experiment.eval_callback = @probe")
    return run_in_process(tmp_path_factory.mktemp("shared"), *settings("team", 3000, *extras, *callback))


def test_a_shared_policy_learns_and_is_measured_by_agent_and_as_a_team(shared):
    row = shared.eval_rows[-1]
    names = ("return_mean", "agents/left/return_mean", "agents/right/length_mean", "team_return_mean", "info/hit")
    assert [row[name] for name in names] == [10, 10, 10, 20, 10]
    # Untrained weights can be right by luck when greedy, but not when they sample.
    assert last(shared.train_rows, "main", "collect/return_mean")["collect/return_mean"] > 8
    logged = {name for row in shared.train_rows for name in row}
    assert {f"collect/{name}" for name in names} | {"agents/left/loss", "held_out/agents/right/loss"} <= logged
    assert "info_metrics names 'absent'" in shared.output


def test_steps_count_for_the_env_and_not_for_each_agent(shared):
    row = shared.train_rows[-1]
    assert 3000 <= row["env_steps"] < 3200
    assert row["collect/episodes"] == pytest.approx(300, abs=20)


def test_an_eval_callback_adds_numbers(shared):
    assert (shared.eval_rows[-1]["action_on_plus"], shared.eval_rows[-1]["twice"]) == (1, 20)
    assert shared.eval_rows[-1]["value"] == pytest.approx(distrl.load_policy(shared.root).value([1]))


def test_agents_that_come_and_go_learn_with_algorithms_of_their_own(tmp_path):
    mixed = ("PPO.lstm_size = 4", "Policies.algorithms = {'late': @DQN()}", *(f"DQN.{line}" for line in SMALL))
    run = run_in_process(tmp_path, *settings("mixed", 4000, *mixed))
    for name, steps in {"early": 4, "late": 7}.items():
        row = last(run.eval_rows, name)
        assert (row["final"], row["return_mean"], row["length_mean"], row["team_return_mean"]) == (
            True,
            steps,
            steps,
            11,
        )
        assert last(run.train_rows, name, f"agents/{name}/loss")
    assert [distrl.load_policy(run.root, "late").act(digit) for digit in range(3)] == [0, 1, 2]
    assert distrl.load_policy(run.root, "early").act(np.float32([-1])) == 0
    with pytest.raises(distrl.ConfigError, match="name one: early, late"):
        distrl.load_policy(run.root)


@pytest.fixture(scope="module")
def apprentice(tmp_path_factory, shared):
    cast = ("Policies.assignment = {'left': 'expert', 'right': 'novice'}", "Policies.frozen = ['expert']")
    origins = f"Policies.start_from = {{'expert': '{shared.root}', 'novice': 'fresh'}}"
    root = tmp_path_factory.mktemp("apprentice")
    first, run = (run_in_process(root, *settings("team", steps, *cast, origins)) for steps in (2000, 2500))
    run.earlier_output = first.output
    return run


def test_a_frozen_expert_acts_and_stays_bit_identical(shared, apprentice):
    source, kept = Checkpoints(shared.root, "main").latest(), Checkpoints(apprentice.root, "expert").latest()
    assert_same_state(kept.weights, source.weights)
    assert {row["return_mean"] for row in apprentice.eval_rows if row["policy"] == "expert"} == {10}
    assert last(apprentice.train_rows, "expert")["train_steps"] == 0


def test_a_novice_starts_afresh_once(apprentice):
    log = apprentice.earlier_output + apprentice.output
    assert (log.count("starting novice from fresh"), log.count("resuming novice")) == (1, 1)
    assert list(apprentice.summary["policies"]) == ["novice"]
    assert apprentice.summary["return_mean"] == 10
    assert distrl.load_policy(apprentice.root).act(np.float32([1])) == 1


def test_self_play_beats_its_past_and_the_pool_follows_in_turn(tmp_path):
    pool = ("Policies.population = @SelfPlay()", "SelfPlay.period = 2500", "Experiment.algorithm = @SAC()")
    sac = (f"SAC.{line}" for line in SMALL)
    continuous = "Experiment.env_arguments = {'continuous': True}"
    run = run_in_process(tmp_path, *settings("duel", 4000, *pool, *sac, continuous))
    row = last(run.eval_rows, "main")
    assert [Checkpoints(run.root, f"main_past_{i}").latest().clock.env_steps // 2500 for i in (0, 1)] == [1, 0]
    assert row["against/main_past_1/return_mean"] > 1


@pytest.fixture(scope="module")
def one_learner_frozen(make_cluster):
    with make_cluster(*as_flags(*settings("team", 3000, "Policies.assignment = 'independent'"))) as cluster:
        cluster.start("replay")
        left, right = (cluster.start("train", f"--policies={name}", name=name) for name in ("left", "right"))
        cluster.start("eval")
        cluster.wait_until(lambda: len(cluster.processes[-1].eval_rows) == 2, "both learners' weights")
        left.send(signal.SIGSTOP)
        collector = cluster.start("collect")
        cluster.wait_for_words(right, "waiting for the other learners to finish left")
        alone = right.train_rows[-1]
        left.send(signal.SIGCONT)
        cluster.wait()
    return types.SimpleNamespace(cluster=cluster, alone=alone, left=left, right=right, collector=collector)


def test_a_full_table_does_not_starve_the_other_policies_in_its_env(one_learner_frozen):
    assert one_learner_frozen.alone["env_steps"] >= 3000
    assert one_learner_frozen.alone["train_steps"] > 100
    assert "dropping the steps of left until episodes/left has room" in one_learner_frozen.collector.output


def test_a_policy_that_is_behind_finishes_with_its_finished_partner(one_learner_frozen):
    assert [process.exit_code for process in one_learner_frozen.cluster.processes] == [0] * 5
    assert one_learner_frozen.left.summary["return_mean"] == one_learner_frozen.right.summary["return_mean"] == 10
    assert one_learner_frozen.left.summary["train_steps"] > 100
    assert one_learner_frozen.left.train_rows[-1]["collect/dropped_steps"] > 2000
