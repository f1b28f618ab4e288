"""Each algorithm's steady rate with its learner on the GPU, and then on the same machine's CPUs."""

import argparse
import os
from unittest import mock

from benchmarks.runs import run

WORKLOADS = {
    "ppo": ("bench_ppo",),
    "dqn": ("bench_dqn",),
    "sac": ("bench_sac",),
    "sac_wide": ("bench_sac", "SAC.hidden_sizes=[1024, 1024]", "SAC.batch_size=1024", "SAC.fused_updates=16"),
    "ppo_pong": ("bench_pong", "--num_collectors=4", "Experiment.num_envs=2"),
    "dqn_pong": ("dqn_atari", "DQN.warmup_steps=1000", "DQN.capacity=50_000", "Experiment.eval_max_episode_steps=100"),
    "ppo_lstm": ("ppo_lstm_cartpole",),
    "r2d2": ("r2d2_cartpole",),
    "td3": ("td3_pendulum",),
    "reinforce": ("reinforce_cartpole",),
}
ENDLESS = ("Experiment.max_env_steps=None", "Experiment.stop_at_return=None", "Experiment.eval_period=100_000_000")


def measure(workload: str, seconds: float) -> str:
    preset, *flags = WORKLOADS[workload]
    result = run(preset, *ENDLESS, f"Experiment.max_seconds={seconds}", "Experiment.eval_episodes=1", *flags)
    if len(result.updated_rows) < 2:
        return "too few updates for a rate; raise --seconds"
    first = result.updated_rows[0]["time"] - result.started
    rates = f"{result.steady_rate:,.0f} steps/s, {result.rate_of('train_steps'):,.0f} updates/s"
    return f"{rates}, first update after {first:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=60, help="Of each run, its first compilation included.")
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        print(f"{workload} on the GPU: {measure(workload, arguments.seconds)}", flush=True)
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            print(f"{workload} on the CPU: {measure(workload, arguments.seconds)}", flush=True)


if __name__ == "__main__":
    main()
