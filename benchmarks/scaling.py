"""How the rate grows with collectors when cores are not the limit, and what one server's work costs."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil

from benchmarks.runs import DISTRL, run
from distrl.replay import tables
from distrl.replay.client.connection import Connection, Unreachable
from distrl.replay.client.writer import Writer
from distrl.replay.ports import claim_port

FLOOR = 0.85


class Sleepy(gymnasium.Wrapper):
    metadata = {}  # noqa: RUF012 - gymnasium reads it from the class.

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        if any(word.startswith("--task=") for word in sys.argv):  # Collectors only.
            time.sleep(0.005)
        return self.env.step(action)


gymnasium.register("Sleepy-v0", Sleepy)


def rate(collectors: int) -> float:
    """PPO's trained steps a second. Every run has the same work per step, and the same number of batches."""
    flags = ["--env=benchmarks.scaling:Sleepy-v0", f"--num_collectors={collectors}", f"--steps={4096 * collectors}"]
    batch = [f"PPO.batch_size={128 * collectors}", "PPO.sequence_length=32", "Experiment.num_envs=4"]
    return run("bench_ppo", *flags, *batch).steady_rate


@contextlib.contextmanager
def server():
    port = claim_port()
    with tempfile.TemporaryDirectory() as root:
        flags = [
            "--gin_file=bench_dqn",
            "--gin_bindings=DQN.updates_per_step=1e6",
            "--gin_bindings=DQN.slack_steps=1e9",
        ]
        flags += ["--gin_bindings=DQN.capacity=100000", "--gin_bindings=Runtime.snapshot_replay=False"]
        command = [Path(DISTRL).with_name("distrl-replay"), *flags, f"--port={port}", f"--root_dir={root}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                connection = Connection(f"127.0.0.1:{port}")
                while process.poll() is None:
                    with contextlib.suppress(Unreachable):
                        connection.info()
                        break
                    time.sleep(0.2)
                yield connection, psutil.Process(process.pid)
            finally:
                process.kill()


def server_costs() -> None:
    """CPU time of the server alone. It never looks inside an item, so random bytes of the right size will do."""
    with server() as (connection, process):

        def microseconds(action, repeats: int, each: int = 1) -> str:
            before = sum(process.cpu_times()[:2])
            for _ in range(repeats):
                action()
            return f"{(sum(process.cpu_times()[:2]) - before) / repeats / each * 1e6:,.0f} µs"

        def write(writer: Writer, items: np.ndarray) -> None:
            writer.write([items])
            writer.flush(60)

        rng, table = np.random.default_rng(0), tables.episodes("main")
        episodes, variables = Writer(connection, table), Writer(connection, tables.variables("main"))
        for size, rounds in ((3_000, 2000), (60_000, 300)):
            items = rng.integers(0, 256, (16, size), np.uint8)
            insert = microseconds(lambda items=items: write(episodes, items), rounds, 16)
            sample = microseconds(lambda: list(connection.sample(table, 64, wait=10)), rounds // 2, 64)
            print(f"An item of {size // 1000} kB: {insert} to insert, in rounds of 16; {sample} to sample")
        print(f"A check for new weights: {microseconds(connection.info, 5000)}")
        for size, pulls in ((20_000, 3000), (1_000_000, 500), (7_000_000, 100)):
            write(variables, rng.integers(0, 256, (1, size), np.uint8))
            print(
                f"A pull of {size // 1000:,} kB: {microseconds(lambda: connection.newest(variables.table, 60), pulls)}"
            )
        heartbeat, writer = np.frombuffer(b" " * 500, np.uint8)[None], Writer(connection, tables.reports("main"))
        print(f"A report or a heartbeat: {microseconds(lambda: write(writer, heartbeat), 3000)}")


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    one, many = rate(1), rate(16)
    print(
        f"1 collector: {one:,.0f} steps/s; 16: {many:,.0f} steps/s, {many / one / 16:.0%} of linear, floor {FLOOR:.0%}"
    )
    server_costs()
    return int(many / one / 16 < FLOOR)


if __name__ == "__main__":
    sys.exit(main())
