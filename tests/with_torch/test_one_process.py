"""`Runtime.one_process` on torch, where it needs no engine, and nothing that only Linux has."""

import json
import sys

import pytest
import torch

import distrl
from benchmarks.constrained_envs import Effort
from distrl.monitoring.metrics import read_rows
from distrl.networks import TorchEncoder
from tests.library.helpers import PRELUDE, command
from tests.same_run.cases import CASES, PPO, Drift, bits_of, check_repeats, train
from tests.with_torch import simulators
from tests.with_torch.cases import off_policy, ppo

ON_TORCH = ("Runtime.backend = 'torch'", "Runtime.learner_threads = 1")
HERE = distrl.Runtime(one_process=True, backend="torch", learner_threads=1)


@pytest.mark.parametrize("case", CASES)
def test_a_seed_gives_the_same_bits_whatever_the_clock_does(case, tmp_path):
    check_repeats(tmp_path, case, *ON_TORCH)


@pytest.mark.parametrize("algorithm", [ppo(), off_policy(distrl.SAC, warmup_steps=50)], ids=["PPO", "SAC"])
def test_a_limit_that_is_broken_gains_weight(algorithm, tmp_path):
    distrl.train(Effort, algorithm, steps=1000, num_envs=1, constraints={"cost": 0.1}, root_dir=tmp_path, runtime=HERE)
    assert read_rows(tmp_path / "train" / "metrics.jsonl")[-1]["hyperparameters/multiplier/cost"] > 2


def test_another_seed_gives_other_bits(tmp_path):
    for seed in "12":
        train(tmp_path / seed, *PPO, *ON_TORCH, f"Experiment.seed = {seed}")
    assert bits_of(tmp_path / "1")["main"] != bits_of(tmp_path / "2")["main"]


class Watched(torch.nn.Linear):
    seen = []  # noqa: RUF012

    def __init__(self):
        super().__init__(3, 4)

    def forward(self, x):
        Watched.seen.append((torch.is_grad_enabled(), x.sum().item()))
        return super().forward(x)


def test_a_module_sees_real_values_in_acting_and_training_and_repeats(tmp_path):
    def run(name):
        Watched.seen.clear()
        algorithm = ppo(encoders={"observation": TorchEncoder(Watched)})
        distrl.train(Drift, algorithm, steps=300, eval_period=100, num_envs=2, root_dir=tmp_path / name, runtime=HERE)
        assert {is_training for is_training, _ in Watched.seen} == {True, False}
        return bits_of(tmp_path / name)

    torch.set_num_threads(1)
    assert run("a") == run("b")
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_simulator_that_exists_once_trains_and_takes_turns_with_eval(tmp_path):
    simulator = simulators.RslRl(num_envs=64)
    arguments = {"eval_env": simulator, "eval_period": 1000, "root_dir": tmp_path, "runtime": HERE}
    summary = distrl.train(simulator, ppo(batch_size=512), steps=4000, **arguments)
    assert summary["status"] == "finished"
    assert len(read_rows(tmp_path / "eval/metrics.jsonl")) > 2


def test_tensorflow_is_refused_on_a_light_install(tmp_path):
    with pytest.raises(distrl.ConfigError, match=r"Set Runtime\.backend to 'torch'"):
        train(tmp_path, *PPO)


WITHOUT_LINUX = """
import builtins, importlib.abc, os, signal, sys
import gymnasium, psutil, rich.console, torch  # They look for what the system has.

for name in ("fork", "forkpty", "register_at_fork", "killpg", "getuid", "getpgid", "pread", "nice", "setpriority"):
    delattr(os, name)
for name in ("SIGKILL", "SIGUSR1", "SIGUSR2", "SIGCONT", "SIGHUP", "SIGPIPE", "SIGBUS", "SIGCHLD", "pthread_kill"):
    delattr(signal, name)
sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios", "grpc", "tensorflow", "reverb")))
os.environ["DISTRL_ENGINE"] = "/nonexistent"

def audit(event, arguments):
    if event == "open" and str(arguments[0]).startswith("/proc") and is_importing:
        caller = sys._getframe(1).f_globals["__name__"]
        assert caller.startswith("psutil"), (caller, arguments[0])

is_importing = True
sys.addaudithook(audit)
import distrl.cli.main, distrl.launch.api, distrl.launch.one_process.run, distrl.sweeps.runner
is_importing = False
"""

TRAINING = """
from distrl.cli.main import run_command
runtime = distrl.Runtime(one_process=True, backend="torch", learner_threads=1)
dqn = distrl.DQN(hidden_sizes=[16], gamma=0, n_step=1, learning_rate=0.01, warmup_steps=200, updates_per_step=0.1)
for steps in (1000, 2000):
    summary = distrl.train(Sign, dqn, steps=steps, root_dir="run", runtime=runtime)
code = run_command("", ["--gin_file=ppo_cartpole.gin", "--one_process", "--steps=3000", f"--gin_bindings={TORCH}"])
print(json.dumps([summary["return_mean"], distrl.load_policy("run").act_batch([[-1], [1]]).tolist(), code]))
"""


def test_it_trains_and_resumes_without_the_engine_or_anything_of_linux(tmp_path):
    script = WITHOUT_LINUX + PRELUDE + f"TORCH = {ON_TORCH[0]!r}" + TRAINING
    result = command(tmp_path, sys.executable, "-c", script)
    assert json.loads(result.stdout.splitlines()[-1]) == [10, [0, 1], 0]
    assert "restoring" in (tmp_path / "run/logs/run.log").read_text()
