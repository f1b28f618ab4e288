"""`v1_whole_numbers/` is a run of the first release, which normalised floats only. Never write it again.

`answers.json` has what that release's `load_policy` made of some observations.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import distrl
from distrl.acting.trained import TrainedPolicy
from distrl.cli.results import export_command, play_command
from distrl.core.lazy import import_tf_agents, tf
from distrl.roles.train.policy_state import PolicyState
from distrl.testing.bench import Bench
from tests.formats.stock_room import StockRoom
from tests.formats.test_v1 import spec_in

SAMPLE = Path(__file__).parent / "v1_whole_numbers"
ANSWERS = json.loads((SAMPLE / "answers.json").read_text())
ACTIONS = [answer["action"] for answer in ANSWERS]
BATCH = {
    name: np.array([answer["observation"][name] for answer in ANSWERS], space.dtype)
    for name, space in StockRoom.observation_space.items()
}


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "run")


def assert_answers(policy):
    np.testing.assert_allclose(policy.act_batch(BATCH), ACTIONS, atol=1e-6)
    for answer in ANSWERS:
        assert policy.value(answer["observation"]) == pytest.approx(answer["value"], abs=1e-5)


def test_it_loads_and_plays_as_it_did(root, capfd):
    assert_answers(distrl.load_policy(root))
    assert play_command("", [f"--root_dir={root}", "--json"]) == 0
    expected = json.loads((root / "summary.json").read_text())["return_mean"]
    assert json.loads(capfd.readouterr().out)["return_mean"] == pytest.approx(expected, abs=1e-5)


def test_its_exports_act_as_it_did(root):
    export_command("", [f"--root_dir={root}", f"--out={root / 'model'}"])
    step = import_tf_agents("trajectories").restart(tf.nest.map_structure(tf.constant, BATCH), len(ANSWERS))
    model = tf.saved_model.load(str(root / "model"))
    np.testing.assert_allclose(model.action(step, ()).action, ACTIONS, atol=1e-5)
    pytest.importorskip("tf2onnx")
    export_command("", [f"--root_dir={root}", f"--out={root / 'model.onnx'}"])
    session = pytest.importorskip("onnxruntime").InferenceSession(root / "model.onnx")
    inputs = {f"observation/{name}": leaf for name, leaf in BATCH.items()}
    np.testing.assert_allclose(session.run(None, inputs)[0], ACTIONS, atol=1e-5)


def test_it_resumes_and_keeps_its_rules_in_new_checkpoints(root):
    run_spec = spec_in(root)
    spec = run_spec.policies["main"]
    state = PolicyState(run_spec, spec, root)
    assert_answers(TrainedPolicy(spec.policy, state.weights()))
    bench = Bench(spec.algorithm, StockRoom)
    bench.learner = state.learner
    assert len(state.learner.update(bench.collect(), bench.clock, bench.hyper | {"learning_rate": 0.0}).losses)
    state.save()
    resumed = PolicyState(run_spec, spec, root)
    for policy in (distrl.load_policy(root), TrainedPolicy(spec.policy, resumed.weights())):
        np.testing.assert_allclose(policy.act_batch(BATCH), ACTIONS, atol=1e-6)


@pytest.mark.parametrize("binding", ["PPO.hidden_sizes = [5]", "PPO.normalize_observations = 'off'"])
def test_a_config_that_no_longer_fits_the_checkpoint_is_refused(root, binding):
    with (root / "config.gin").open("a") as config:
        config.write(f"{binding}\n")
    for use in (
        lambda: distrl.load_policy(root),
        lambda: play_command("", [f"--root_dir={root}"]),
        lambda: export_command("", [f"--root_dir={root}", f"--out={root / 'model'}"]),
    ):
        with pytest.raises(distrl.ConfigError, match=r"does not fit the checkpoint: \S+ is .* here"):
            use()
