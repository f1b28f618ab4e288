"""`v1_sweep/` holds the study of a finished sweep, without its runs. Never write it again."""

import csv
import shutil
from pathlib import Path

import pytest

from distrl.cli.main import sweep_command

pytest.importorskip("optuna")
pytest.importorskip("matplotlib")


def test_the_same_command_ranks_its_trials_again(tmp_path):
    root = shutil.copytree(Path(__file__).parent / "v1_sweep", tmp_path / "sweep")
    flags = ["--gin_file=ppo_cartpole", "--steps=20000", "--gin_param=Experiment.eval_period=2000"]
    sweep_command("", [*flags, "--vary=PPO.learning_rate=[1e-3, 2e-3, 1.5e-3, 8e-4, 1e-8, 1e-9]", f"--root_dir={root}"])
    rows = list(csv.DictReader((root / "results.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["finished"] * 3 + ["pruned"] * 3
    assert [row["return_mean"] for row in rows[:3]] == ["391.0", "363.1", "230.2"]
