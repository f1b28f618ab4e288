"""Moves steps from an env that costs nothing to a learner that does nothing, in turn with one plain TCP stream."""

import argparse
import dataclasses
import multiprocessing
import socket
import statistics
import time

import gin
import numpy as np

from benchmarks import free_envs
from benchmarks.compare import Workload, distrl_rate
from benchmarks.peers.results import machine
from distrl.algorithms.baseline import IdleLearner, Random, RandomPolicy
from distrl.learning import PolicyStep, ReplaySpec, Update

ENVS = {"robots": 4096, "cameras": 64}
WINDOW = 32
_STREAM_BYTES = 1 << 20  # In one call.


class EchoPolicy(RandomPolicy):
    """Copies its actions from the observation, which costs nothing, and leaves them as hard to compress."""

    def act(self, ops, weights, observation, state, greedy):
        spec = self.spaces.action
        if spec.categorical:
            return PolicyStep(ops.argmax(ops.cast(observation[:, 0, 0], np.float32)), state, {})
        return PolicyStep(observation[:, : spec.size], state, {})


class CountingLearner(IdleLearner):
    """Counts each batch as an update, so that it publishes weights as often as PPO would."""

    def update(self, items, clock, hyper, chances=None):
        return Update(np.zeros(1), {})


@gin.register
@dataclasses.dataclass(frozen=True)
class Pipe(Random):
    """Takes one window of each env in a batch, through PPO's kind of queue."""

    def replay(self, num_envs):
        return ReplaySpec.queue(WINDOW, num_envs, num_envs)

    def policy(self, spaces):
        return EchoPolicy(spaces)

    def learner(self, policy, seed):
        return CountingLearner(policy)


def _send(address: tuple[str, int], seconds: float) -> None:
    data, deadline = np.random.default_rng(0).bytes(_STREAM_BYTES), time.perf_counter() + seconds
    with socket.create_connection(address) as connection:
        while time.perf_counter() < deadline:
            connection.sendall(data)


def stream_rate(seconds: float = 2.0) -> float:
    """Bytes a second between two processes on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = multiprocessing.get_context("fork").Process(target=_send, args=(listener.getsockname(), seconds))
        sender.start()
        with listener.accept()[0] as connection:
            buffer, total, started = bytearray(_STREAM_BYTES), 0, time.perf_counter()
            while size := connection.recv_into(buffer):
                total += size
            rate = total / (time.perf_counter() - started)
    sender.join()
    return rate


def pipe_rate(name: str, seed: int, seconds: float) -> tuple[float, dict[str, float]]:
    """Bytes of observations and actions a second, and each role's share of a core."""
    flags = (f"--env=benchmarks.free_envs:{name}", f"Experiment.num_envs={ENVS[name]}", "Experiment.num_eval_envs=0")
    workload = Workload(name, "random", flags=("import benchmarks.pipe", "Experiment.algorithm=@Pipe()", *flags))
    steps, run = distrl_rate(workload, seed, seconds)
    env = getattr(free_envs, name)(1)
    step_bytes = env.single_observation_space.sample().nbytes + env.single_action_space.sample().nbytes
    return steps * step_bytes, run.steady_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ENVS), help=f"from: {', '.join(ENVS)}; by default both")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.names:
        shares = []
        for seed in range(arguments.repeats):
            stream = stream_rate()
            rate, cores = pipe_rate(name, seed, arguments.seconds)
            shares.append(rate / stream)
            load = ", ".join(f"{role} {share:.0%}" for role, share in sorted(cores.items()))
            print(f"{name}: {rate / 1e6:,.0f} of {stream / 1e6:,.0f} MB/s, {shares[-1]:.1%}; {load}", flush=True)
        print(f"{name}: {statistics.median(shares):.1%} of a plain stream ({min(shares):.1%} to {max(shares):.1%})")


if __name__ == "__main__":
    main()
