"""`v1_runs/` holds whole folders as the first release left them, less their logs, events and exports.

`answers.json` in each has what that release's `load_policy` made of some observations. Never write them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import distrl
from tests.cluster import Results

RUNS = Path(__file__).parent / "v1_runs"
NAMES = sorted(path.name for path in RUNS.iterdir())
QUICK = ("ppo", "r2d2")


@pytest.mark.parametrize("name", NAMES)
def test_the_policy_answers_as_it_did(name):
    policy = distrl.load_policy(RUNS / name)
    for answer in json.loads((RUNS / name / "answers.json").read_text()):
        observation = np.array(answer["observation"], np.float32)
        assert policy.value(observation) == pytest.approx(answer["value"], abs=1e-4)
        np.testing.assert_allclose(policy.act(observation), answer["action"], atol=1e-4)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_the_run_resumes_from_its_stored_config(name, tmp_path):
    run = Results(shutil.copytree(RUNS / name, tmp_path / name))
    before, rows = run.summary, run.train_rows
    steps = before["env_steps"] + 400
    after = distrl.run(run.root / "config.gin", f"Experiment.max_env_steps = {steps}", run.root)
    assert after["status"] == "finished"
    assert after["env_steps"] >= steps
    assert after["train_steps"] > before["train_steps"]
    assert run.train_rows[: len(rows)] == rows
    assert f"from {before['env_steps']:,} steps" in (run.root / "logs" / "train.log").read_text()
    had_snapshot = (RUNS / name / "replay").exists()
    assert ("restoring" in (run.root / "logs" / "replay.log").read_text()) == had_snapshot
