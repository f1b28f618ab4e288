"""The encoder that runs a user's `torch.nn.Module`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.protocol import Ops
from distrl.backends.torch.modules import TorchModule
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.lazy import torch
from distrl.core.nests import Nest
from distrl.core.settings import SettingError
from distrl.core.specs import Spec
from distrl.core.types import Array, Weights
from distrl.networks.encoders import Encoder, Module, OneHot, as_numbers, default_encoder, is_image

_TRIAL_ROWS = 5
_ROUNDING = 1e-3  # As a share of the largest output.


@dataclasses.dataclass(frozen=True)
class TorchEncoder(Encoder):
    """An encoder of your own in torch. It gets float32, with bounded whole numbers scaled as by `Flatten`, and a
    `Discrete` or `MultiDiscrete` as int64 from 0. Given for a `Dict` or a `Tuple`, it gets a dict or a tuple of those.

    Attributes:
        module: A class or function that, called with no arguments, returns a `torch.nn.Module`.
    """

    needs_torch = True

    module: Callable

    def check(self) -> None:
        if hasattr(self.module, "state_dict") and not isinstance(self.module, type):
            fix = "such as lambda: MyNet(...). In gin, leave the () off the reference."
            problem = "is a module, but each process builds its own. Give a class or a function"
            raise SettingError(self, "module", f"{problem}, {fix}")

    def build(self, name: str, spec: Nest) -> Module:
        return _TorchEncoderModule(name, spec, self.module)


class _TorchEncoderModule(TorchModule, Module):
    is_heavy = True

    def __init__(self, name: str, spec: Nest, make: Callable) -> None:
        self._spec = spec
        rng = np.random.default_rng(0)
        rows = self._inputs(NumpyOps(), nests.map_leaves(lambda leaf: _random_rows(leaf, rng), spec))
        trial = nests.map_leaves(torch.as_tensor, rows)
        with _refusing_rows_as_channels(name, spec):
            super().__init__(name, make, nests.take(trial, slice(2)))
        outputs = self._trial(trial)
        for rows in (2, 1):
            self._check_outputs(self._trial(nests.take(trial, slice(rows))), rows, outputs)
        self.size = math.prod(outputs.shape[1:])

    def __call__(self, ops: Ops, weights: Weights, *field: Nest) -> Array:
        outputs = super().__call__(ops, weights, self._inputs(ops, *field))
        return ops.reshape(ops.cast(outputs, np.float32), (-1, self.size))

    def _inputs(self, ops: Ops, field: Nest) -> Nest:
        def converted(spec: Spec, leaf: Array) -> Array:
            if isinstance(default_encoder(spec), OneHot):
                return ops.cast(leaf, np.int64) - ops.constant(spec.low)
            return as_numbers(ops, spec, leaf)

        return nests.map_leaves(converted, self._spec, field)

    def _check_outputs(self, of_few: Array, rows: int, of_many: Array) -> None:
        """Raises unless an observation has one row of outputs, which is the same among few `rows` as among many."""
        if not torch.is_tensor(of_many):
            raise ConfigError(
                f"{self._subject} returned a {type(of_many).__name__}, but must return one tensor. Pick one."
            )
        if of_many.shape[:1] != (_TRIAL_ROWS,) or _TRIAL_ROWS * of_few.numel() != rows * of_many.numel():
            raise ConfigError(
                f"{self._subject} returned the shape {tuple(of_many.shape)} for {_TRIAL_ROWS} observations, and "
                f"{tuple(of_few.shape)} for {rows}. It must return a row for each observation."
            )
        difference = (of_few.flatten().float() - of_many[:rows].flatten().float()).abs().max()
        if difference > _ROUNDING * (1 + of_many.float().abs().max()):
            raise ConfigError(
                f"{self._subject} gave one observation other outputs in another batch, so acting and training would "
                "disagree. In eval mode it must draw no noise, and use no statistics of the batch. Pass "
                "training=self.training to F.dropout, and leave a batch norm's track_running_stats on."
            )


def _refusing_rows_as_channels(name: str, spec: Nest) -> Any:
    """Returns a context in which a convolution refuses an image with its channels last. A lazy one would take it."""
    images = [leaf.shape for leaf in nests.leaves(spec) if len(leaf.shape) == 3 and is_image(leaf)]
    channels_last = [shape for shape in images if shape[-1] < min(shape[:2])]

    def check(layer: Any, inputs: tuple[Array, ...]) -> None:
        if isinstance(layer, torch.nn.Conv2d) and inputs and tuple(inputs[0].shape[1:]) in channels_last:
            raise ValueError(f"{name} has its channels last, and Conv2d needs them first. Use x.permute(0, 3, 1, 2)")

    return torch.nn.modules.module.register_module_forward_pre_hook(check)


def _random_rows(spec: Spec, rng: np.random.Generator) -> np.ndarray:
    """Returns some values of a field, within its bounds."""
    low = np.clip(-1.0 if spec.dtype.kind == "f" else 0, spec.low, spec.high)
    high = np.clip(1.0 if spec.dtype.kind == "f" else 255, spec.low, spec.high)
    return rng.uniform(low, high, (_TRIAL_ROWS, *spec.shape)).astype(spec.stored_dtype)
