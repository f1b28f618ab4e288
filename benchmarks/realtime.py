"""Times the calls of a 50 Hz client, through a kill of the learner and then of the server.

The client and its collector share one core, and every other process has the rest.
"""

import argparse
import contextlib
import gc
import os
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil

import distrl
from benchmarks.runs import free_ports, run

PERIOD = 0.02
WARMUP_STEPS = 200


def spaces() -> distrl.External:
    env = gymnasium.make("Pendulum-v1")
    return distrl.External(env.observation_space, env.action_space)


def play(port: int, core: int, latencies: list[float]) -> None:
    """Plays until training ends. It times every call but the first, which waits for the run to start."""
    os.sched_setaffinity(0, {core})
    env = gymnasium.make("Pendulum-v1")
    with distrl.Client(f"localhost:{port}") as client, contextlib.suppress(distrl.Client.Finished):

        def timed(method, *arguments):
            started = time.perf_counter()
            action = method(*arguments)
            latencies.append(1000 * (time.perf_counter() - started))
            return action

        action = client.start(env.reset(seed=0)[0])
        while True:
            time.sleep(PERIOD - time.monotonic() % PERIOD)
            observation, reward, _, truncated, _ = env.step(action)
            if truncated:
                timed(client.end, observation, reward, False)
                action = timed(client.start, env.reset()[0])
            else:
                action = timed(client.step, observation, reward)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to the run.")
    parser.add_argument("--calls", type=int, default=4000, help="at least so many")
    arguments, flags = parser.parse_known_args()
    *others, own = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    gc.freeze()
    (port,) = free_ports(1)
    latencies: list[float] = []
    client = threading.Thread(target=play, args=(port, own, latencies), daemon=True)
    client.start()
    kills = {"train": arguments.calls // 4, "replay": arguments.calls // 2}

    def on_tick(roles: dict[psutil.Process, str], root: object) -> None:
        for process, role in roles.items():
            with contextlib.suppress(OSError, psutil.Error):
                if role == "collect" and process.cpu_affinity() != [own]:
                    for member in (process, *process.children(recursive=True)):
                        for thread in member.threads():
                            os.sched_setaffinity(thread.id, {own})
                if len(latencies) > kills.get(role, sys.maxsize):
                    del kills[role]
                    process.kill()
                    print(f"killed {role} after {len(latencies):,} calls", flush=True)

    settings = (f"Runtime.client_port={port}", "SAC.hidden_sizes=[64, 64]", f"SAC.warmup_steps={WARMUP_STEPS}")
    more = ("Runtime.realtime=True", "Experiment.save_period=500", f"--steps={arguments.calls}", *flags)
    result = run("sac", "--env=benchmarks.realtime:spaces", *settings, *more, on_tick=on_tick)
    client.join(5)
    median, high, longest = np.percentile(latencies, [50, 99.9, 100])
    print(f"{len(latencies):,} calls: median {median:.2f} ms, 99.9% under {high:.2f} ms, longest {longest:.1f} ms")
    for name in ("collect/latency_max_ms", "collect/buffered_steps", "collect/dropped_steps"):
        print(f"the highest {name} in any row: {max(row.get(name, 0) for row in result.train_rows):.4g}")
    return int(bool(kills) or high >= 10 or longest > 100)


if __name__ == "__main__":
    sys.exit(main())
