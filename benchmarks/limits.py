"""What the machine can do with nothing of distrl in the way."""

import os
import subprocess
import sys
import time

import gymnasium

# An update has this many 256x256x256 products: 4 for the actor, 2 for the targets and 10 for the critics.
_SAC_PRODUCTS = 16
_MULTIPLY = """
import numpy, time
a, count, end = numpy.ones((256, 256), numpy.float32), 0, time.perf_counter() + 2
while time.perf_counter() < end:
    a @ a
    count += 1
print(count / 2)
"""


def bare_rate(env_id: str = "CartPole-v1", seconds: float = 2.0) -> float:
    """One core stepping one env."""
    env = gymnasium.make(env_id)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(1000)]
    actions = [action.item() if action.ndim == 0 else action for action in actions]
    steps, started = 0, time.perf_counter()
    while time.perf_counter() < started + seconds:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        steps += len(actions)
    return steps / (time.perf_counter() - started)


def sac_product_rate() -> float:
    """Updates a second of `bench_sac.gin`, if every core did nothing but its large products, in OpenBLAS."""
    command, environment = [sys.executable, "-c", _MULTIPLY], os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    workers = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in os.sched_getaffinity(0)]
    return sum(float(worker.communicate()[0]) for worker in workers) / _SAC_PRODUCTS


def tensorflow_import_seconds() -> float:
    started = time.perf_counter()
    command = [sys.executable, "-c", "import os, tensorflow; os._exit(0)"]
    subprocess.run(command, stderr=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started
