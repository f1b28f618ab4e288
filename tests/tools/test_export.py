"""`distrl export`, and the learner's own exports."""

import dataclasses
import errno
import gc
import logging
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import distrl
from distrl.acting.trained import find_checkpoint, rebuilt
from distrl.backends.tensorflow.exports import SavedModelWriter
from distrl.cli.results import export_command
from distrl.config.gin.statements import PRESETS
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.lazy import import_tf_agents, tf
from distrl.roles.train import run_folder
from distrl.roles.train.policy_state import PolicyState
from distrl.saving import checkpoints
from tests.population.helpers import spec_of
from tests.tools.exportable import episodes, make_run

BATCH, STEPS = 3, 6
CASES = {
    "dqn": ("discrete", "Experiment.algorithm = @DQN()", "DQN.hidden_sizes = [16]"),
    "sac": ("continuous", "Experiment.algorithm = @SAC()", "SAC.normalize_observations = 'running'"),
    "ppo": ("nested", "Experiment.algorithm = @PPO()", "PPO.lstm_size = 8", "PPO.normalize_observations = 'running'"),
}
PLAY_ONNX = """
import sys
sys.modules["tensorflow"] = sys.modules["distrl"] = None
import numpy as np, onnxruntime

for name in sys.argv[1:]:
    session, given = onnxruntime.InferenceSession(f"{name}.onnx"), np.load(f"{name}.npz")
    names = [end.name for end in session.get_outputs()]
    for batch in (1, 3):
        state = {end.name: np.zeros((batch, end.shape[1]), "f4") for end in session.get_inputs() if end.name == "state"}
        for step in range(6):
            inputs = {key: given[key][step, :batch] for key in given if key.startswith("observation")}
            outputs = dict(zip(names, session.run(None, inputs | state)))
            state = {"state": outputs.pop("next_state")} if state else {}
            assert set(outputs) == {key for key in given if key.startswith("action")}
            for key, action in outputs.items():
                assert action.dtype == given[key].dtype, (name, key)
                np.testing.assert_allclose(action, given[key][step, :batch], atol=1e-3, err_msg=f"{name} {key}")
"""


def stacked(parts):
    return nests.map_leaves(lambda *leaves: np.stack(leaves), *parts)


def case_in(root, kind, *bindings):
    """A run's folder, observations `[STEPS, BATCH]`, and what `load_policy` does on them."""
    spaces = make_run(root, kind, *bindings)
    rows, batches = episodes(kind, spaces.observation, BATCH, STEPS)
    policy, actions = distrl.load_policy(root), []
    for row in rows:
        policy.reset()
        actions.append(stacked([policy.act(observation) for observation in row]))
    observations = nests.map_leaves(lambda spec, x: x.astype(spec.dtype), spaces.observation, stacked(batches))
    actions = nests.map_leaves(lambda spec, x: x.swapaxes(0, 1).astype(spec.dtype), spaces.action, stacked(actions))
    return types.SimpleNamespace(root=root, observations=observations, actions=actions)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {name: case_in(tmp_path_factory.mktemp(name), *case) for name, case in CASES.items()}


def run_export(root, out, *flags):
    return export_command("", [f"--root_dir={root}", f"--out={out}", *flags])


def check_saved_model(case, out):
    trajectories = import_tf_agents("trajectories")
    model = import_tf_agents("policies").SavedModelPyTFEagerPolicy(
        str(out), load_specs_from_pbtxt=True, batch_time_steps=False, use_tf_function=False
    )
    assert (model.get_train_step(), model.get_metadata()["env_step"].numpy()) == (7, 100)
    state = model.get_initial_state(BATCH)
    for step in [*range(STEPS), 0]:  # A first step clears the memory.
        kind, zeros = np.full(BATCH, min(step, 1), np.int32), np.zeros(BATCH, np.float32)
        time_step = trajectories.TimeStep(kind, zeros, zeros, nests.take(case.observations, step))
        action, state, _ = model.action(time_step, state)
        for ours, expected in zip(nests.leaves(action), nests.leaves(case.actions), strict=True):
            np.testing.assert_allclose(ours, expected[step], atol=1e-3)


def check_onnx(cases, folder):
    for name, case in cases.items():
        assert run_export(case.root, folder / f"{name}.onnx") == 0
        named = nests.named_leaves({"observation": case.observations, "action": case.actions})
        np.savez(folder / f"{name}.npz", **dict(named))
    subprocess.run([sys.executable, "-c", PLAY_ONNX, *cases], cwd=folder, check=True)


@pytest.mark.parametrize("name", CASES)
def test_a_saved_model_acts_as_load_policy_does(cases, name, tmp_path):
    assert all(len(np.unique(leaf)) > 1 for leaf in nests.leaves(cases[name].actions))
    assert run_export(cases[name].root, tmp_path / "new" / "model", "--format=saved_model") == 0
    check_saved_model(cases[name], tmp_path / "new" / "model")


def test_a_cached_graph_serves_only_the_same_policy_and_only_while_it_is_whole(cases, tmp_path, monkeypatch):
    traces, trace = [], SavedModelWriter._trace
    monkeypatch.setattr(SavedModelWriter, "_trace", lambda *given: traces.append(1) or trace(*given))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "distrl" / "exports"

    def is_traced(case):
        traces.clear()
        assert run_export(case.root, tmp_path / "model", "--format=saved_model") == 0
        check_saved_model(case, tmp_path / "model")
        return bool(traces)

    assert [is_traced(cases["dqn"]) for _ in range(2)] == [True, False]
    (entry,) = folder.iterdir()
    same_shapes = case_in(tmp_path / "other", *CASES["dqn"], "DQN.activation = 'tanh'")
    assert is_traced(same_shapes)
    (other,) = set(folder.iterdir()) - {entry}
    whole = entry.read_bytes()
    for damaged in (other.read_bytes(), whole[:-100], whole[:5000] + bytes(100) + whole[5100:]):
        entry.write_bytes(damaged)
        assert is_traced(cases["dqn"])
    assert not is_traced(cases["dqn"])
    folder.chmod(0o777)
    assert is_traced(cases["dqn"])


def test_onnx_files_act_as_load_policy_does_without_tensorflow(cases, tmp_path, capsys):
    pytest.importorskip("tf2onnx")
    pytest.importorskip("onnxruntime")
    check_onnx(cases, tmp_path)
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "input observation/front camera uint8 [batch, 8, 8, 3]" in rows
    assert "output next_state float32 [batch, 16]" in rows


def test_a_stock_agent_converts_and_its_noise_is_saved_with_it(tmp_path):
    lines = (PRESETS / "td3_pendulum.gin").read_text().splitlines()
    kept = "\n".join(line for line in lines if not line.startswith(("Experiment.env", "Td3Agent.actor_update")))
    case = case_in(tmp_path, "continuous", kept.replace("td3.td3", "ddpg.ddpg").replace("Td3", "Ddpg"))
    checkpoint = find_checkpoint(tmp_path)[1]
    with rebuilt(tmp_path, checkpoint) as policy:
        SavedModelWriter(policy, greedy=False).write(checkpoint.weights, checkpoint.clock, tmp_path / "collect")
    step = import_tf_agents("trajectories").restart(tf.constant(case.observations[0]), BATCH)
    assert tf.saved_model.load(str(tmp_path / "collect")).action(step, ()).action.shape == (BATCH, 2)
    pytest.importorskip("tf2onnx")
    run_export(tmp_path, tmp_path / "policy.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    np.testing.assert_allclose(session.run(None, {"observation": case.observations[0]})[0], case.actions[0], atol=1e-3)


def test_only_an_earlier_export_is_replaced(cases, tmp_path):
    root, out = cases["dqn"].root, tmp_path / "model"
    latest = checkpoints.Checkpoints(root, "main").latest()
    older = dataclasses.replace(latest, clock=dataclasses.replace(latest.clock, train_steps=3))
    checkpoints.write(checkpoints.Checkpoints(root, "main").best, older)
    run_export(root, out)
    run_export(root, out, "--checkpoint=best")
    assert tf.saved_model.load(str(out)).get_train_step() == 3
    (out / "notes.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for target in (out, tmp_path, out / "notes.txt"):
        for kind in ("saved_model", "onnx"):
            with pytest.raises(ConfigError, match="--out"):
                run_export(root, target, f"--format={kind}")
    assert sorted(tmp_path.rglob("*")) == before
    assert (out / "notes.txt").read_text() == "mine"


def test_what_is_missing_is_named_with_its_fix(cases, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"holds no trained policy\. Pass"):
        run_export(tmp_path, tmp_path / "out")
    (tmp_path / "train").mkdir()
    with pytest.raises(ConfigError, match="no trained policy yet"):
        run_export(tmp_path, tmp_path / "out")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[onnx\]'"):
        run_export(cases["dqn"].root, tmp_path / "out.onnx")


def test_a_learner_exports_sound_new_weights_without_tracing_again_and_outlives_a_full_disk(tmp_path, monkeypatch):
    run_spec = spec_of("team_envs:team")
    state = PolicyState(run_spec, run_spec.policies["main"], tmp_path)
    exporter, folder = run_folder.Exports([state], tmp_path, 1e-9), tmp_path / "policies" / "main"
    assert exporter.next_due([state]) is None
    state.clock.train_steps = 1
    assert exporter.next_due([]) is None
    assert run_folder.Exports([state], tmp_path, None).next_due([state]) is None
    exporter.write(exporter.next_due([state]))
    assert exporter.next_due([state]) is None

    def graphs():
        return sum(issubclass(type(thing), graph) for thing in gc.get_objects())

    graph = tf.Graph
    before = graphs()
    state.learner.load({name: array + 1 for name, array in state.learner.state().items()})
    state.clock.train_steps = 2
    exporter.write(exporter.next_due([state]))
    assert graphs() <= before

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    warnings = []
    monkeypatch.setattr(logging.getLogger(run_folder.__name__), "warning", warnings.append)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        state.clock.train_steps = 3
        exporter.write_all()
    assert "No space left" in warnings[0]
    assert sorted(path.name for path in folder.iterdir()) == ["collect", "greedy"]
    for kind in ("greedy", "collect"):
        model = tf.saved_model.load(str(folder / kind))
        assert model.get_train_step() == 2
        assert any(np.array_equal(x, state.weights()["actor/0/kernel"]) for x in model.model_variables)
        observation = nests.map_leaves(tf.constant, state.spec.policy.spaces.zero_observation(200))
        actions = model.action(import_tf_agents("trajectories").restart(observation, 200), ()).action
        assert (len(np.unique(actions)) > 1) == (kind == "collect")
