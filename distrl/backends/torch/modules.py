"""Runs a `torch.nn.Module`, which owns its parameters, as a function of given weights.

Importing this does not import torch, so that a process that has no use for a module need not have torch.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from distrl.backends.protocol import Ops, TrainingWeights
from distrl.backends.torch.noise import drawing_from
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.lazy import torch
from distrl.core.nests import Nest
from distrl.core.settings import name_of
from distrl.core.types import FROZEN, NON_TRAINABLE, Array, Weights


class TorchModule:
    """A layer of your own in torch. `make` is a class or function that, with no arguments, returns a `torch.nn.Module`.
    `examples` are a batch of each of its arguments. Its parameters and buffers become weights under `name`.

    It computes the same in training as in acting: dropout is off, and batch norm uses its running statistics.
    """

    needs_torch = True

    def __init__(self, name: str, make: Callable[[], Any], *examples: Nest) -> None:
        self._make = make
        self._subject = f"The torch module {name_of(make)} for {name}"  # Of an error.
        self._examples = nests.map_leaves(torch.as_tensor, examples)
        self._module = module = self._build(seed=0)
        self._device = torch.device("cpu")
        norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)]
        # The layers that training may change. A batch norm in a frozen part of the module keeps its statistics too.
        self._live_layers = {layer for layer in module.modules() if layer.training}
        self._live_layers -= _in_frozen_parts(module) & set(norms)
        tensors = _tensors_of(module)
        of_norms = {id(buffer) for layer in norms for buffer in layer.buffers()}
        changing = self._changing_buffers()
        self._statistics = [
            key for key in changing if id(tensors[key]) in of_norms and tensors[key].is_floating_point()
        ]
        self._other_changing = [key for key in changing if id(tensors[key]) not in of_norms]
        endings = {key: "" if x.requires_grad else FROZEN for key, x in tensors.items() if _fits_float32(x)}
        endings |= dict.fromkeys([*self._statistics, *self._other_changing], NON_TRAINABLE)
        self._names = {key: f"{name}/{key}{ending}" for key, ending in endings.items()}  # By torch's own names.
        # The types of the tensors that each call gets a copy of: those that it may change, and those of whole numbers.
        copied = [key for key in endings if key in self._other_changing or not tensors[key].is_floating_point()]
        self._copied = {key: tensors[key].dtype for key in copied}
        self._refuse_hidden_parameters()

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Returns the parameters and buffers of a new module, whose random numbers follow from `rng`."""
        module = self._build(int(rng.integers(2**31)))
        arrays = {key: tensor.numpy(force=True) for key, tensor in _tensors_of(module).items()}
        return {name: np.array(arrays[key], np.float32, order="C") for key, name in self._names.items()}

    def __call__(self, ops: Ops, weights: Weights, *inputs: Nest) -> Any:
        """Returns what the module returns for the tensors `inputs`, with `weights` in place of its own."""
        device, mixed = getattr(ops, "device", None), getattr(ops, "casts_modules", False)
        if device is None:
            raise ConfigError(f"{self._subject} runs only on torch. Set Runtime.backend to 'torch'.")
        if device != self._device:
            self._module.to(device)
            self._device = device
        tensors = {key: weights[name] for key, name in self._names.items()}
        tensors |= {key: _copy_as(tensors[key], dtype) for key, dtype in self._copied.items()}
        with torch.autocast(device.type, torch.bfloat16) if mixed else contextlib.nullcontext():
            if isinstance(weights, TrainingWeights):
                outputs = self._train(weights, tensors, inputs)
            else:
                outputs = self._call(tensors, inputs)
        return torch.utils._pytree.tree_map_only(torch.Tensor, _widened, outputs) if mixed else outputs

    def _train(self, weights: TrainingWeights, tensors: Weights, inputs: Nest) -> Any:
        """Returns the same outputs as in acting, and notes in `weights` how the buffers change."""
        changed = {key: tensors[key].clone() for key in self._statistics}
        if self._other_changing:  # They change only in training mode, whose outputs would differ from those of acting.
            with torch.no_grad():
                after = self._buffers_after_training(tensors, inputs)
            changed |= {key: after[key] for key in self._other_changing}
        moved = {id(tensors[key]): changed[key] for key in self._statistics}
        with _renormalization()(moved) if moved else contextlib.nullcontext():
            outputs = self._call(tensors, inputs)
        weights.assigned |= {self._names[key]: value.detach().float() for key, value in changed.items()}
        return outputs

    def _call(self, tensors: Weights, inputs: Nest, training: Collection[Any] = ()) -> Any:
        """Calls the module on `tensors`, with the layers `training` in that mode. Its new buffers go to `tensors`."""
        with _in_modes(self._module, training):
            return torch.func.functional_call(self._module, tensors, _copies(inputs))

    def _buffers_after_training(self, tensors: Weights, inputs: Nest) -> Weights:
        """Returns all tensors as a call in training mode leaves them. It changes none."""
        after = tensors | {key: tensors.get(key, x).clone() for key, x in self._module.named_buffers()}
        self._call(after, inputs, self._live_layers)
        return after

    def _changing_buffers(self) -> list[str]:
        """Returns the names of the buffers that training changes, as tried on random inputs."""
        before = dict(self._module.named_buffers())
        if not before:
            return []
        with torch.no_grad(), drawing_from(0, torch.device("cpu")), self._explaining_errors(self._examples):
            # With other parameters too, since a buffer may have settled for these, as those of spectral norm have.
            nudged = {key: _noisy(x) for key, x in self._module.named_parameters()}
            inputs = nests.map_leaves(lambda x: _noisy(torch.cat([x, x])), self._examples)
            after = self._buffers_after_training(nudged, inputs)
        return [key for key, x in before.items() if not torch.allclose(x, after[key], 0, 0, equal_nan=True)]

    def _build(self, seed: int) -> Any:
        """Returns a new module in float32 on the CPU, which has been called once, so that lazy layers have shapes."""
        with drawing_from(seed, torch.device("cpu")):
            try:
                module = self._make()
            except Exception as error:
                problem = f"could not be made with no arguments: {type(error).__name__}: {error}"
                raise ConfigError(f"{self._subject} {problem}. To give it some, pass lambda: Net(...).") from error
            if not isinstance(module, torch.nn.Module):
                raise ConfigError(f"{self._subject} is of type {type(module).__name__}, but must be a torch.nn.Module.")
            module.to("cpu", torch.float32)
            with torch.no_grad(), _in_modes(module, ()), self._explaining_errors(self._examples):
                module(*_copies(self._examples))
        if lazy := [key for key, x in _tensors_of(module).items() if torch.nn.parameter.is_lazy(x)]:
            raise ConfigError(f"{self._subject} never calls a lazy layer, so {lazy[0]} has no shape. Remove that.")
        return module

    def _refuse_hidden_parameters(self) -> None:
        """Raises if the module uses a parameter that torch does not list. It would never train, and differ by role."""
        tensors = {key: tensor.detach().clone() for key, tensor in self._module.named_buffers()}
        tensors |= {key: tensor.detach() for key, tensor in self._module.named_parameters()}
        with torch.enable_grad():
            outputs = nests.leaves(self._call(tensors, self._examples))
        if any(getattr(output, "requires_grad", False) for output in outputs):
            raise ConfigError(
                f"{self._subject} uses a parameter that is not among its parameters(), so nothing would train it. "
                "Keep layers in attributes, an nn.ModuleList or an nn.ModuleDict, and not in a plain list or dict."
            )

    def _trial(self, *inputs: Nest) -> Any:
        """Returns the outputs of the module as it was made."""
        with torch.no_grad(), self._explaining_errors(inputs):
            return self._call({key: x.clone() for key, x in self._module.named_buffers()}, inputs)

    @contextlib.contextmanager
    def _explaining_errors(self, inputs: Nest) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            named = nests.named_leaves(inputs[0] if len(inputs) == 1 else inputs)
            shapes = ", ".join(f"{path} {tuple(x.shape)} of {x.dtype}".strip() for path, x in named)
            raise ConfigError(f"{self._subject} failed on a batch {shapes}: {type(error).__name__}: {error}") from error


def _tensors_of(module: Any) -> Weights:
    """Returns a module's parameters and buffers. One that is tied to another is there once."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _copy_as(x: Array, dtype: Any) -> Array:
    """Returns a copy of type `dtype`. It rounds a whole number, since the mean over workers may be just below it."""
    return (x if dtype.is_floating_point else x.round()).to(dtype, copy=True)


def _in_frozen_parts(module: Any) -> set[Any]:
    """Returns the layers that are, or lie inside, one that has parameters and trains none of them."""
    parts = [part for part in module.modules() if {x.requires_grad for x in part.parameters()} == {False}]
    return {layer for part in parts for layer in part.modules()}


def _fits_float32(x: Array) -> bool:
    """Returns whether a tensor can be a weight. Any other, such as the constants of a hash, stays in the module."""
    return bool(x.is_floating_point() or (not x.is_complex() and torch.equal(x.float().to(x.dtype), x)))


def _copies(inputs: Nest) -> tuple[Any, ...]:
    """Returns a module's arguments with copies of their tensors, since it may change those in place."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, tuple(inputs))


def _noisy(x: Array) -> Array:
    return x + 0.01 * torch.rand_like(x) if x.is_floating_point() else x


def _widened(x: Array) -> Array:
    return x.float() if x.is_floating_point() else x


@contextlib.contextmanager
def _in_modes(module: Any, training: Collection[Any]) -> Iterator[None]:
    """Puts the layers `training` in training mode, and the others in eval mode. Other modules may share them."""
    before = [(layer, "training", layer.training) for layer in module.modules()]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    # Without gradients, a transformer would take a way of its own, which gives other outputs where there is padding.
    torch.backends.mha.set_fastpath_enabled(False)
    for layer in module.modules():
        vars(layer)["training"] = layer in training
        if isinstance(layer, torch.nn.RNNBase):  # cuDNN has its gradient only in training mode.
            before.append((layer, "dropout", layer.dropout))
            vars(layer).update(training=True, dropout=0.0)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for layer, name, value in before:
            vars(layer)[name] = value


@functools.cache
def _renormalization() -> type:
    """Returns the class of a context that renormalises batch norms. It takes `moved`, as `_renormalized` does."""

    class Renormalization(torch.overrides.TorchFunctionMode):
        def __init__(self, moved: dict[int, Array]) -> None:
            super().__init__()
            self._moved = moved

        def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            if function is torch.nn.functional.batch_norm and id(arguments[1]) in self._moved:
                function = functools.partial(_renormalized, self._moved)
            return function(*arguments, **(keywords or {}))

    return Renormalization


def _renormalized(
    moved: dict[int, Array], x: Array, mean: Array, variance: Array, weight: Array, bias: Array, **settings: Any
) -> Array:
    """Returns batch norm's output by the running statistics, with its gradient by the batch's (Ioffe, 2017).

    With a gradient that ignores how they follow the weights, training diverges. `moved` has a copy of each running
    statistic, by the id of that, and it moves those towards the batch's.
    """
    eps, momentum = settings["eps"], settings["momentum"] or 0.1
    if x.numel() == len(mean):  # A single row has no statistics.
        return torch.nn.functional.batch_norm(x, mean, variance, weight, bias, eps=eps)
    with torch.no_grad():
        batch_variance, batch_mean = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
        factor = torch.sqrt((batch_variance + eps) / (variance + eps))
        shift = (batch_mean - mean) * torch.rsqrt(variance + eps)
        moved[id(mean)].lerp_(batch_mean, momentum)
        moved[id(variance)].lerp_(batch_variance, momentum)
    if weight is not None:
        factor, shift = weight * factor, weight * shift
    return torch.nn.functional.batch_norm(x, None, None, factor, shift if bias is None else shift + bias, True, eps=eps)
