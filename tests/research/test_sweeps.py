import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

import distrl
from distrl.cli.main import sweep_command
from distrl.core.algorithm import Clock
from distrl.core.errors import Diverged
from distrl.core.statistics import interval
from distrl.launch.api import setup_of
from distrl.launch.start import read_setup
from distrl.monitoring.metrics import Metrics
from distrl.networks import GRU
from distrl.sweeps import results, runner
from distrl.sweeps.runner import _Pruning
from distrl.sweeps.space import Between, read_flags, with_values
from distrl.sweeps.study import Study
from tests.library.helpers import command, environment
from tests.research.envs import Paid

pytest.importorskip("optuna")
pytest.importorskip("matplotlib")

FLAGS = [
    "--gin_file=ppo",
    "--env=tests.research.envs:Paid",
    "--gin_param=PPO.batch_size=64",
    "--gin_param=PPO.epochs=1",
]
SETUP = setup_of(Paid, distrl.PPO(recurrent_core=GRU()), 1000, 0, None, None, {"eval_period": 100})


def test_flags_give_choices_and_ranges():
    space = read_flags(["PPO.recurrent_core = [@GRU(), None]", "PPO.epochs=uniform(1, 9)", "PPO.gamma=log(.5, 1)"])
    assert repr(space.pop("PPO.recurrent_core")) == "[@GRU(), None]"
    assert list(space.values()) == [Between(1, 9, False), Between(0.5, 1, True)]


def test_python_names_reach_nested_settings():
    experiment = with_values(SETUP, {"gamma": 0.5, "GRU.size": 7, "Experiment.num_envs": 3}).experiment
    assert (experiment.algorithm, experiment.num_envs) == (distrl.PPO(gamma=0.5, recurrent_core=GRU(7)), 3)
    with pytest.raises(distrl.ConfigError, match=r"Did you mean 'PPO\.gamma'"):
        with_values(SETUP, {"PPO.gama": 1})


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ("PPO.gamma=[0.9, 1.5]", "With PPO.gamma = 1.5: .*from 0 to 1.* Nothing has run"),
        ("PPO.gamma=uniform(0.5, 2)", "With PPO.gamma = 2"),
        ("PPO.gama=[0.9]", "Did you mean 'gamma'"),
        ("PPO.learning_rate=log(0, 1)", "for log above 0"),
        ("PPO.gamma=0.9", "needs a list"),
        ("Experiment.seed=[1, 2]", "Set seeds"),
        ("Experiment.env_arguments=[{}, {'pie': 1}]", "unexpected keyword argument 'pie'"),
        ("PPO.critic_only=[[], ['observation/x']]", "has no such field"),
    ],
)
def test_a_mistake_in_any_trial_is_caught_before_the_first_run(vary, words, tmp_path):
    with pytest.raises(distrl.ConfigError, match=words):
        sweep_command("", [*FLAGS, f"--vary={vary}", f"--root_dir={tmp_path / 'sweep'}"])
    assert not (tmp_path / "sweep").exists()


def test_a_config_from_python_takes_another_env(tmp_path):
    (tmp_path / "best.gin").write_text(setup_of(lambda: Paid(2.0), distrl.PPO(), 1, 0, None, None, {}).config.text())
    assert "python_object" not in read_setup([tmp_path / "best.gin"], ["Experiment.env = 'CartPole-v1'"]).config.text()


def test_the_interval_is_students():
    assert interval([1.0, 2.0, 3.0]) == pytest.approx((2 - 2.484, 2 + 2.484), abs=1e-3)


def test_text_stays_text_in_a_spreadsheet():
    row = {"a": "=1+1", "b": "@GRU()", "c": -1.5, "d": "1e5", "e": 'x, "y"\nz', "f": " -cmd"}
    assert list(csv.reader(io.StringIO(results.as_csv([row]))))[1] == [
        "'=1+1",
        "'@GRU()",
        "-1.5",
        "'1e5",
        row["e"],
        "' -cmd",
    ]


def test_machines_that_share_a_storage_divide_a_grid_and_resume_only_their_own(tmp_path):
    def study(machine, **about):
        return Study(
            tmp_path / machine / "shared",
            f"sqlite:///{tmp_path}/db",
            {"x": [1, 2], "y": ["a", "b"]},
            None,
            {"seeds": "1"} | about,
            0,
        )

    def claim(one, finishes=True):
        with one.claimed() as trial:
            if trial and finishes:
                one.tell(trial, "finished", 1.0)
            return trial and tuple(one.values(trial).values())

    assert claim(study("first"), finishes=False) == (1, "a")
    second = study("second")
    assert [claim(second) for _ in range(4)] == [(1, "b"), (2, "a"), (2, "b"), None]
    assert [claim(study("first")) for _ in range(2)] == [(1, "a"), None]
    with pytest.raises(distrl.ConfigError, match="seeds is 3 here and 1 there"):
        study("third", seeds="3")


def test_a_machine_tries_again_what_failed_on_another_from_the_first_seed(tmp_path):
    first, second = (Study(tmp_path / x / "same", f"sqlite:///{tmp_path}/db", {"x": [1]}, None, {}, 0) for x in "ab")
    with first.claimed() as trial:
        trial.set_user_attr("scores", [3.0])
        first.tell(trial, "failed")
    with second.claimed() as trial:
        assert (second.folder(trial), trial.user_attrs["scores"]) == (tmp_path / "b" / "same" / "trial-000", [])
        assert second.values(trial) == {"x": 1}


def test_a_search_prunes_a_trial_below_the_median_but_not_at_its_start(tmp_path):
    study, verdicts = Study(tmp_path, None, {"x": Between(0.0, 1.0, False)}, 5, {}, 0), []
    for score in (4, 5, 6, 1, 7):
        with study.claimed() as trial:
            pruning = _Pruning(trial, "return_mean", SETUP)
            verdicts.append([pruning.on_eval({"env_steps": steps, "return_mean": score}) for steps in (110, 520)])
            study.tell(trial, "finished", score)
    assert verdicts == [[False, False]] * 3 + [[False, True], [False, False]]
    assert len({trial.params["x"] for trial in study.trials()}) == 5


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Sweeps without training. `final(gamma, seed)` gives a run's final eval, or raises. `runs` lists the calls."""

    def run_setup(setup, root, *_):
        run.runs.append((setup.experiment.algorithm.gamma, setup.experiment.seed))
        Metrics(root / "eval").write(
            "main", Clock(0), {"return_mean": 0.0, "info/speed": 99.0} if run.was_lucky else {}
        )
        row = {"return_mean": 1.0} | run.final(*run.runs[-1])
        Metrics(root / "eval").write("main", Clock(10), row)
        (root / "summary.json").write_text(json.dumps({"status": "finished", "policies": {"main": {}}} | row))
        if row.get("status") == "untrained":
            raise distrl.ConfigError("It made no update.")

    def run(final, gammas=(0.1, 0.2, 0.3), was_lucky=False, **arguments):
        run.final, run.runs, run.was_lucky = final, [], was_lucky
        vary = {"gamma": gammas} if gammas else None
        rows = distrl.sweep(Paid, distrl.PPO(), vary=vary, root_dir=tmp_path, **{"jobs": 1} | arguments)
        return [
            (row["trial"], row["status"], row[arguments.get("metric", "return_mean")], row["seeds"]) for row in rows
        ]

    monkeypatch.setattr(runner, "run_setup", run_setup)
    monkeypatch.setattr(runner.Runner, "_fork_server", mock.Mock())
    monkeypatch.setattr(results, "_plot", mock.Mock())
    return run


@pytest.mark.parametrize("space", [{"gammas": [0.1, 0.2]}, {"gammas": "uniform(0.1, 0.9)", "trials": 2}])
def test_a_failed_trial_is_tried_again_at_the_end_and_by_the_next_call(scripted, space, tmp_path):
    def with_outage(gamma, seed):
        if (gamma, seed) == (scripted.runs[0][0], 1):
            raise distrl.RunError("The licence server is away.")
        return {}

    assert scripted(with_outage, seeds=2, **space) == [(1, "finished", 1, 2), (0, "failed", 1, 1)]
    first, second = dict.fromkeys(gamma for gamma, _ in scripted.runs)
    assert scripted.runs == [(first, 0), (first, 1), (second, 0), (second, 1), (first, 1)]
    assert scripted(lambda *_: {"return_mean": 5.0}, seeds=2, **space) == [(0, "finished", 3, 2), (1, "finished", 1, 2)]
    assert scripted.runs == [(first, 1)]
    assert (tmp_path / "best").resolve() == tmp_path / "trial-000" / "seed-1"


def test_a_trial_that_diverged_or_made_no_update_has_no_result_and_is_not_tried_again(scripted):
    def final(gamma, seed):
        if gamma == 0.1:
            raise Diverged("The loss is NaN.")
        return {"status": "untrained", "return_mean": 9.0} if gamma == 0.2 else {}

    expected = [(2, "finished", 1, 1), (1, "untrained", None, 0), (0, "diverged", None, 0)]
    assert (scripted(final), len(scripted.runs)) == (expected, 3)
    assert (scripted(final), scripted.runs) == (expected, [])


@pytest.mark.parametrize("was_lucky", [False, True])
def test_a_trial_whose_final_eval_lacks_the_metric_ranks_last(scripted, was_lucky, tmp_path):
    speeds = {(0.2, 1): 7.0, (0.3, 0): -1.0, (0.3, 1): -3.0}
    rows = scripted(
        lambda *run: {"info/speed": speeds[run]} if run in speeds else {},
        was_lucky=was_lucky,
        seeds=2,
        metric="info/speed",
        info_metrics=["speed"],
    )
    assert rows == [(2, "finished", -2, 2), (1, "partial", 7, 1), (0, "no metric", None, 0)]
    assert "trial-001/seed-1" in (tmp_path / "results.csv").read_text()


@pytest.mark.parametrize(("metric", "runs"), [("retrun_mean", 1), ("info/sped", 1), ("info/typo", 3)])
def test_a_misspelt_metric_is_told_as_soon_as_it_shows_and_can_be_mended(scripted, metric, runs):
    def final(gamma, seed):
        return {"info/speed": gamma}

    with pytest.raises(distrl.ConfigError, match=f"No trial's final eval has '{metric}'"):
        scripted(final, metric=metric, info_metrics=["speed", "typo"])
    assert len(scripted.runs) == runs
    assert [row[2] for row in scripted(final, metric="info/speed", info_metrics=["speed", "typo"])] == [0.3, 0.2, 0.1]
    with pytest.raises(distrl.ConfigError, match="began with other settings"):
        scripted(final, info_metrics=["speed", "typo"])


def test_seeds_alone_make_one_trial(scripted):
    with pytest.raises(distrl.ConfigError, match="nothing to vary"):
        scripted(None, gammas=None)
    assert scripted(lambda _, seed: {"return_mean": seed**2}, gammas=None, seeds=3, seed=1) == [
        (0, "finished", 14 / 3, 3)
    ]


def test_sigterm_reaches_the_script_after_the_results_are_written(scripted, tmp_path):
    def final(gamma, seed):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
        return {}

    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit((tmp_path / "results.csv").read_text()))
    try:
        with pytest.raises(SystemExit, match="0,finished"):
            scripted(final)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert len(scripted.runs) == 1


@pytest.mark.slow
def test_a_sweep_resumes_after_ctrl_c_outlives_a_failure_and_ranks_its_trials(tmp_path):
    vary = "--vary=Experiment.env_arguments=[{'pay': 1}, {'pay': -1}, {'pay': 2}]"
    words = [
        sys.executable,
        "-m",
        "distrl.cli.main",
        "sweep",
        *FLAGS,
        vary,
        "--seeds=2",
        "--steps=3000",
        "--root_dir=sweep",
    ]
    words += ["--gin_param=Runtime.max_restarts=0", "--jobs=2"]
    root = tmp_path / "sweep"
    with subprocess.Popen(words, cwd=tmp_path, env=environment()) as first:
        while first.poll() is None and not any(root.glob("trial-000/seed-0/train/checkpoints/main/*.npz")):
            time.sleep(0.05)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130
    assert "95% interval" in command(tmp_path, *words).stdout
    assert "resuming main" in (root / "trial-000" / "seed-0" / "logs" / "train.log").read_text()
    with (root / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [
        [row[key] for key in ("Experiment.env_arguments", "status", "return_mean", "low", "seeds")] for row in rows
    ] == [
        ["{'pay': 2}", "finished", "10.0", "10.0", "2"],
        ["{'pay': 1}", "finished", "5.0", "5.0", "2"],
        ["{'pay': -1}", "failed", "", "", "0"],
    ]
    assert "the simulator has gone" in rows[2]["error"]
    assert "Experiment.env_arguments = {'pay': 2}" in (root / "best.gin").read_text()
    assert (root / "best").resolve().parent.name == "trial-002"
    assert (root / "results.png").stat().st_size > 1000
