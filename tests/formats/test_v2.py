"""`v2/` holds runs with checkpoints and snapshots in format 2: one snapshot is whole, and one is a piece.
`dreamer` and `iql` have a checkpoint alone.

`answers.json` in each has what `load_policy` made of some observations. Never write them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import distrl
from tests.cluster import Results

RUNS = Path(__file__).parent / "v2"


@pytest.mark.parametrize("name", ["whole", "pieces", "dreamer", "iql"])
def test_the_policy_answers_as_it_did(name):
    policy = distrl.load_policy(RUNS / name)
    for answer in json.loads((RUNS / name / "answers.json").read_text()):
        observation = np.array(answer["observation"], np.float32)
        assert policy.value(observation) == pytest.approx(answer["value"], abs=1e-4)
        np.testing.assert_allclose(policy.act(observation), answer["action"], atol=1e-4)


@pytest.mark.parametrize("name", ["whole", "pieces"])
@pytest.mark.slow
def test_the_run_resumes_with_its_experience(name, tmp_path):
    run = Results(shutil.copytree(RUNS / name, tmp_path / name))
    before = run.summary
    longer = [f"Experiment.max_env_steps = {before['env_steps'] + 200}", "Experiment.stop_at_return = None"]
    after = distrl.run(run.root / "config.gin", longer, run.root)
    assert after["status"] == "finished"
    assert after["train_steps"] > before["train_steps"]
    assert "restoring" in (run.root / "logs" / "replay.log").read_text()
    assert not [*run.root.glob("replay/snapshots/*.damaged")]
