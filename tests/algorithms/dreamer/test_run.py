"""One run through the four roles, on an env with every kind of field. It is resumed once."""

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
    # The warm-up is long enough that repeating it after the restart would show in the count of updates.
    algorithm = distrl.Dreamer(**TINY | {"updates_per_step": 0.25}, warmup_steps=400, prioritized=0.25, recent=0.25)
    settings = {"eval_period": 300, "held_out_steps": 200, "runtime": distrl.Runtime(xla=False)}
    for steps in (450, 900):
        distrl.train(Cue, algorithm, steps=steps, root_dir=run.root, **settings)
    return run


def test_it_keeps_its_replay_and_its_train_ratio_across_a_restart(run):
    assert "restoring" in (run.root / "logs" / "replay.log").read_text()
    # Each episode of two steps is three rows.
    assert run.summary["train_steps"] == pytest.approx(0.25 * (1.5 * run.summary["env_steps"] - 400), abs=60)
    assert any("held_out/loss/observation" in row for row in run.train_rows)


def test_tensorboard_shows_real_against_imagined(run):
    events = EventAccumulator(str(run.root / "train" / "main")).Reload()
    video = Image.open(io.BytesIO(events.Images("imagined/observation/camera")[-1].encoded_image_string))
    assert video.is_animated
    assert events.Scalars("imagined/observation/cue/error_01")[-1].value <= 1
    assert events.Scalars("imagined/observation/time/error_01")[-1].value > 0


def test_the_loaded_policy_and_both_exports_carry_the_same_state(run):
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
        assert action["say"] == said == step.action["say"]
