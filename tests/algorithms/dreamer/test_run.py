"""One run through the four roles, on an env that needs a memory and has every kind of field. It is resumed once."""

import io

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distrl
from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.types import FIRST, MID, TimeStep
from tests.algorithms.dreamer.helpers import TINY, Cue
from tests.cluster import Results
from tests.library.helpers import command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = Results(tmp_path_factory.mktemp("dreamer"))
    # Without much entropy, the actor settles on one answer before the model has learned the reward.
    wider = TINY | {"hidden_sizes": [48], "memory_size": 48, "learning_rate": 0.004, "entropy_weight": 0.1}
    algorithm = distrl.Dreamer(**wider | {"updates_per_step": 0.25}, warmup_steps=100, prioritized=0.25, recent=0.25)
    settings = {"eval_period": 300, "held_out_steps": 200, "runtime": distrl.Runtime(xla=False)}
    for steps in (700, 1800):
        distrl.train(Cue, algorithm, steps=steps, root_dir=run.root, **settings)
    return run


def test_it_learns_at_its_train_ratio_across_a_restart(run):
    assert run.summary["return_mean"] == 1
    assert "restoring" in (run.root / "logs" / "replay.log").read_text()
    # Each episode of two steps is three rows.
    assert run.summary["train_steps"] == pytest.approx(0.25 * (1.5 * run.summary["env_steps"] - 100), rel=0.1)
    assert any("held_out/loss/observation" in row for row in run.train_rows)


def test_tensorboard_shows_real_against_imagined(run):
    events = EventAccumulator(str(run.root / "train" / "main")).Reload()
    video = Image.open(io.BytesIO(events.Images("imagined/observation/camera")[-1].encoded_image_string))
    assert video.is_animated
    assert events.Scalars("imagined/observation/cue/error_01")[-1].value < 0.1
    assert events.Scalars("imagined/observation/time/error_01")[-1].value < 500


def test_the_loaded_policy_and_both_exports_remember_the_cue(run):
    onnxruntime = pytest.importorskip("onnxruntime")
    command(run.root, "distrl", "export", f"--root_dir={run.root}", "--out=policy.onnx")
    session, env = onnxruntime.InferenceSession(str(run.root / "policy.onnx")), Cue()
    policy, model = distrl.load_policy(run.root), tf.saved_model.load(str(run.root / "policies" / "main" / "greedy"))
    model_state = model.get_initial_state(1)
    for seed in range(6):
        observation, state = env.reset(seed=seed)[0], np.zeros(model_state.shape, np.float32)
        policy.reset()
        for kind in (FIRST, MID):
            batch = {name: np.array([x], env.observation_space[name].dtype) for name, x in observation.items()}
            inputs = dict(nests.named_leaves(batch, "observation")) | {"state": state}
            said, state = session.run(["action/say", "next_state"], inputs)
            time_step = TimeStep(tf.constant([kind]), tf.zeros(1), tf.ones(1), nests.map_leaves(tf.constant, batch))
            step, action = model.action(time_step, model_state), policy.act(observation)
            np.testing.assert_allclose(model_state := step.state, state, atol=1e-4)
            observation, *_ = env.step(action)
        assert action["say"] == said == step.action["say"] == env.cue
