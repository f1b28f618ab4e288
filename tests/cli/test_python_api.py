"""`distrl.run` of PPO on whole episodes from env subprocesses, to a target return, and then `distrl.load_policy`."""

import shutil
import signal
import subprocess
import sys
import types

import gin
import numpy as np
import psutil
import pytest

import distrl
from distrl.config.gin.resolve import own_gin_state
from tests import toy_envs
from tests.cluster import CHECKOUT, TIMEOUT, Results, is_running

TARGET = -5  # Untrained weights earn about -30.
BINDINGS = [
    "Experiment.algorithm = @PPO()",
    "PPO.anneal = []",
    "PPO.normalize_observations = 'off'",
    "Experiment.env = 'tests.toy_envs:Dial-v0'",
    "Experiment.vectorization = 'subprocess'",
    "Experiment.num_envs = 4",
    "Experiment.max_env_steps = 1_000_000",
    "Experiment.eval_period = 160",
    f"Experiment.stop_at_return = {TARGET}",
    "Runtime.env_workers = 2",
    "PPO.batch_episodes = 8",
    "PPO.max_episode_steps = 13",
    "PPO.hidden_sizes = [16]",
    "PPO.learning_rate = 0.01",
    "PPO.gamma = 0.0",
    "PPO.epochs = 2",
    "PPO.minibatches = 2",
]


@gin.configurable
def callers_setting(value=None):
    return value


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.fixture(scope="module")
def run(make_cluster):
    with make_cluster() as cluster, pytest.MonkeyPatch.context() as patch, own_gin_state():
        patch.setenv(toy_envs.FOLDER_VARIABLE, str(cluster.folder))
        gin.parse_config("callers_setting.value = 3")
        before = (gin.config_str(), handlers(), psutil.Process().children())
        summary = distrl.run([], BINDINGS, cluster.folder / "run")
        after = (gin.config_str(), handlers(), psutil.Process().children())
    results = Results(cluster.folder / "run")
    return types.SimpleNamespace(cluster=cluster, results=results, summary=summary, before=before, after=after)


@pytest.fixture
def policy(run):
    return distrl.load_policy(str(run.results.root))


def test_run_returns_the_summary(run):
    assert run.summary == run.results.summary
    assert run.summary["status"] == "finished"


def test_run_leaves_the_callers_gin_config_signal_handlers_and_children_as_they_were(run):
    assert run.after == run.before


def test_reaching_the_target_return_ends_the_run_with_the_weights_that_reached_it(run):
    *earlier, final = run.results.eval_rows
    assert run.summary["env_steps"] < 1_000_000
    assert final["final"]
    assert earlier[0]["return_mean"] < TARGET <= final["return_mean"] == run.summary["return_mean"]
    assert final["return_mean"] in [row["return_mean"] for row in earlier]


def test_batches_are_whole_episodes_whose_padding_is_not_counted(run):
    batches, rest = divmod(run.summary["env_steps"], 8 * toy_envs.EPISODE_STEPS)
    assert (rest, run.summary["train_steps"]) == (0, 4 * batches)
    assert batches > 0


def test_envs_run_in_worker_processes_that_end_with_the_run(run):
    workers = set(run.cluster.journal("pid", task=0))
    assert len(workers) == 2
    assert not any(psutil.pid_exists(pid) and is_running(psutil.Process(pid)) for pid in workers)


def test_run_refuses_a_bad_binding_before_it_makes_a_folder(tmp_path):
    with pytest.raises(distrl.ConfigError, match="gamma"):
        distrl.run("ppo_cartpole.gin", "PPO.gama = 0.9", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_loaded_policy_plays_the_env_as_well_as_eval_did(policy):
    env = toy_envs.Dial()
    for seed in range(2):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(toy_envs.EPISODE_STEPS):
            observation, reward, *_ = env.step(policy.act(observation))
            assert reward > -1.5


def test_a_loaded_policy_values_an_observation(policy):
    value = policy.value(np.array([1.0]))
    assert isinstance(value, float)
    assert value == policy.value([1])
    assert -4 < value < 1


def test_an_observation_of_the_wrong_shape_is_refused(policy):
    with pytest.raises(ValueError, match="shape"):
        policy.act(np.zeros(3))


def test_loading_neither_reads_nor_changes_the_callers_gin_config(run):
    with own_gin_state():
        gin.parse_config(["callers_setting.value = 3", "PPO.hidden_sizes = [5, 5]"])
        gin.finalize()
        before = gin.config_str()
        assert distrl.load_policy(run.results.root).act([1.0]) > 16
        assert (gin.config_str(), callers_setting(), gin.config_is_locked()) == (before, 3, True)


def test_a_program_that_has_locked_its_gin_config_can_load_a_policy(run):
    program = "import sys, gin, distrl; gin.finalize(); assert distrl.load_policy(sys.argv[1]).act([1.0]) > 16"
    command = [sys.executable, "-c", program, run.results.root]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_moved_folder_loads_without_the_envs_module(run, tmp_path):
    root = shutil.copytree(run.results.root, tmp_path / "moved")
    config = (root / "config.gin").read_text()
    (root / "config.gin").write_text("import absent_envs\n" + config.replace("tests.toy_envs", "absent_envs"))
    assert distrl.load_policy(root, "main").act([-1.0]) < 14


def test_an_unknown_policy_is_refused_with_the_names_that_exist(run):
    with pytest.raises(distrl.ConfigError, match="no policy 'other'; it has main"):
        distrl.load_policy(run.results.root, policy="other")


@pytest.mark.parametrize("name", ["", "absent"])
def test_a_folder_without_a_policy_is_refused(tmp_path, name):
    with pytest.raises(distrl.ConfigError, match="holds no trained policy"):
        distrl.load_policy(tmp_path / name)
    assert not list(tmp_path.iterdir())
