"""`v1/` is what a small DQN run wrote in format 1. Every later release must read it, so never write it again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import distrl
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.types import steps_of
from distrl.monitoring.metrics import Metrics
from distrl.roles.replay.experience import snapshots_of
from distrl.roles.train.policy_state import PolicyState
from tests.cluster import Results
from tests.ports import registered
from tests.saving.storage import EPISODES, draw, put, serving
from tests.toy_envs import Sign


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v1", tmp_path / "run")


def spec_in(root, *bindings):
    with own_gin_state():
        return make_run_spec(read_config([root / "config.gin"], bindings))


def test_the_config_gives_its_settings(root):
    experiment = spec_in(root).experiment
    assert (experiment.env, experiment.max_env_steps) == ("tests.toy_envs:Sign-v0", 200)
    assert (experiment.algorithm.hidden_sizes, experiment.algorithm.capacity) == ((4,), 64)


def test_the_policy_plays_as_it_learned_to(root):
    policy = distrl.load_policy(root)
    assert [policy.act(np.array([sign], np.float32)) for sign in (-1, 1)] == [0, 1]


def test_a_learner_resumes_from_the_checkpoint(root):
    run_spec = spec_in(root)
    trainer = PolicyState(run_spec, run_spec.policies["main"], root)
    assert (trainer.clock.env_steps, trainer.clock.train_steps) == (205, 156)
    with np.load(root / "train" / "checkpoints" / "main" / "000000000205.npz") as stored:
        state = {name: stored[name] for name in json.loads(stored["manifest"].tobytes())["state"]}
    np.testing.assert_equal({name: trainer.learner.state()[name] for name in state}, state)


def test_the_metrics_and_the_summary_are_read_and_can_be_rewound(root):
    results = Results(root)
    assert (results.summary["status"], results.summary["env_steps"]) == ("finished", 205)
    assert [(row["env_steps"], row["return_mean"]) for row in results.eval_rows] == [(0, 3), (205, 10)]
    assert [row["train_steps"] for row in results.train_rows] == [4, 156]
    Metrics(root / "train").rewind("main", 100, generation=2)
    assert [row["env_steps"] for row in results.train_rows] == [38]


def test_a_server_gives_out_the_experience_in_the_snapshot(root, tmp_path):
    # One item more makes the rate limiter give out the others.
    run_spec = spec_in(root, "DQN.capacity = 72", "DQN.updates_per_step = 100")
    own = run_spec.policies["main"]
    with serving(tmp_path, own.replay, snapshots_of(registered(run_spec), root).latest()) as connection:
        put(connection, EPISODES, blank := bytes(own.layout.item_bytes))
        items, bad = own.layout.unpack(list(set(draw(connection, 800)) - {blank}))
    assert (len(items.step_type), bad) == (8, 0)
    earned = items.action.reshape(8, -1) == (items.observation[..., 0] > 0)
    valid = steps_of(items)
    np.testing.assert_equal(steps_of(items, items.reward)[valid], steps_of(items, earned)[valid])


def test_a_config_that_was_written_from_python_gives_its_objects():
    experiment = spec_in(Path(__file__).parent / "v1_python").experiment
    assert (experiment.env, experiment.algorithm.recurrent_core) == (Sign, distrl.networks.GRU(4))
    assert experiment.algorithm.optimizer == distrl.learning.AdamW(weight_decay=0.5)
    assert distrl.load_policy(Path(__file__).parent / "v1_python").act_batch([[-1], [1]]).tolist() == [0, 1]
