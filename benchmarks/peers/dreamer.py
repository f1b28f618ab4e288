"""Times one update of the authors' DreamerV3, in a Python that has its requirements. Prints the seconds."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

OBSERVATION, ACTION, UPDATES = 24, 6, 8  # The sizes of DeepMind Control's walker.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("dtype")
    parser.add_argument("runtime", choices=["newer", "older"], help="of XLA on a CPU")
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.checkout))
    import elements
    import jax
    from dreamerv3.agent import Agent
    from ruamel.yaml import YAML

    # The agent overwrites these flags, so XLA has to start before it does.
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_thunk_runtime={str(arguments.runtime == 'newer').lower()}"
    jax.jit(abs)(1)
    presets = YAML(typ="safe").load(arguments.checkout / "dreamerv3" / "configs.yaml")
    config = elements.Config(presets["defaults"]).update(presets["size1m"])
    config = config.update({"jax.platform": "cpu", "jax.compute_dtype": arguments.dtype})
    shared = ("seed", "jax", "batch_size", "batch_length", "replay_context", "report_length", "replica", "replicas")
    settings = elements.Config(**config.agent, logdir=tempfile.gettempdir(), **{key: config[key] for key in shared})
    seen = {name: elements.Space(bool) for name in ("is_first", "is_last", "is_terminal")}
    seen |= {"state": elements.Space(np.float32, OBSERVATION), "reward": elements.Space(np.float32)}
    agent = Agent(seen, {"action": elements.Space(np.float32, ACTION, -1, 1)}, settings)

    rng, rows = np.random.default_rng(0), (config.batch_size, config.batch_length + 1)
    batch = {name: rng.random((*rows, *x.shape)) * (x.dtype == np.float32) for name, x in agent.spaces.items()}
    batch = {name: array.astype(agent.spaces[name].dtype) for name, array in batch.items()}
    stream, carry, seconds = iter(agent.stream(iter(lambda: dict(batch), None))), agent.init_train(rows[0]), []
    for _ in range(2 + UPDATES):
        data, start = next(stream), time.perf_counter()
        carry, *_ = agent.train(carry, data)
        jax.block_until_ready(agent.params)
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[2:]), flush=True)


if __name__ == "__main__":
    main()
