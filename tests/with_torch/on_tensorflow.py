"""Run by the engine: trains each case on TensorFlow, and stores what went into its last update, and what came out."""

import sys

import numpy as np

from distrl.backends import current_backend
from distrl.core import nests
from tests.with_torch.cases import CASES, bench_for

if __name__ == "__main__":
    current_backend().devices.xla = False
    for name, case in CASES.items():
        bench = bench_for(*case)
        bench.train(2)  # So that the optimizer has a past.
        items = bench.collect()
        arrays = {f"items/{path}": leaf for path, leaf in nests.named_leaves(items)}
        arrays |= {f"before/{key}": np.array(array) for key, array in bench.learner.state().items()}
        arrays |= {f"clock/{key}": value for key, value in vars(bench.clock).items()}
        arrays["losses"] = bench.update(items).losses
        arrays |= {f"after/{key}": array for key, array in bench.learner.state().items()}
        np.savez(f"{sys.argv[1]}/{name}.npz", **arrays)
