"""Exports through torch, and opening a run that has a torch module."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import distrl
from distrl import networks
from distrl.acting.trained import TrainedPolicy
from distrl.cli.results import export_command
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.engine import python as engine
from tests.library.helpers import PRELUDE, command
from tests.tools.exportable import make_run
from tests.with_torch.cases import CASES, CHOICE, PICTURE, VECTOR, bench_for, ppo


class Eyes(nn.Module):
    """Takes a dict, and has batch norm, dropout, and frozen and tied weights."""

    def __init__(self):
        super().__init__()
        self.seeing = nn.Sequential(nn.Conv2d(3, 2, 3).requires_grad_(False), nn.BatchNorm2d(2), nn.Dropout())
        self.places = nn.Embedding(4, 3)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        seen = self.seeing(x["front camera"].permute(0, 3, 1, 2)).flatten(1)
        return torch.cat([seen, self.second(self.first(x["vector"] + self.places(x["place"])))], 1)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > -1e9 else -x


class FixedBatch(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


class Rare(nn.Module):
    def forward(self, x):
        return torch.special.i1e(x)


FIELDS = {"front camera": PICTURE, "place": spaces.Discrete(4, start=2), "vector": spaces.Box(-2, 2, (3,), np.float64)}
NARROW = spaces.Dict(
    keys=spaces.MultiBinary(2),
    move=spaces.MultiDiscrete([2, 3], np.uint16),
    push=spaces.Box(0, 200, (2,), np.uint8),
    turn=spaces.Box(-1, 1, (1,), np.float64),
)
WITH_MODULE = ppo(encoders={"observation": networks.TorchEncoder(Eyes)}, lstm_size=4), spaces.Dict(FIELDS), NARROW
ON_TORCH = ("Experiment.algorithm = @PPO()", "Runtime.backend = 'torch'")


def with_module(module):
    bench = bench_for(ppo(encoders={"observation": networks.TorchEncoder(module)}), VECTOR, CHOICE)
    return TrainedPolicy(bench.policy, bench.weights())


def opened(path):
    """Returns a file's policy as a function of dicts of arrays."""
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda inputs: nests.map_leaves(np.asarray, module({k: torch.tensor(x) for k, x in inputs.items()}))
    session = onnxruntime.InferenceSession(path)
    names = [end.name for end in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def check_export(case, path):
    bench = bench_for(*case)
    bench.train(1)
    rng, specs = np.random.default_rng(0), bench.policy.acting_spaces.observation
    weights = {name: np.asarray(x * rng.uniform(0.5, 2, x.shape), x.dtype) for name, x in bench.weights().items()}
    TrainedPolicy(bench.policy, weights).export(path)
    actor, exported = bench.greedy(), opened(path)
    actor.load(weights)
    rows = nests.merge_axes(bench.collect().observation)
    for batch in (1, 5):
        state = bench.policy.initial_state(batch)
        for start in (0, 2):
            observation = nests.take(rows, slice(start, start + batch))
            raw = nests.map_leaves(lambda spec, x: x.astype(spec.dtype), specs, observation)
            # The state comes first, since the order must not matter.
            outputs = exported(dict([*nests.named_leaves(state, "state"), *nests.named_leaves(raw, "observation")]))
            step = actor.act(observation, state, batch)
            state = step.state
            expected = dict(nests.named_leaves({"action": actor.to_env(step.action), "next_state": state}))
            assert outputs.keys() == expected.keys()
            for name, array in expected.items():
                np.testing.assert_allclose(outputs[name], array, atol=1e-3, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("name", "suffix"), [("dreamer", ".pt2"), ("ppo on sets", ".onnx"), ("module", ".pt2"), ("module", ".onnx")]
)
def test_an_export_acts_as_the_policy_does(name, suffix, tmp_path):
    check_export(CASES.get(name, WITH_MODULE), tmp_path / f"policy{suffix}")
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("module", "name", "words"),
    [
        (Branching, "a.pt2", "must not branch"),
        (FixedBatch, "a.onnx", "size of the batch"),
        (Rare, "a.onnx", r"ONNX has no \S*i1e.*--format=torch"),
        (Rare, "a.pt", "ends in .onnx or .pt2"),
    ],
)
def test_what_cannot_be_exported_is_refused(module, name, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        with_module(module).export(tmp_path / name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("bindings", "out", "in_engine"),
    [
        (ON_TORCH, "a.onnx", False),
        (ON_TORCH, "a", True),
        (ON_TORCH[:1], "a.onnx", True),
        (ON_TORCH[:1], "a.pt2", False),
    ],
)
def test_only_tensorflows_exports_go_to_the_engine(bindings, out, in_engine, tmp_path, monkeypatch):
    make_run(tmp_path, "discrete", *bindings)
    monkeypatch.setattr(engine, "switch", lambda *_: sys.exit())
    arguments = [f"--root_dir={tmp_path}", f"--out={tmp_path / out}"]
    if in_engine:
        with pytest.raises(SystemExit):
            export_command("", arguments)
        return
    assert export_command("", arguments) == 0
    observation = np.linspace(-2, 2, 12).reshape(3, 4)
    actions = opened(tmp_path / out)({"observation": observation})["action"]
    np.testing.assert_array_equal(actions, distrl.load_policy(tmp_path).act_batch(observation))


def test_a_missing_package_is_named_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ConfigError, match=r"onnxscript.*pip install '\.\[onnx\]'"):
        with_module(Rare).export(tmp_path / "a.onnx")


SCRIPT = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.LazyLinear(4), torch.nn.BatchNorm1d(4))

if __name__ == "__main__":
    algorithm = distrl.PPO(**SMALL, encoders={"observation": distrl.networks.TorchEncoder(Net)})
    distrl.train(Sign, algorithm, steps=300, root_dir="run", num_envs=4, num_eval_envs=0)
"""
OPENING = """
import json, sys
import numpy as np, pytest, torch
import distrl
from distrl.cli.results import export_command, play_command

def refuse(event, arguments):
    assert event != "pickle.find_class" or not is_opening, arguments

is_opening = True
sys.addaudithook(refuse)
policy = distrl.load_policy("run")
play_command("", ["--root_dir=run", "--episodes=1"])
with pytest.raises(distrl.ConfigError, match="no SavedModel"):
    export_command("", ["--root_dir=run", "--out=policy"])
is_opening = False  # An export loads the file that it has just made.
export_command("", ["--root_dir=run", "--out=policy.pt2"])
print(json.dumps(policy.act_batch(np.float32([[-1], [1]])).tolist()))
"""
WITHOUT_DISTRL = """
import sys
sys.modules["distrl"] = sys.modules["mine"] = None
import torch

print(torch.export.load("policy.pt2").module()({"observation": torch.tensor([[-1.0], [1.0]])})["action"].tolist())
"""


@pytest.mark.slow
def test_a_scripts_run_opens_without_unpickling_and_its_export_needs_no_distrl(tmp_path):
    (tmp_path / "mine.py").write_text(PRELUDE + SCRIPT)
    command(tmp_path, sys.executable, "mine.py")
    actions = json.loads(command(tmp_path, sys.executable, "-c", OPENING).stdout.splitlines()[-1])
    assert json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_DISTRL], cwd=tmp_path)) == actions
