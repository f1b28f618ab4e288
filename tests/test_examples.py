import contextlib
import importlib
import json
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import gymnasium
import pytest

import distrl
from distrl.acting.trained import TrainedPolicy
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.testing.bench import Bench
from tests.cluster import SCRIPTS, as_flags
from tests.library.helpers import command
from tests.ports import free_port
from tests.replay.helpers import eventually

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def test_the_corridor_is_learned_from_its_config(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    with own_gin_state():
        experiment = make_run_spec(read_config([EXAMPLES / "corridor.gin"], [])).experiment
    bench = Bench(experiment.algorithm, lambda: gymnasium.make(experiment.env, **experiment.env_arguments), 16)
    bench.train(4)
    policy, env = TrainedPolicy(bench.policy, bench.weights()), gymnasium.make(experiment.env, length=5)
    assert {importlib.import_module("corridor").play(policy, env) for _ in range(10)} == {1}


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a2c_learns_from_python_and_from_gin_and_resumes_and_exports(tmp_path):
    for name in ("a2c.py", "a2c.gin"):
        shutil.copy(EXAMPLES / name, tmp_path)
    command(tmp_path, sys.executable, "a2c.py", timeout=200)
    assert json.loads((tmp_path / "runs/a2c/summary.json").read_text())["return_mean"] > 150
    command(tmp_path, SCRIPTS / "distrl", "export", "--root_dir=runs/a2c", "--out=model")
    assert (tmp_path / "model/saved_model.pb").exists()
    for steps in (20_000, 60_000):
        command(tmp_path, SCRIPTS / "distrl", "run", "--gin_file=a2c.gin", "--root_dir=gin", f"--steps={steps}")
    assert re.search(r"resuming main from 2\d,\d{3} steps", (tmp_path / "gin/logs/train.log").read_text())
    assert json.loads((tmp_path / "gin/summary.json").read_text())["return_mean"] > 50


def test_a2c_conforms_and_uses_public_names_only(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    distrl.testing.check_algorithm(importlib.import_module("a2c").A2C(learning_rate=0.01, hidden_sizes=[8]))
    used = re.findall(r"\b(distrl|learning|networks)\.(\w+)", (EXAMPLES / "a2c.py").read_text())
    assert [name for home, name in used if name not in getattr(distrl, home, distrl).__all__] == []


@pytest.mark.slow
def test_the_plants_tutorial_ends_with_a_served_policy_that_beats_its_rule_within_the_limit(tmp_path):
    pytest.importorskip("tf2onnx")
    page = (EXAMPLES.parent / "plant-tutorial.md").read_text()
    (tmp_path / "tutorial.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    shutil.copy(EXAMPLES / "tank.py", tmp_path)
    output = command(tmp_path, sys.executable, "tutorial.py", timeout=330).stdout
    rule, policy = ([*map(float, x)] for x in re.findall(r"return (\S+) to (\S+), cold (\S+)", output))
    assert policy[0] > rule[1] + 3
    assert max(policy[2], rule[2]) < 11

    port = free_port()
    with subprocess.Popen([sys.executable, EXAMPLES / "serve.py", "tank.onnx", str(port)], cwd=tmp_path) as server:
        answers = []

        def ask():
            question = re.search(r"--data '(.*)'", page)[1].encode()
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}", question) as reply:
                answers.append(json.load(reply))
            return answers

        try:
            eventually(ask)
        finally:
            server.kill()
    assert answers[0]["action"][0] > 0.7


def test_the_readmes_script_learns(tmp_path):
    script = re.search(r"```python\n(.*?)```", (EXAMPLES.parents[1] / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "guess.py").write_text(script)
    assert command(tmp_path, sys.executable, "guess.py").stdout.strip() == "2"


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "length", "steps"), [("dqn.gin", 32, 8000), ("ppo.gin", 64, 10_000)])
def test_a_stock_tf_agents_program_collects_for_a_live_run(make_cluster, preset, length, steps):
    bindings = ["Runtime.table_format = 'columns'", "Experiment.eval_period = 1000", "Runtime.linger_seconds = 5"]
    with make_cluster(f"--gin_file={preset}", "--env=CartPole-v1", f"--steps={steps}", *as_flags(*bindings)) as cluster:
        _, learner, evaluator = (cluster.start(role) for role in ("replay", "train", "eval"))
        arguments = [sys.executable, EXAMPLES / "from_tf_agents.py", cluster.address, learner.root, str(length)]
        result = subprocess.run(arguments, capture_output=True, text=True, timeout=240, check=False)
        assert result.returncode == 0, result.stderr + cluster.logs()
        cluster.wait(learner, evaluator)
    update, shape = re.search(r"until update (\d+). An item's observations: (.*)\.", result.stdout).groups()
    assert (int(update) > 100, shape) == (True, f"({length + 1}, 4)")
    assert (learner.summary["status"], "malformed" in learner.output) == ("finished", False)
    assert max(row["return_mean"] for row in evaluator.eval_rows[1:]) > 60
