"""A bonus for reaching new observations, by random network distillation (Burda et al., 2019)."""

import math

import numpy as np

from distrl.backends import current_backend
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.protocol import FusedSteps, Terms
from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.types import Trajectory, Weights
from distrl.learning.training import Composite, Trainable, Variables, gather
from distrl.networks.encoders import Encoder, KerasEncoder
from distrl.networks.layers import MLP, weights_of
from distrl.networks.normalizer import Normalizer, ObservationStatistics, RunningMoments
from distrl.networks.trunk import Trunk

_HIDDEN_SIZES, _OUTPUTS = (128, 128), 32
_ROWS = 256  # In a minibatch.
_LEARNING_RATE = 1e-3


class Novelty(Composite):
    """Trains one network to predict another that stays random. Its error is large on what it has seldom seen."""

    def __init__(self, spec: Nest, encoders: dict[str, Encoder] | None, seed: int) -> None:
        """`spec` is the observation's, and both networks read that through `encoders` of their own."""
        # A user's own encoder may be pretrained, and then both networks would start alike. Its field gets the default.
        encoders = {
            path: x for path, x in (encoders or {}).items() if not (x.needs_torch or isinstance(x, KerasEncoder))
        }
        self._normalizer = Normalizer(spec, True, None, encoders)
        self._trunk = Trunk("novelty/trunk", spec, encoders)
        self._network = MLP("novelty", self._trunk.size, _HIDDEN_SIZES, _OUTPUTS, "relu", output_gain=1.0)
        rng = np.random.default_rng((seed, 1))
        self._predictor = Trainable("novelty", weights_of((self._trunk, self._network), rng))
        self._random = Variables("random", weights_of((self._trunk, self._network), rng))
        self._statistics = ObservationStatistics(self._normalizer, None)
        self._errors = RunningMoments("errors")
        self._fused: dict[int, FusedSteps] = {}  # By the size of a batch, since each needs a graph of its own.
        self.parts = [self._predictor, self._random, self._statistics, self._errors]

    def state(self) -> Weights:
        return {f"novelty/{name}": array for name, array in super().state().items()}

    def load(self, state: Weights) -> None:
        super().load({name.removeprefix("novelty/"): x for name, x in state.items() if name.startswith("novelty/")})

    def bonus(self, items: Trajectory, valid: np.ndarray) -> np.ndarray:
        """Returns the bonus `[B, L]` for the observation that each `valid` step has reached, and then trains on those.

        It is the error less the batch's mean, so that it pays neither for ending an episode nor for drawing one out.
        Its unit is the mean error so far, so it fades once nothing is new.
        """
        self._statistics.update(items.observation, valid, 1.0)
        reached = nests.merge_axes(nests.take(items.observation, np.s_[:, 1:]))
        with np.errstate(over="ignore"):  # A wild value may overflow before it is clipped.
            reached = self._normalizer(NumpyOps(0), self._statistics.weights(), reached)
        count = math.ceil(valid.size / _ROWS)
        # Neighbours go to different minibatches, so that each has some of every item.
        order = (np.arange(count * _ROWS, dtype=np.int32) % valid.size).reshape(_ROWS, count).T.copy()
        if valid.size not in self._fused:
            self._fused[valid.size] = current_backend().fuse(self._step, False)
        draws = {"order": order, "mask": valid.ravel()[order]}
        terms = self._fused[valid.size](reached, draws, count, {"learning_rate": _LEARNING_RATE})
        errors = terms["each/error"].T.ravel()[: valid.size].reshape(valid.shape)
        self._errors.update(errors[valid])
        return np.where(valid, (errors - errors[valid].mean()) / (self._errors.mean or 1.0), 0)

    def _step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        ops = current_backend().ops
        random = self._random.tensors()

        def loss(weights: Weights, batch: Nest) -> Terms:
            predicted, wanted = (
                self._network(ops, one, self._trunk(ops, one, batch["observation"])[0]) for one in (weights, random)
            )
            error = ops.mean(ops.square(predicted - wanted), -1)
            return {"loss": error, "each/error": error}

        batch = {"observation": gather(rows, draw["order"])}
        return self._predictor.minimize(loss, batch, hyper["learning_rate"], draw["mask"])
