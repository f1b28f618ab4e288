"""`v3/` holds checkpoints in format 3. `ppo` has env parameters of several types, and the `.call` of its folder.

`answers.json` in each has what `load_policy` made of some observations. Never write them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import distrl
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core import plain_data
from distrl.launch import api
from distrl.roles.train.policy_state import PolicyState
from distrl.saving import checkpoints

RUNS = Path(__file__).parent / "v3"
NAMES = ["ppo", "dreamer", pytest.param("td3", marks=pytest.mark.slow)]
PARAMETERS = {"g": [(0, 5.0), (200, 9.0)], "metadata": {(1, 2): {3: (4,)}}}


@pytest.mark.parametrize("name", NAMES)
def test_the_policy_answers_as_it_did(name):
    policy = distrl.load_policy(RUNS / name)
    for answer in json.loads((RUNS / name / "answers.json").read_text()):
        observation = np.array(answer["observation"], np.float32)
        if answer["value"] is not None:
            assert policy.value(observation) == pytest.approx(answer["value"], abs=1e-4)
        np.testing.assert_allclose(policy.act(observation), answer["action"], atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_learner_resumes_with_the_score_of_the_same_task(name, tmp_path):
    root = shutil.copytree(RUNS / name, tmp_path / name)
    with own_gin_state():
        run_spec = make_run_spec(read_config([root / "config.gin"], []))
        state = PolicyState(run_spec, run_spec.policies["main"], root)
    summary = json.loads((root / "summary.json").read_text())
    assert (state.clock.train_steps, state.scores.in_eval) == (summary["train_steps"], summary["return_mean"])


def test_env_parameters_have_their_types():
    best = checkpoints.read(checkpoints.Checkpoints(RUNS / "ppo", "main").best)
    assert (best.format, best.cut_at) == (3, 20)
    assert plain_data.decode(best.env_parameters) == PARAMETERS | {"g": 9.0}


def test_the_same_call_finds_its_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = shutil.copytree(RUNS / "ppo", Path("runs/ppo_Pendulum-v1"))
    algorithm = distrl.PPO(hidden_sizes=[4], batch_size=64, sequence_length=8, epochs=1, minibatches=1)
    fields = {"num_envs": 2, "eval_episodes": 1, "eval_max_episode_steps": 20, "env_parameters": PARAMETERS}
    roots = [
        api.folder_of(api.setup_of("Pendulum-v1", algorithm, 800, seed, None, None, fields), None) for seed in (0, 1)
    ]
    assert roots[0] == usual != roots[1]
