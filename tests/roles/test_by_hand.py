"""One DQN run whose roles are started by hand, the server last, while collectors come and go."""

import signal
import time
import types
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distrl
from distrl.saving.checkpoints import Checkpoints
from tests.cluster import SMALL_DQN, as_flags, foreign_lines, play_saved_model
from tests.toy_envs import EPISODE_STEPS

STEPS, WARMUP_STEPS, UPDATES_PER_STEP = 10_000, 400, 0.25


@pytest.fixture(scope="module")
def run(make_cluster):
    began = time.time()
    with make_cluster(*as_flags(*SMALL_DQN)) as cluster:
        with cluster.braked():
            leaver = cluster.start("collect", "--task=0", name="leaver")
            evaluator = cluster.start("eval")
            indexed = cluster.start("collect", name="indexed", variables={"JOB_COMPLETION_INDEX": "5"})
            learner = cluster.start("train")
            cluster.wait_until((evaluator.root / "eval").exists, "eval to be up before the server")
            replay = cluster.start("replay")
            cluster.wait_until(
                lambda: any(row["train_steps"] > 100 for row in evaluator.eval_rows), "the policy to learn"
            )
            leaver.send(signal.SIGTERM)
            cluster.wait(leaver)
            returner = cluster.start("collect", "--task=0", name="returner")
            joiner = cluster.start("collect", name="joiner")
            cluster.wait_until(
                lambda: all(len(cluster.journal("score", pid=late.pid)) >= 4 for late in (returner, joiner)),
                "the late collectors to play",
            )
            status = cluster.wait_until(cluster.status, "the server's status")
            loaded = {one: Path(f"/proc/{one.pid}/maps").read_text() for one in (replay, learner, evaluator, joiner)}
        cluster.wait()
    return types.SimpleNamespace(
        cluster=cluster,
        began=began,
        status=status,
        loaded=loaded,
        replay=replay,
        learner=learner,
        evaluator=evaluator,
        leaver=leaver,
        indexed=indexed,
        returner=returner,
        joiner=joiner,
    )


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def test_every_role_exits_with_zero_by_itself(run):
    stayers = [process for process in run.cluster.processes if process is not run.leaver]
    assert [process.exit_code for process in stayers] == [0] * 6, run.cluster.logs()


def test_a_collector_that_is_told_to_leave_exits_with_the_signal(run):
    assert run.leaver.exit_code == 128 + signal.SIGTERM


def test_roles_print_nothing_but_their_own_log(run):
    assert [line for process in run.cluster.processes for line in foreign_lines(process.output)] == []


def test_only_the_learner_imports_tensorflow(run):
    assert [process for process, maps in run.loaded.items() if "_pywrap_tensorflow" in maps] == [run.learner]


def test_collectors_write_no_files(run):
    assert {process.root.name for process in run.cluster.processes if process.root.exists()} == {
        "replay",
        run.evaluator.root.name,
        run.learner.root.name,
    }
    assert [path.name for path in run.evaluator.root.iterdir()] == ["eval"]
    assert {path.name for path in run.learner.root.iterdir()} == {
        "config.gin",
        "policies",
        "spaces.json",
        "starts.jsonl",
        "summary.json",
        "train",
    }


def test_a_collector_is_numbered_by_its_flag_its_job_index_or_by_chance(run):
    names = {role["pid"]: role["name"] for role in run.status["roles"]}
    assert names[run.returner.pid] == "collect-0"
    assert names[run.indexed.pid] == "collect-5"
    assert names[run.joiner.pid] not in ("collect-0", "collect-5")


def test_the_summary_tells_how_far_the_run_got(run):
    summary, last_row = run.learner.summary, run.learner.train_rows[-1]
    assert summary["status"] == "finished"
    assert STEPS <= summary["env_steps"] < 1.05 * STEPS
    assert (summary["env_steps"], summary["train_steps"]) == (last_row["env_steps"], last_row["train_steps"])
    assert 0 < summary["seconds"] < time.time() - run.began


def test_every_row_has_the_time_the_policy_and_rising_counts(run):
    for rows in (run.learner.train_rows, run.evaluator.eval_rows):
        assert {row["policy"] for row in rows} == {"main"}
        assert run.began < rows[0]["time"] < rows[-1]["time"] < time.time()
        for field in ("time", "env_steps", "train_steps"):
            assert [row[field] for row in rows] == sorted(row[field] for row in rows)


def test_eval_rows_describe_their_episodes(run):
    for row in run.evaluator.eval_rows:
        assert (row["episodes"], row["return_std"]) == (1, 0)
        assert 0 <= row["return_mean"] <= EPISODE_STEPS


def test_train_rows_hold_losses_episodes_speed_and_where_the_time_went(run):
    values = {name: value for row in run.learner.train_rows for name, value in row.items()}
    assert {"loss/q", "speed/env_steps_per_second"} <= values.keys()
    assert values["collect/length_mean"] == EPISODE_STEPS
    assert values["collect/return_mean"] == pytest.approx(EPISODE_STEPS, abs=1)
    assert min(values[f"time/{activity}"] for activity in ("collecting", "training", "waiting")) > 0


def test_tensorboard_reads_the_same_scalars(run):
    for process, role, tag, field in (
        (run.learner, "train", "loss/q", "loss/q"),
        (run.evaluator, "eval", "eval/return_mean", "return_mean"),
    ):
        rows = [row for row in getattr(process, f"{role}_rows") if field in row]
        scalars = events(process.root / role / "main").Scalars(tag)
        assert [scalar.step for scalar in scalars] == [row["env_steps"] for row in rows]
        assert [scalar.value for scalar in scalars] == pytest.approx([row[field] for row in rows])


def test_tensorboard_shows_the_config_as_text(run):
    reader = events(run.learner.root / "train" / "main")
    assert reader.SummaryMetadata("config").plugin_data.plugin_name == "text"
    text = reader.Tensors("config")[0].tensor_proto.string_val[0].decode()
    assert text.split() == (run.learner.root / "config.gin").read_text().split()


def test_the_saved_config_includes_defaults(run):
    config = (run.learner.root / "config.gin").read_text()
    assert "DQN.warmup_steps = 400" in config
    assert "DQN.dueling = " in config


def test_the_final_eval_is_of_the_final_checkpoint(run):
    clock, row = Checkpoints(run.learner.root, "main").latest().clock, run.evaluator.eval_rows[-1]
    assert [row["final"] for row in run.evaluator.eval_rows].count(True) == row["final"] == 1
    assert (row["version"], row["env_steps"], row["train_steps"]) == (clock.version, clock.env_steps, clock.train_steps)
    assert clock.train_steps == run.learner.summary["train_steps"]
    assert row["return_mean"] == run.learner.summary["return_mean"] == EPISODE_STEPS


def test_checkpoints_are_saved_by_period_and_only_the_newest_kept(run):
    assert [int(path.stem) // 2_000 for path in Checkpoints(run.learner.root, "main").paths()] == [5, 4, 3]


def test_the_saved_model_acts_in_plain_tensorflow_as_the_loaded_policy_does(run):
    observations = np.linspace(-1, 1, 41, dtype=np.float32)[:, None]
    played = play_saved_model(run.learner.root / "policies" / "main" / "greedy", observations.tolist())
    policy = distrl.load_policy(run.learner.root)
    assert played["actions"] == [policy.act(observation) for observation in observations]
    assert (played["actions"][0], played["actions"][-1]) == (0, 1)
    assert played["train_steps"] == run.learner.summary["train_steps"]


def test_updates_keep_their_ratio_to_steps_however_fast_the_envs_are(run):
    # Steps count when they are reported, and four collectors may each have a round that waits for room.
    for row in run.learner.train_rows:
        earned = max(0, row["env_steps"] - WARMUP_STEPS) * UPDATES_PER_STEP
        assert row["train_steps"] == pytest.approx(earned, abs=100)


def test_the_run_opens_with_random_actions(run):
    scores = [score for early in (run.leaver, run.indexed) for score in run.cluster.journal("score", pid=early.pid)[:8]]
    assert len(set(scores)) > 2
    assert 0.3 < np.mean(scores) / EPISODE_STEPS < 0.7


def test_late_collectors_do_not_repeat_the_warm_up(run):
    for late in (run.returner, run.joiner):
        assert run.cluster.journal("score", pid=late.pid)[:4] == [EPISODE_STEPS] * 4


def test_a_restarted_collector_draws_new_seeds(run):
    before, after = (run.cluster.journal("seed", pid=process.pid) for process in (run.leaver, run.returner))
    assert len({*before, *after}) == 4
