"""Turns a nested observation into one vector of features."""

import numpy as np

from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.specs import Spec
from distrl.core.types import Array
from distrl.networks.ops import Ops


class Encoder:
    """Flattens numbers, one-hot encodes categories, and joins them."""

    def __init__(self, observation_spec: Nest) -> None:
        self._specs: list[Spec] = nests.leaves(observation_spec)
        self.size = sum(spec.size * (int(spec.choices.max()) if spec.categorical else 1) for spec in self._specs)

    def __call__(self, ops: Ops, observation: Nest) -> Array:
        leaves = zip(self._specs, nests.leaves(observation), strict=True)
        return ops.concat([_encode(ops, spec, leaf) for spec, leaf in leaves])


def _encode(ops: Ops, spec: Spec, leaf: Array) -> Array:
    if not spec.categorical:
        return ops.reshape(ops.cast(leaf, np.float32), (-1, spec.size))
    depth = int(spec.choices.max())
    return ops.reshape(
        ops.one_hot(ops.cast(leaf, np.int32) - spec.low.astype(np.int32), depth), (-1, spec.size * depth)
    )
