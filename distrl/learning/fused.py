"""Many updates in one call of TensorFlow."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import Array
from distrl.learning.training import Terms, gather
from distrl.networks.compiled import Compiled


class Fused:
    """Runs `step(rows, draw, hyper)` for draw after draw in one call, since TensorFlow's cost is per call.

    A draw holds what is particular to one update, such as the indices of its minibatch in `rows`. One turn of the loop
    ends before the next starts. With `unroll` steps in a turn, the parts of a step that need not wait for all of the
    previous one keep a second thread busy.
    """

    def __init__(self, step: Callable[[Nest, Nest, Terms], Terms], xla: bool, unroll: int = 1) -> None:
        self._step, self._unroll = step, unroll
        self._loop = Compiled(self._repeat, xla)
        self._hyper_names: list[str] = []
        self._term_shapes: dict[str, tuple[int, ...]] = {}

    def __call__(self, rows: Nest, draws: Nest, count: int, hyper: dict[str, float]) -> dict[str, np.ndarray]:
        """Trains on the first `count` of `draws [K, ...]`, and returns `count` values of each term."""
        self._hyper_names = list(hyper)
        results = self._loop(rows, draws, np.int32(count), np.array(list(hyper.values()), np.float32))
        ends = np.cumsum([math.prod(shape) for shape in self._term_shapes.values()])
        columns = zip(self._term_shapes.items(), np.split(results[:count], ends[:-1], axis=1), strict=True)
        return {name: column.reshape(count, *shape) for (name, shape), column in columns}

    def _repeat(self, rows: Nest, draws: Nest, count: Array, values: Array) -> Array:
        hyper = dict(zip(self._hyper_names, tf.unstack(values), strict=True))

        def body(index: Array, results: Any) -> tuple[Array, Any]:
            terms = self._step(rows, gather(draws, index), hyper)
            self._term_shapes = {name: tuple(term.shape) for name, term in terms.items()}
            return index + 1, results.write(index, tf.concat([tf.reshape(term, [-1]) for term in terms.values()], 0))

        def steps(size: int, progress: tuple[Array, Any]) -> tuple[Array, Any]:
            def turn(*state: Any) -> tuple[Any, ...]:
                for _ in range(size):
                    state = body(*state)
                return state

            return tuple(tf.while_loop(lambda index, _: index + size <= count, turn, progress, parallel_iterations=1))

        progress = (0, tf.TensorArray(tf.float32, nests.leaves(draws)[0].shape[0]))
        return steps(1, steps(self._unroll, progress) if self._unroll > 1 else progress)[1].stack()


def averages(terms: dict[str, np.ndarray]) -> dict[str, float]:
    """The mean of each term over the updates of one call, as metrics."""
    return {name: float(values.mean()) for name, values in terms.items() if not name.startswith("each/")}
