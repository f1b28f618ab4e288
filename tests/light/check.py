"""The light install, as a user has it. `.ci/check_light.sh` makes the Python that LIGHT_PYTHON names."""

import concurrent.futures
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import distrl
from distrl.monitoring.metrics import read_rows
from tests.cluster import CHECKOUT
from tests.library.helpers import PRELUDE

PYTHON = Path(os.environ["LIGHT_PYTHON"])
DISTRL = PYTHON.with_name("distrl")

WITH_TORCH = """
import importlib.util, sys, IPython, torch
assert sys.version_info >= (3, 13) and np.__version__ >= "2" and not importlib.util.find_spec("tensorflow")

class Torchy(Sign):
    def observe(self):
        return torch.tanh(torch.from_numpy(super().observe())).numpy()

summary = distrl.train(Torchy, distrl.PPO(**SMALL), steps=2000, root_dir="run", num_envs=4, record=["collect"])
print(json.dumps([summary["return_mean"], distrl.load_policy("run").act_batch([[-0.76], [0.76]]).tolist()]))
"""

NETWORK = """
import gin
import tensorflow as tf

@gin.configurable
def depth(layers=1):
    return layers

@gin.configurable
def small(units=4):
    return tf.keras.Sequential([tf.keras.layers.Dense(units, "tanh") for _ in range(depth())])
"""

KERAS_GIN = """
import their_env
import their_network
include 'ppo.gin'
Experiment.env = @make
Experiment.num_envs = 4
make.pay = 2.0
PPO.encoders = {'observation': @KerasEncoder()}
KerasEncoder.layer = @small
small.units = 6
depth.layers = 2
PPO.batch_size = 64
PPO.sequence_length = 8
PPO.gamma = 0.0
PPO.epochs = 2
PPO.minibatches = 2
PPO.learning_rate = 0.02
"""


def run(folder, *words, code=0, **variables):
    options = {"cwd": folder, "env": os.environ | variables, "timeout": 600 if "engine" in words else 300}
    result = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    assert result.returncode == code, result.stderr
    return result


def script(folder, text, code=0):
    (folder / "mine.py").write_text(PRELUDE + text)
    return run(folder, PYTHON, "mine.py", code=code)


def test_a_wrong_env_is_told_before_any_engine_is_built(tmp_path):
    cache = tmp_path / "cache"
    result = run(tmp_path, DISTRL, "run", "--gin_file=ppo", "--env=Cartpole", code=2, XDG_CACHE_HOME=str(cache))
    assert "Did you mean 'CartPole-v1'?" in result.stderr
    assert not cache.exists()


def test_a_table_names_the_extra_that_reads_it(tmp_path):
    (tmp_path / "log.csv").write_text("observation,action\n")
    result = run(tmp_path, DISTRL, "run", "--gin_file=bc", "--dataset=log.csv", code=2)
    assert "pip install '.[tables]'" in result.stderr


def test_with_no_network_the_install_says_what_to_do(tmp_path):
    offline = {"XDG_CACHE_HOME": str(tmp_path), "UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}
    result = run(tmp_path, DISTRL, "engine", "install", code=2, **offline)
    assert "The engine could not be built" in result.stderr
    assert "the network" in result.stderr
    assert "no engine yet" in run(tmp_path, DISTRL, "engine", "path", code=2, **offline).stderr


def test_after_a_killed_install_two_at_once_build_one_engine(tmp_path):
    killed = subprocess.Popen([DISTRL, "engine", "install"], stderr=subprocess.PIPE, text=True, start_new_session=True)
    assert "GB on disk" in killed.stderr.readline()
    next(line for line in killed.stderr if "installing its packages" in line)
    time.sleep(1)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.wait()
    run(tmp_path, DISTRL, "engine", "path", code=2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        words = "".join(pool.map(lambda _: run(tmp_path, DISTRL, "engine", "install").stderr, range(2)))
    assert (words.count("Building distrl's engine"), words.count("The engine is /")) == (1, 2)
    assert "Waiting for another process" in words


@pytest.fixture(scope="module")
def torchy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchy")
    return folder, script(folder, WITH_TORCH)


def test_an_env_in_main_that_calls_torch_trains(torchy):
    assert json.loads(torchy[1].stdout) == [10, [0, 1]]


def test_tensorflow_reads_its_events_and_recordings(torchy):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    root = torchy[0] / "run"
    events = EventAccumulator(str(root / "eval/main")).Reload().Scalars("eval/return_mean")
    assert [event.value for event in events] == pytest.approx(
        [row["return_mean"] for row in read_rows(root / "eval/metrics.jsonl")]
    )
    window = next(distrl.load_recording(root / "recordings").as_numpy_iterator())
    assert abs(window.observation) == pytest.approx(0.7616, abs=1e-4)


def test_export_goes_through_the_engine_and_a_call_that_cannot_says_so(torchy):
    folder = torchy[0]
    assert "input   observation" in run(folder, DISTRL, "export", "--root_dir=run", "--out=policy.onnx").stdout
    result = run(folder, PYTHON, "-c", "import distrl; distrl.load_recording('run/recordings')", code=1)
    assert "needs TensorFlow in this process" in result.stderr


def test_the_example_goes_from_a_script_through_a_sweep_to_an_export(tmp_path):
    shutil.copy(CHECKOUT / "docs" / "examples" / "sweep.py", tmp_path)
    assert "The best learning rate is 0.003\nFrom 1.5, it pushes by -1" in run(tmp_path, PYTHON, "sweep.py").stdout
    run(tmp_path, DISTRL, "export", "--root_dir=runs/slide/best", "--out=slide.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "slide.onnx")
    assert session.run(["action"], {"observation": [[1.5], [-1.5]]})[0].tolist() == [-1, 1]


def test_central_inference_works_with_the_newest_grpcio(tmp_path):
    flags = ["--gin_file=ppo_cartpole.gin", "--steps=3000", "--gin_bindings=Runtime.env_hosts=1"]
    assert "Finished" in run(tmp_path, DISTRL, "run", *flags).stdout


def test_a_keras_network_in_a_module_trains_and_plays_with_an_env_that_the_engine_cannot_import(tmp_path):
    factory = "import gin, IPython\n@gin.configurable\ndef make(pay=1.0, pause=0): return Sign(pay, pause=pause)"
    (tmp_path / "their_env.py").write_text(PRELUDE + factory)
    (tmp_path / "their_network.py").write_text(NETWORK)
    (tmp_path / "keras.gin").write_text(KERAS_GIN)
    run(tmp_path, DISTRL, "run", "--gin_file=keras.gin", "--steps=1500", "--root_dir=run")
    assert {"make.pause = 0", "small.units = 6"} <= set((tmp_path / "run/config.gin").read_text().splitlines())
    assert json.loads(run(tmp_path, DISTRL, "play", "--root_dir=run", "--json").stdout)["return_mean"] == 20


def test_an_algorithm_crosses_from_a_module_and_is_refused_from_the_script(tmp_path):
    # Its policy also stores a value that is float64 on NumPy 2, and float32 on the engine's.
    source = (CHECKOUT / "docs/examples/a2c.py").read_text()
    assert "state, {})" in source
    (tmp_path / "a2c.py").write_text(source.replace("state, {})", "state, {'scaled': features[:, 0] * np.log(2.0)})"))
    result = script(tmp_path, "import a2c\nprint(distrl.train(Sign, a2c.A2C(), steps=1000, root_dir='run')['status'])")
    assert result.stdout == "finished\n"
    result = script(tmp_path, "import a2c\nclass Mine(a2c.A2C): pass\ndistrl.train(Sign, Mine())", code=1)
    assert "Experiment.algorithm has Mine, whose code cannot go from this Python 3.13" in result.stderr


def test_the_engine_has_none_of_the_callers_packages(tmp_path):
    (tmp_path / "sinks.py").write_text("import IPython\ndef sink(role, row): pass")
    text = "import sinks\ndistrl.train(Sign, distrl.PPO(), runtime=distrl.Runtime(metrics_sinks=[sinks.sink]))"
    result = script(tmp_path, text, code=1)
    assert "No module named 'IPython'. The server and the learner run in the engine" in result.stderr


def test_other_pins_get_an_engine_of_their_own(tmp_path):
    package = run(tmp_path, PYTHON, "-c", "import distrl; print(distrl.__path__[0])").stdout.strip()
    shutil.copytree(package, tmp_path / "newer/distrl")
    newer = {"PYTHONPATH": str(tmp_path / "newer")}
    assert run(tmp_path, DISTRL, "engine", "path", **newer).stdout == run(tmp_path, DISTRL, "engine", "path").stdout
    with (tmp_path / "newer/distrl/engine/pins.txt").open("a") as pins:
        pins.write("iniconfig==2.3.1\n")
    assert "no engine yet" in run(tmp_path, DISTRL, "engine", "path", code=2, **newer).stderr
