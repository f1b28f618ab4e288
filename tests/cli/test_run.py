"""`distrl run` with three collectors: stopped by Ctrl-C in a terminal, resumed, and then repeated from `config.gin`."""

import re
import signal
import types

import pytest

from distrl.saving.checkpoints import Checkpoints
from distrl.system import files
from tests.cluster import SMALL_DQN, as_flags, foreign_lines
from tests.toy_envs import EPISODE_STEPS

pytestmark = pytest.mark.slow

STEPS = 10_000
TASKS = (0, 1, 2)
EVAL = None  # Its task in the journal.


def seeds_by_task(cluster):
    return {task: cluster.journal("seed", task=task) for task in TASKS} | {EVAL: cluster.journal("seed", task=EVAL)[:1]}


def wait_for_every_seed(cluster):
    cluster.wait_until(lambda: sum(map(len, seeds_by_task(cluster).values())) >= 7, "every role to seed its envs")


@pytest.fixture(scope="module")
def cluster(make_cluster):
    with make_cluster(*as_flags(*SMALL_DQN), "--num_collectors=3") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def interrupted(cluster):
    """The first start. What the second would overwrite is copied."""
    with cluster.braked():
        process = cluster.run(terminal=True)
        wait_for_every_seed(cluster)
        cluster.wait_until(lambda: any(row["train_steps"] > 100 for row in process.eval_rows), "the policy to learn")
        cluster.wait_until(lambda: "best 10.0" in process.output, "the screen to show the best return")
        process.send(signal.SIGINT)
        cluster.wait()
    return types.SimpleNamespace(
        process=process,
        survivors=process.survivors,
        summary=process.summary,
        rows=process.train_rows,
        clock=Checkpoints(process.root, "main").latest().clock,
        config=(process.root / "config.gin").read_text(),
        seeds=seeds_by_task(cluster),
        episodes={task: len(cluster.journal("score", task=task)) for task in TASKS},
    )


@pytest.fixture(scope="module")
def resumed(cluster, interrupted):
    process = cluster.run()
    cluster.wait()
    return process


@pytest.fixture(scope="module")
def repeated(make_cluster, interrupted):
    """A new run from the saved config alone. Its supervisor is killed once it is under way."""
    config = interrupted.process.root / "config.gin"
    with make_cluster(f"--gin_file={config}", "--num_collectors=3") as cluster, cluster.braked():
        process = cluster.run()
        wait_for_every_seed(cluster)
        cluster.wait_until(lambda: process.train_rows, "training to start")
        process.send(signal.SIGKILL)
        cluster.wait_until(lambda: not process.survivors, "the roles to notice that their supervisor is gone")
    return types.SimpleNamespace(process=process, seeds=seeds_by_task(cluster))


def test_a_terminal_shows_progress_returns_and_roles(interrupted):
    screen = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", interrupted.process.output)
    assert re.search(r"Progress .*\d+% .*\s+Return +[▁-█]+  10\.0", screen)
    assert "replay ok   train ok   eval ok   collect-0 ok" in screen


def test_ctrl_c_exits_with_130_and_says_how_to_go_on(interrupted):
    assert interrupted.process.exit_code == 130
    assert "Resume  distrl run " in interrupted.process.output


def test_ctrl_c_gives_the_cursor_back(interrupted):
    output = interrupted.process.output
    assert output.rfind("\x1b[?25h") > output.rfind("\x1b[?25l")


def test_ctrl_c_saves_all_that_was_trained(interrupted):
    summary, clock = interrupted.summary, interrupted.clock
    assert summary["status"] == "interrupted"
    assert 0 < summary["env_steps"] == clock.env_steps < STEPS
    assert 0 < summary["train_steps"] == clock.train_steps == interrupted.rows[-1]["train_steps"]


def test_no_process_is_left_behind(interrupted, resumed):
    assert min(len(interrupted.process.descendants), len(resumed.descendants)) >= 6
    assert interrupted.survivors == resumed.survivors == []


def test_the_same_command_resumes_and_stops_at_the_total(interrupted, resumed):
    assert resumed.exit_code == 0, resumed.output
    assert resumed.summary["status"] == "finished"
    assert STEPS <= resumed.summary["env_steps"] < 1.05 * STEPS
    assert resumed.summary["seconds"] > interrupted.summary["seconds"]


def test_a_resumed_run_continues_the_metrics(interrupted, resumed):
    assert resumed.train_rows[: len(interrupted.rows)] == interrupted.rows
    for rows in (resumed.train_rows, resumed.eval_rows):
        for field in ("env_steps", "train_steps"):
            assert [row[field] for row in rows] == sorted(row[field] for row in rows)


def test_a_resumed_run_does_not_repeat_the_warm_up(cluster, interrupted, resumed):
    scores = [
        score for task in TASKS for score in cluster.journal("score", task=task)[interrupted.episodes[task] :][:8]
    ]
    assert set(scores) == {EPISODE_STEPS}


def test_the_output_is_free_of_library_noise(resumed):
    progress = r"Training DQN on |Logs are in |Resuming |starting$|[\d,]+ steps \(|Finished |  (Play|Plot|Resume) "
    ours = re.compile(progress + r"|(train|eval|collect-\d): waiting (?!for the replay)")
    assert [line for line in resumed.output.splitlines() if not ours.match(line)] == []
    assert [line for log in (resumed.root / "logs").glob("*.log") for line in foreign_lines(log.read_text())] == []


def test_the_last_lines_give_the_result_and_what_to_type_next(resumed):
    result, play, _, _ = resumed.output.splitlines()[-4:]
    assert result.endswith("Final return: 10.0, on fresh seeds; 10.0 on eval's.")
    assert play.endswith(f"distrl play --root_dir={resumed.root}")


def test_every_env_of_every_role_has_a_seed_of_its_own(interrupted):
    assert [len(seeds) for seeds in interrupted.seeds.values()] == [2, 2, 2, 1]
    assert len({seed for seeds in interrupted.seeds.values() for seed in seeds}) == 7


def test_a_resumed_run_collects_from_new_seeds(cluster, resumed):
    seeds = [seed for task in TASKS for seed in cluster.journal("seed", task=task)]
    assert len(set(seeds)) == len(seeds) > 6


def test_a_second_run_has_the_same_seeds(interrupted, repeated):
    assert repeated.seeds == interrupted.seeds


def test_the_saved_config_gives_the_same_config_again(interrupted, repeated):
    assert (repeated.process.root / "config.gin").read_text() == interrupted.config


def test_roles_save_and_exit_when_their_supervisor_is_killed(repeated):
    assert repeated.process.summary["status"] == "interrupted"
    assert Checkpoints(repeated.process.root, "main").latest().clock.train_steps > 0


def test_a_resume_that_the_learner_refuses_leaves_no_record(cluster, resumed):
    starts = resumed.root / "starts.jsonl"
    before = starts.read_text()
    # While the learner waits its turn, the launcher sees the steps that it has restored.
    with files.briefly_locked(resumed.root / "train"):
        process = cluster.run(*as_flags("DQN.learning_rate = 0.5"), "--num_collectors=1")
        cluster.wait()
    assert "holds a finished run" in process.output
    assert starts.read_text() == before
