"""Where a learner computes. TensorFlow uses one GPU by itself; this spreads a minibatch over several devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest


class Devices:
    """Weights and their optimizer stay on the first device, and each device computes a share of the gradient."""

    def __init__(self, names: Sequence[str]) -> None:
        self.count = max(1, len(names))
        self.has_gpu = any("GPU" in name for name in names)
        self._strategy = tf.distribute.MirroredStrategy(list(names)) if self.count > 1 else None

    def split(self, function: Callable[[Nest], tuple[Nest, Nest]], batch: Nest) -> tuple[Nest, Nest]:
        """`function(batch)` returns sums over the batch, and values for each of its rows."""
        strategy, rows = self._strategy, nests.leaves(batch)[0].shape[0]
        if strategy is None or rows < self.count:
            return function(batch)

        def share(context: Any) -> Nest:
            index = context.replica_id_in_sync_group
            return nests.take(batch, slice(index * rows // self.count, (index + 1) * rows // self.count))

        sums, values = strategy.run(function, (strategy.experimental_distribute_values_from_function(share),))
        joined = nests.map_leaves(lambda leaf: tf.concat(strategy.experimental_local_results(leaf), 0), values)
        return nests.map_leaves(lambda leaf: strategy.reduce("SUM", leaf, axis=None), sums), joined


@functools.cache
def visible_devices() -> Devices:
    """Every GPU that CUDA_VISIBLE_DEVICES leaves, or else the CPU."""
    # A process has one logical CPU unless it has asked for more.
    return Devices(
        [device.name for device in tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")]
    )
