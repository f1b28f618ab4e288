"""Whole runs on torch, started as users start them."""

import json
import os
import sys
from pathlib import Path

import pytest

from distrl.core.types import FROZEN
from distrl.saving.checkpoints import Checkpoints
from tests.cluster import SCRIPTS, SMALL_DQN, as_flags
from tests.library.helpers import PRELUDE, command

ON_TORCH = "Runtime.backend = 'torch'"
ENGINE = Path(os.environ["DISTRL_ENGINE"], "bin")

SCRIPT = """
import os
from torch import nn
from distrl.networks import TorchEncoder

class Net(nn.Module):
    def __init__(self, frozen=True):
        super().__init__()
        self.backbone = nn.Linear(INPUTS, 8).requires_grad_(not frozen)
        self.head = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    def forward(self, x):
        assert os.environ.get("CUDA_VISIBLE_DEVICES") != ""  # A simulator in this process may need a GPU.
        return self.head(self.backbone(x))

ppo = distrl.PPO(**SMALL, encoders={"observation": TorchEncoder(Net)})
summary = distrl.train(Sign, ppo, steps=1500, root_dir="run", num_envs=4)
print(json.dumps([summary["return_mean"], distrl.load_policy("run").act_batch([[-1], [1]]).tolist()]))
"""


UNFREEZING = """
unfrozen = TorchEncoder(functools.partial(Net, frozen=False))
ppo = distrl.PPO(**SMALL | {"learning_rate": 1e-7}, encoders={"observation": unfrozen})
distrl.train(Sign, ppo, steps=100, root_dir="tuned", num_envs=4, policies=distrl.Policies(start_from={"main": "run"}))
"""


def test_a_module_from_a_notebook_trains_with_frozen_weights_and_then_without(tmp_path):
    result = command(tmp_path, sys.executable, "-c", PRELUDE + "INPUTS = 1\n" + SCRIPT + UNFREEZING)
    assert json.loads(result.stdout) == [10, [0, 1]]
    before, after = (Checkpoints(tmp_path / name, "main").latest().weights for name in ("run", "tuned"))
    name = "trunk/observation/backbone.weight"
    assert after[name] == pytest.approx(before[name + FROZEN], abs=1e-4)


def test_a_module_with_the_wrong_shapes_is_refused_before_the_server_or_the_learner_starts(tmp_path):
    result = command(tmp_path, sys.executable, "-c", PRELUDE + "INPUTS = 3\n" + SCRIPT, code=1)
    assert "The torch module Net for trunk/observation failed on a batch (2, 1)" in result.stderr
    assert not {"train.log", "replay.log"} & {path.name for path in tmp_path.glob("run/logs/*")}


def test_a_run_goes_from_one_backend_to_the_other_and_back(tmp_path):
    def train(steps, *bindings):
        flags = as_flags(*SMALL_DQN, "Experiment.save_period = 500", *bindings)
        command(tmp_path, SCRIPTS / "distrl", "run", "--root_dir=run", f"--steps={steps}", *flags)
        assert json.loads((tmp_path / "run/summary.json").read_text())["return_mean"] == 10
        return Checkpoints(tmp_path / "run", "main").latest()

    first = train(1500, ON_TORCH)
    second = train(2500)
    assert (tmp_path / "run/policies/main/greedy/saved_model.pb").exists()
    third = train(3500, ON_TORCH)

    assert 0 < first.clock.train_steps < second.clock.train_steps < third.clock.train_steps
    assert (tmp_path / "run/logs/train.log").read_text().count("resuming main from") == 2
    assert not list(tmp_path.glob("run/policies/*/*"))  # They would be of older weights.


def test_roles_by_hand_train_and_only_the_learner_has_torch(make_cluster):
    with make_cluster(*as_flags(*SMALL_DQN, ON_TORCH, "Experiment.max_env_steps = None")) as cluster:
        roles = {role: cluster.start(role) for role in ("replay", "train", "collect", "eval")}
        cluster.wait_until(lambda: any(row["return_mean"] == 10 for row in roles["eval"].eval_rows[1:]), "learning")
        libraries = {role: Path(f"/proc/{process.pid}/maps").read_text() for role, process in roles.items()}
    assert [role for role, text in libraries.items() if "libtorch" in text] == ["train"]
    assert [role for role, text in libraries.items() if "libtensorflow" in text] == ["replay"]


@pytest.mark.parametrize(
    "population",
    [
        ("Policies.population = @SelfPlay()", "SelfPlay.period = 500", "Experiment.env = 'tests.team_envs:duel'"),
        (
            "Policies.population = @PBT()",
            "PBT.size = 2",
            "PBT.period = 500",
            "PBT.ranges = {'clip_range': (0.1, 0.3)}",
            "Experiment.env = 'tests.team_envs:team'",
        ),
    ],
    ids=["self-play", "pbt"],
)
def test_teams_and_populations_train_with_a_module_whose_frozen_weights_differ_by_member(population, tmp_path):
    (tmp_path / "nets.py").write_text(
        "import gin\nfrom torch import nn\n\n@gin.configurable\ndef fixed():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(1, 8).requires_grad_(False), nn.Linear(8, 8))\n"
    )
    (tmp_path / "run.gin").write_text(
        "import nets\ninclude 'ppo.gin'\n"
        "PPO.encoders = {'observation': @TorchEncoder()}\nTorchEncoder.module = @fixed\n"
    )
    small = ("PPO.batch_size = 64", "PPO.sequence_length = 8", "PPO.epochs = 2", "PPO.minibatches = 2")
    flags = as_flags(*population, *small, "PPO.gamma = 0.0", "PPO.learning_rate = 0.02", "Experiment.num_envs = 4")
    command(tmp_path, SCRIPTS / "distrl", "run", "--gin_file=run.gin", "--root_dir=run", "--steps=2000", *flags)
    policies = json.loads((tmp_path / "run/summary.json").read_text())["policies"]
    assert all(policy["status"] == "finished" and policy["train_steps"] for policy in policies.values())


def test_without_torch_the_run_says_how_to_get_it_and_starts_nothing(tmp_path):
    flags = ["--gin_file=ppo_cartpole.gin", "--root_dir=run", *as_flags(ON_TORCH)]
    result = command(tmp_path, ENGINE / "distrl", "run", *flags, code=2)
    assert "This needs torch" in result.stderr
    assert "pip install" in result.stderr
    assert not (tmp_path / "run").exists()
