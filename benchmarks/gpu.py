"""Checks each algorithm's update on the GPU against the CPU's, and then times whole runs on both."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.runs import run
from distrl.backends import current_backend
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import read_config
from distrl.core.algorithm import Clock
from distrl.core.lazy import tf
from distrl.envs.make import make_wrapped
from distrl.envs.slots import Slot
from distrl.testing.bench import Bench

WORKLOADS = {
    "ppo": ("bench_ppo",),
    "impala": ("impala", "Experiment.env='CartPole-v1'"),
    "dqn": ("bench_dqn",),
    "sac": ("bench_sac",),
    "sac_wide": ("bench_sac", "SAC.hidden_sizes=[1024, 1024]", "SAC.batch_size=1024", "SAC.fused_updates=16"),
    "ppo_pong": ("bench_pong", "--num_collectors=4", "Experiment.num_envs=2"),
    "dqn_pong": ("dqn_atari", "DQN.warmup_steps=1000", "DQN.capacity=50_000", "Experiment.eval_max_episode_steps=100"),
    "ppo_lstm": ("ppo_lstm_cartpole",),
    "r2d2": ("r2d2_cartpole",),
    "dreamer": ("dreamer_1m", "Experiment.env='Pendulum-v1'"),
    "dreamer_pixels": ("dreamer_12m", "Experiment.env='benchmarks.dreamer_envs:Catch'"),
    "td3": ("td3_pendulum",),
    "reinforce": ("reinforce_cartpole",),
}
ENDLESS = ("Experiment.max_env_steps=None", "Experiment.stop_at_return=None", "Experiment.eval_period=100_000_000")
TOLERANCE = 1e-3  # Of the first loss, as a share of it.


def update_once(workload: str, on_gpu: bool, given: tuple | None = None) -> tuple:
    """In a process of its own. Returns the state before, the items, the losses and the weights' change."""
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not tf.config.list_physical_devices("GPU"):
        raise RuntimeError("TensorFlow finds no GPU.")
    tf.config.experimental.enable_tensor_float_32_execution(False)  # It rounds products to 10 bits.
    preset, *flags = WORKLOADS[workload]
    experiment = make_run_spec(read_config([preset], [x for x in flags if not x.startswith("--")])).experiment
    bench = Bench(experiment.algorithm, lambda: make_wrapped(experiment, Slot("collect", 0, 1, 0)))
    while not given and not len(bench.update(bench.collect()).losses):
        pass  # It is still measuring the observations.
    state, items = given or (bench.learner.state(), bench.collect())
    bench.clock = Clock()
    bench.learner.load(state)
    staged = current_backend().stage(items) if on_gpu else items
    before, losses, after = bench.weights(), bench.update(staged).losses, bench.weights()
    return state, items, losses, np.concatenate([np.ravel(after[name] - before[name]) for name in before])


def check(workload: str, on_gpu: bool) -> tuple[bool, str]:
    """Later losses drift apart, since each update amplifies the rounding in the one before."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        state, items, losses, change = pool.submit(update_once, workload, False).result()
        *_, theirs, their_change = pool.submit(update_once, workload, on_gpu, (state, items)).result()
    error = abs(theirs[0] - losses[0]) / max(abs(losses[0]), 1e-6)
    likeness = change @ their_change / np.linalg.norm(change) / np.linalg.norm(their_change)
    is_same = len(theirs) == len(losses) and error < TOLERANCE and likeness > 0.95
    return is_same, f"first loss off by {error:.1e}, cosine {likeness:.4f} between the changes of {len(losses)} updates"


def measure(workload: str, seconds: float, gpus: int) -> str:
    preset, *flags = WORKLOADS[workload]
    flags += [f"Experiment.max_seconds={seconds}", "Experiment.eval_episodes=1", f"Runtime.learner_gpus={gpus}"]
    result = run(preset, *ENDLESS, *flags)
    if len(result.updated_rows) < 2:
        return "too few updates for a rate; raise --seconds"
    first = result.updated_rows[0]["time"] - result.started
    rates = f"{result.steady_rate:,.0f} steps/s, {result.rate_of('train_steps'):,.0f} updates/s"
    return f"{rates}, first update after {first:.0f} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=120, help="Of each run, compilation included. 0 only checks.")
    parser.add_argument("--gpus", type=int, default=1, help="For the runs. 0 checks the CPU against itself.")
    arguments, wrong = parser.parse_args(), 0
    for workload in arguments.workloads:
        is_same, words = check(workload, arguments.gpus > 0)
        wrong += not is_same
        print(f"{workload} {'agrees with' if is_same else 'DIFFERS from'} the CPU: {words}", flush=True)
        for gpus in dict.fromkeys((arguments.gpus, 0)) if arguments.seconds else ():
            print(f"{workload} on {gpus} GPUs: {measure(workload, arguments.seconds, gpus)}", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
