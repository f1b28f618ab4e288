"""Whole runs whose steps come from clients."""

import contextlib
import os
import shutil
import subprocess
import threading
import time

import gymnasium
import pytest

import distrl
from tests.cluster import CHECKOUT, SCRIPTS, SMALL_DQN, TIMEOUT, as_flags
from tests.ports import free_port
from tests.toy_envs import EPISODE_STEPS

pytestmark = pytest.mark.slow


def simulate(address, ended, greedy=False, pause=0.0):
    env, client = gymnasium.make("tests.toy_envs:Sign-v0"), distrl.Client(address, greedy=greedy, timeout=TIMEOUT)
    with contextlib.suppress(distrl.Client.Finished):
        while True:
            action = client.start(env.reset()[0])
            while not any((result := env.step(action))[2:4]):
                action = client.step(*result[:2])
            client.end(*result[:2], terminated=result[2])
            time.sleep(pause)
    ended.append(greedy)


def test_a_run_learns_from_clients_across_a_collectors_crash_and_greedy_ones_are_its_eval(make_cluster):
    port, ended = free_port(), []
    clients = [{}, {}, {"greedy": True, "pause": 0.05}]
    threads = [
        threading.Thread(target=simulate, args=(f"localhost:{port}", ended), kwargs=x, daemon=True) for x in clients
    ]
    [thread.start() for thread in threads]
    flags = as_flags(*SMALL_DQN, f"Runtime.client_port = {port}", "Experiment.max_env_steps = 6000")
    with make_cluster(*flags, "--env=tests.outside.spaces:SIGN") as cluster:
        run = cluster.run()
        cluster.wait_until(lambda: run.eval_rows, "a greedy episode")
        run.role("collect-0").kill()
        cluster.wait()
    [thread.join(TIMEOUT) for thread in threads]
    assert run.exit_code == 0, run.output
    assert sorted(ended) == [False, False, True]
    assert "collect-0 was ended by SIGKILL" in run.output
    assert run.summary["return_mean"] == run.eval_rows[-1]["return_mean"] == EPISODE_STEPS
    assert "return_of" not in run.summary
    assert "distrl play" not in run.output
    assert distrl.load_policy(run.root, checkpoint="best").act([0.5]) != distrl.load_policy(run.root).act([-0.5])


def test_a_script_needs_no_greedy_client_and_distrl_env_can_be_its_simulator(tmp_path):
    port, env = free_port(), gymnasium.make("CartPole-v1")
    command = [SCRIPTS / "distrl-env", f"--collector=localhost:{port}"]
    with contextlib.ExitStack() as stack:
        right, wrong = (
            stack.enter_context(subprocess.Popen([*command, f"--env={name}"], stderr=subprocess.PIPE, text=True))
            for name in ("CartPole-v1", "Pendulum-v1")
        )
        stack.callback(right.kill)
        stack.callback(wrong.kill)
        external, runtime = distrl.External(env.observation_space, env.action_space), distrl.Runtime(client_port=port)
        summary = distrl.train(external, distrl.PPO(), steps=8000, root_dir=tmp_path, runtime=runtime)
        assert (right.wait(TIMEOUT), wrong.wait(TIMEOUT)) == (0, 2)
        assert "has other spaces" in wrong.stderr.read()
    assert (summary["status"], summary["return_of"]) == ("finished", "collectors")
    assert summary["return_mean"] > 9


def test_central_inference_trains_with_no_env_in_a_collector(make_cluster):
    flags = as_flags(
        *SMALL_DQN, "Runtime.env_hosts = 2", "Experiment.wrappers = [@ClipReward]", "ClipReward.max_reward = 0.5"
    )
    with make_cluster(*flags, "--num_collectors=2") as cluster:
        with cluster.braked():
            run = cluster.run()
            cluster.wait_until(lambda: run.train_rows, "training to start")
            hosts = {run.role(name).pid for name in ("env-0", "env-1", "env-2", "env-3", "eval")}
            assert set(cluster.journal("pid")) == hosts
        cluster.wait()
    assert run.exit_code == 0, run.output
    assert run.summary["return_mean"] == EPISODE_STEPS
    last = next(row for row in run.train_rows[::-1] if "collect/return_mean" in row)
    assert last["collect/return_mean"] == pytest.approx(2 * last["collect/shaped_return_mean"])
    assert not run.survivors


def test_a_gpu_that_is_not_there_is_an_error(make_cluster):
    with make_cluster(*as_flags(*SMALL_DQN, "Runtime.inference_device = 'gpu'")) as cluster:
        collector = cluster.start("collect", variables={"CUDA_VISIBLE_DEVICES": ""})
        cluster.wait()
    assert collector.exit_code == 2
    assert "finds none" in collector.output


@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("cargo"), reason="It needs Rust.")
def test_the_client_in_rust_trains_a_policy(make_cluster, tmp_path):
    folder, port = shutil.copytree(CHECKOUT / "docs/examples/rust_client", tmp_path / "client"), free_port()
    variables = {"DISTRL_PROTO_DIR": str(CHECKOUT / "distrl/clients"), "CARGO_TARGET_DIR": str(tmp_path)}
    subprocess.run(["cargo", "build", "--quiet"], cwd=folder, env=os.environ | variables, check=True)
    flags = as_flags(f"Runtime.client_port = {port}", "PPO.batch_size = 512", "Experiment.num_envs = 1")
    with make_cluster("--gin_file=ppo.gin", "--env=tests.outside.spaces:CORRIDOR", "--steps=12000", *flags) as cluster:
        run = cluster.run()
        log = run.root / "logs/collect-0.log"
        cluster.wait_until(lambda: log.exists() and "taking clients" in log.read_text(), "the port")
        said = subprocess.check_output([tmp_path / "debug/corridor", f"127.0.0.1:{port}"], text=True, timeout=TIMEOUT)
        cluster.wait()
    assert said.startswith("Training has finished.")
    assert run.summary["return_mean"] > -6
