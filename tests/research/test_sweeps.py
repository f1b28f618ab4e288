import csv
import io
import signal
import subprocess
import sys
import time

import pytest

import distrl
from distrl.cli import sweep
from distrl.launch.api import setup_of
from distrl.launch.local import read_setup
from distrl.networks import GRU
from distrl.sweeps import results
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
        sweep.command("", [*FLAGS, f"--vary={vary}", f"--root_dir={tmp_path / 'sweep'}"])
    assert not (tmp_path / "sweep").exists()


def test_a_config_from_python_takes_another_env(tmp_path):
    (tmp_path / "best.gin").write_text(setup_of(lambda: Paid(2.0), distrl.PPO(), 1, 0, None, None, {}).config.text())
    assert "python_object" not in read_setup([tmp_path / "best.gin"], ["Experiment.env = 'CartPole-v1'"]).config.text()


def test_the_interval_is_students():
    assert results.interval([1.0, 2.0, 3.0]) == pytest.approx((2 - 2.484, 2 + 2.484), abs=1e-3)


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


def test_a_search_prunes_a_trial_below_the_median_but_not_at_its_start(tmp_path):
    study, verdicts = Study(tmp_path, None, {"x": Between(0.0, 1.0, False)}, 5, {}, 0), []
    for score in (4, 5, 6, 1, 7):
        with study.claimed() as trial:
            pruning = _Pruning(trial, "return_mean", SETUP)
            verdicts.append([pruning.on_eval({"env_steps": steps, "return_mean": score}) for steps in (110, 520)])
            study.tell(trial, "finished", score)
    assert verdicts == [[False, False]] * 3 + [[False, True], [False, False]]
    assert len({trial.params["x"] for trial in study.trials()}) == 5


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
