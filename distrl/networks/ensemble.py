"""Several networks that start far apart, and so disagree wherever they have had little data (Osband et al., 2018)."""

import itertools
from collections.abc import Sequence

import numpy as np

from distrl.backends.protocol import Ops
from distrl.core.types import FROZEN, Array, Weights
from distrl.networks.layers import NORM_EPSILON, Activation, BlockDense, NormalDense, weights_of


class Ensemble:
    """`members` networks, each like a `normalized` `MLP` of the other arguments, with a prior added to its outputs.

    A prior is a network of the same shape whose random weights never change. Thanks to the norms, its outputs
    are about as large as `prior_scale`, whatever the size of the inputs. Members start in pairs with opposite outputs:
    if all were independent, then now and again all would undervalue an action, and it would never be tried.
    """

    def __init__(
        self,
        name: str,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        activation: Activation,
        members: int,
        prior_scale: float,
    ) -> None:
        names = [f"{name}/{layer}" for layer in (*range(len(hidden)), "output")]
        sizes = [members * size for size in (*hidden, outputs)]
        later = zip(names[1:], itertools.pairwise(sizes), strict=True)
        self._layers = [NormalDense(names[0], inputs, sizes[0]), *(BlockDense(x, members, *pair) for x, pair in later)]
        self._priors = {f"{x}/{kind}": f"{x}/prior_{kind}{FROZEN}" for x in names for kind in ("kernel", "bias")}
        self._first_bias = f"{names[0]}/bias"
        self._output = names[-1]
        self._activation = activation
        self._members = members
        self._prior_scale = prior_scale

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        trained, priors = weights_of(self._layers, rng), weights_of(self._layers, rng)
        # Without a bias, the norm would make a prior the same for all inputs of one direction.
        kernel = priors[self._layers[0].kernel_name]
        priors[self._first_bias] = rng.normal(0, len(kernel) ** -0.5, kernel.shape[1]).astype(np.float32)
        for name, array in (*trained.items(), *priors.items()):
            by_member = (
                array if array.ndim == 3 else array.reshape(*array.shape[:-1], self._members, -1).swapaxes(0, -2)
            )
            by_member[1::2] = by_member[:-1:2] * (-1 if name.startswith(self._output) else 1)
        return trained | {self._priors[name]: array for name, array in priors.items()}

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        """Returns the members' outputs `[B, members * outputs]` for `x [B, inputs]`."""
        priors = {name: weights[stored] for name, stored in self._priors.items()}
        return self._outputs(ops, weights, x) + self._prior_scale * self._outputs(ops, priors, x)

    def _outputs(self, ops: Ops, weights: Weights, x: Array) -> Array:
        x = ops.cast(x, np.float32)
        for layer in self._layers[:-1]:
            outputs = ops.reshape(layer(ops, weights, x), (-1, layer.size // self._members))
            x = ops.reshape(getattr(ops, self._activation)(ops.rms_norm(outputs, NORM_EPSILON)), (-1, layer.size))
        return self._layers[-1](ops, weights, x)
