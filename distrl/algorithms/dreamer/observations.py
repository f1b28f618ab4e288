"""How each field of an observation enters Dreamer's model, and how the model predicts it."""

import dataclasses
import itertools
import math

import numpy as np

from distrl.algorithms.dreamer.maths import symlog
from distrl.algorithms.dreamer.settings import DreamerSettings
from distrl.networks import (
    Array,
    ChannelsLast,
    Encoder,
    Module,
    Nest,
    OneHot,
    Ops,
    Spec,
    TrainingOps,
    Trunk,
    Weights,
    is_image,
    nests,
)
from distrl.networks.actions import is_mask
from distrl.networks.layers import BlockDense, Network, NormActivation, NormalDense, NormedMLP, PaddedConvolution

LEARNER_ONLY = (
    "critic/"  # Starts the names of all weights that acting does not need, which keeps them from the collectors.
)

_MASK = "action_mask"
_WIDTHS = (2, 3, 4, 4)  # Each stage's channels, in units of `cnn_depth`.
_KERNEL = 5
_LEAST_SIDE = 4  # That a further stage may leave.


class Pyramid:
    """The shapes of an image's stages. Each halves the sides, which are padded until all of that comes out even."""

    def __init__(self, name: str, spec: Spec, depth: int) -> None:
        self._channels_last = ChannelsLast(name, spec)
        self.shape = height, width, channels = self._channels_last.shape
        stages = int(np.clip(math.log2(min(height, width) / _LEAST_SIDE), 1, len(_WIDTHS)))
        self.channels = [channels, *(depth * factor for factor in _WIDTHS[:stages])]
        self.top = (math.ceil(height / 2**stages), math.ceil(width / 2**stages), self.channels[-1])  # The last map.
        self.padding = ((0, 0), (0, -height % 2**stages), (0, -width % 2**stages), (0, 0))
        self._low = float(spec.low.min())
        self._span = float(spec.high.max()) - self._low
        self.is_bounded = 0 < self._span < 2**16

    def numbers(self, ops: Ops, leaf: Array) -> Array:
        """Returns `[N, height, width, channels]`: from 0 to 1 if the space has bounds, and otherwise in symlog."""
        x = ops.cast(self._channels_last(ops, leaf), np.float32)
        return (x - self._low) * np.float32(1 / self._span) if self.is_bounded else symlog(ops, x)


@dataclasses.dataclass(frozen=True)
class ImageEncoder(Encoder):
    """Encodes an image with a convolution and a pooling for each stage of its `Pyramid`."""

    depth: int
    activation: str

    def build(self, name: str, spec: Spec) -> Module:
        return _ImageModule(name, Pyramid(name, spec, self.depth), self.activation)


class _ImageModule(Module):
    is_heavy = True

    def __init__(self, name: str, pyramid: Pyramid, activation: str) -> None:
        self._pyramid = pyramid
        self.size = math.prod(pyramid.top)
        self._stages = _stages(name, pyramid.channels, activation)
        self.parts = [part for stage in self._stages for part in stage]

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        x = ops.pad(self._pyramid.numbers(ops, leaf) - 0.5 * self._pyramid.is_bounded, self._pyramid.padding)
        for convolution, norm in self._stages:
            x = norm(ops, weights, ops.max_pool(convolution(ops, weights, x)))
        return ops.reshape(x, (-1, self.size))


class ImageDecoder(Network):
    """Predicts an image from the model's state, through the stages of its `Pyramid` in reverse."""

    def __init__(self, name: str, pyramid: Pyramid, config: DreamerSettings) -> None:
        self.pyramid = pyramid
        top = math.prod(pyramid.top)
        activation = config.activation
        self._blocks = math.gcd(config.blocks, pyramid.top[-1])
        self._from_memory = BlockDense(f"{name}/memory", self._blocks, config.memory_size, top)
        hidden = [2 * config.hidden_sizes[0]]
        self._from_latent = NormedMLP(f"{name}/latent", config.classes * config.latents, hidden, activation, top)
        self._norm = NormActivation(name, pyramid.top[-1], activation)
        self._stages = _stages(name, pyramid.channels[:0:-1], activation)
        self._output = PaddedConvolution(f"{name}/output", _KERNEL, _KERNEL, *pyramid.channels[1::-1])
        stages = (part for stage in self._stages for part in stage)
        self.parts = [self._from_memory, self._from_latent, self._norm, *stages, self._output]

    def __call__(self, ops: TrainingOps, weights: Weights, memory: Array, latent: Array) -> Array:
        """Returns its prediction of `pyramid.numbers`."""
        height, width, channels = self.pyramid.top
        # Each block of the memory draws some of the channels, all over the image.
        x = self._from_memory(ops, weights, memory)
        x = ops.reshape(x, (-1, self._blocks, height * width, channels // self._blocks))
        x = ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (-1, height * width * channels))
        x = self._norm(ops, weights, ops.reshape(x + self._from_latent(ops, weights, latent), (-1, *self.pyramid.top)))
        for convolution, norm in self._stages:
            x = norm(ops, weights, convolution(ops, weights, _doubled(ops, x)))
        x = self._output(ops, weights, _doubled(ops, x))[:, : self.pyramid.shape[0], : self.pyramid.shape[1]]
        return ops.sigmoid(x) if self.pyramid.is_bounded else x


def _stages(name: str, channels: list[int], activation: str) -> list[tuple[PaddedConvolution, NormActivation]]:
    return [
        (
            PaddedConvolution(f"{name}/{index}", _KERNEL, _KERNEL, *pair),
            NormActivation(f"{name}/{index}", pair[1], activation),
        )
        for index, pair in enumerate(itertools.pairwise(channels))
    ]


def _doubled(ops: TrainingOps, x: Array) -> Array:
    """Doubles the sides of `x [N, height, width, channels]` by repeating each pixel."""
    size, height, width, channels = x.shape
    spread = ops.broadcast_to(x[:, :, None, :, None], (size, height, 2, width, 2, channels))
    return ops.reshape(spread, (size, 2 * height, 2 * width, channels))


def encoders_for(config: DreamerSettings, observation_spec: Nest) -> dict[str, Encoder]:
    """Returns Dreamer's encoder for each field, followed by the user's own, which take precedence."""

    def default(path: str, spec: Spec) -> Encoder:
        if _is_picture(path, spec):
            return ImageEncoder(config.cnn_depth, config.activation)
        return OneHot() if spec.categorical else Symlog()

    own = config.encoders or {}
    fields = nests.named_leaves(observation_spec, "observation")
    return {path: default(path, spec) for path, spec in fields if path not in own} | own


def _is_picture(path: str, spec: Spec) -> bool:
    return is_image(spec) and not spec.categorical and not is_mask(path)


def _in_symlog(ops: Ops, spec: Spec, leaf: Array) -> Array:
    return symlog(ops, ops.reshape(ops.cast(leaf, np.float32), (-1, spec.size)))


@dataclasses.dataclass(frozen=True)
class Symlog(Encoder):
    """Encodes numbers as their symlog."""

    def build(self, name: str, spec: Spec) -> Module:
        return _SymlogModule(spec)


class _SymlogModule(Module):
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.size = spec.size

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        return _in_symlog(ops, self._spec, leaf)


class Embedding(Network):
    """Joins the fields' features. Those of vectors go through hidden layers together, which images have had."""

    def __init__(self, config: DreamerSettings, trunk: Trunk) -> None:
        self._fields = trunk.fields
        self._modules = modules = trunk.modules
        light = sum(module.size for module in modules if not module.is_heavy)
        self.parts = [NormedMLP("embedding", light, config.hidden_sizes, config.activation)] if light else []
        self.size = sum(part.size for part in self.parts) + sum(module.size for module in modules if module.is_heavy)

    def __call__(self, ops: Ops, weights: Weights, observation: Nest) -> Array:
        heavy: list[Array] = []
        light: list[Array] = []
        for module, field in zip(self._modules, self._fields, strict=True):
            (heavy if module.is_heavy else light).append(module(ops, weights, field.of(observation)))
        return ops.concat([*heavy, *(mlp(ops, weights, ops.concat(light)) for mlp in self.parts)])


class Decoder(Network):
    """Predicts every field but the action mask from the model's state."""

    def __init__(self, config: DreamerSettings, observation_spec: Nest) -> None:
        fields = nests.named_leaves(observation_spec, "observation")
        self.specs = {path: spec for path, spec in fields if not is_mask(path)}
        name = f"{LEARNER_ONLY}decoder"
        hidden = config.hidden_sizes
        self.images = {
            path: ImageDecoder(f"{name}/{path}", Pyramid(path, spec, config.cnn_depth), config)
            for path, spec in self.specs.items()
            if _is_picture(path, spec)
        }
        self._choices = {path: OneHot().build(path, spec) for path, spec in self.specs.items() if spec.categorical}
        self._outputs = {
            path: NormalDense(f"{name}/{path}", hidden[-1], self._choices.get(path, spec).size)
            for path, spec in self.specs.items()
            if path not in self.images
        }
        self._hidden = NormedMLP(name, config.memory_size + config.classes * config.latents, hidden, config.activation)
        self.parts = [*self.images.values(), *self._outputs.values(), *([self._hidden] if self._outputs else [])]

    def __call__(self, ops: TrainingOps, weights: Weights, memory: Array, latent: Array) -> dict[str, Array]:
        """Returns the prediction of each field, in the form of `targets`. For choices, these are log-probabilities."""
        predicted = {path: decoder(ops, weights, memory, latent) for path, decoder in self.images.items()}
        if self._outputs:
            hidden = self._hidden(ops, weights, ops.concat([memory, latent]))
            predicted |= {path: output(ops, weights, hidden) for path, output in self._outputs.items()}
        for path in self._choices:
            by_entry = ops.reshape(predicted[path], (memory.shape[0], self.specs[path].size, -1))
            predicted[path] = ops.reshape(ops.log_softmax(by_entry), (memory.shape[0], -1))
        return predicted

    def targets(self, ops: Ops, observation: Nest) -> dict[str, Array]:
        """Returns each field as it is predicted: an image's numbers, one-hot choices, or symlog."""

        def target(path: str, leaf: Array) -> Array:
            if path in self.images:
                return self.images[path].pyramid.numbers(ops, leaf)
            if path in self._choices:
                return self._choices[path](ops, {}, leaf)
            return _in_symlog(ops, self.specs[path], leaf)

        fields = nests.named_leaves(observation, "observation")
        return {path: target(path, leaf) for path, leaf in fields if path in self.specs}

    def loss(self, ops: TrainingOps, weights: Weights, memory: Array, latent: Array, observation: Nest) -> Array:
        """Returns the squared errors, and the cross-entropies for choices, summed to `[N]`."""
        predicted = self(ops, weights, memory, latent)
        total = ops.fill(memory.shape[:1], 0.0)
        for path, target in self.targets(ops, observation).items():
            errors = -target * predicted[path] if path in self._choices else ops.square(predicted[path] - target)
            total += ops.sum(ops.reshape(errors, (memory.shape[0], -1)))
        return total


class MaskPredictor(Network):
    """Predicts which actions are legal, since imagined steps have no observation."""

    def __init__(self, config: DreamerSettings, observation_spec: Nest, inputs: int) -> None:
        self._spec = observation_spec.get(_MASK, ()) if isinstance(observation_spec, dict) else ()
        self._sizes = [spec.size for spec in nests.leaves(self._spec)]
        self._head = NormedMLP(
            f"{LEARNER_ONLY}mask", inputs, config.hidden_sizes[:1], config.activation, sum(self._sizes)
        )
        self.parts = [self._head] if self._sizes else []

    def __call__(self, ops: TrainingOps, weights: Weights, features: Array) -> Nest:
        """Returns as much of an observation as an `ActionHead` reads."""
        if not self._sizes:
            return {}
        legal = self._head(ops, weights, features) > 0
        return {_MASK: nests.unflatten(self._spec, ops.split_sizes(legal, self._sizes))}

    def losses(self, ops: TrainingOps, weights: Weights, features: Array, observation: Nest) -> dict[str, Array]:
        """Returns its loss `[N]` by name, or nothing if the env has no mask."""
        if not self._sizes:
            return {}
        masks = [
            ops.reshape(ops.cast(x, np.float32), (features.shape[0], -1)) for x in nests.leaves(observation[_MASK])
        ]
        legal = ops.cast(ops.concat(masks) > 0, np.float32)
        logits = self._head(ops, weights, features)
        return {"loss/action_mask": ops.sum(ops.sigmoid_cross_entropy(legal, logits))}
