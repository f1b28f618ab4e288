"""How each field of an observation enters the model, and how the model predicts it."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from distrl.algorithms.dreamer.images import ImageDecoder, ImageEncoder, Pyramid
from distrl.algorithms.dreamer.layers import HIDDEN, Linear, Network, Stack
from distrl.algorithms.dreamer.maths import symlog
from distrl.networks import Array, Encoder, Module, Nest, OneHot, Ops, Spec, Weights, is_image, nests, tf

if TYPE_CHECKING:
    from distrl.algorithms.dreamer.settings import Dreamer

MASK = "action_mask"


def encoders_for(config: "Dreamer", observation_spec: Nest) -> dict[str, Encoder]:
    """By field, and then the user's own, which count for more."""

    def default(path: str, spec: Spec) -> Encoder:
        if _is_picture(path, spec):
            return ImageEncoder(config.cnn_depth, config.activation)
        return OneHot() if spec.categorical else Symlog()

    own = config.encoders or {}
    fields = nests.named_leaves(observation_spec, "observation")
    return {path: default(path, spec) for path, spec in fields if path not in own} | own


def _is_mask(path: str) -> bool:
    return path.split("/")[1:2] == [MASK]


def _is_picture(path: str, spec: Spec) -> bool:
    return is_image(spec) and not spec.categorical and not _is_mask(path)


def in_symlog(ops: Ops, spec: Spec, leaf: Array) -> Array:
    return symlog(ops, ops.reshape(ops.cast(leaf, np.float32), (-1, spec.size)))


@dataclasses.dataclass(frozen=True)
class Symlog(Encoder):
    def build(self, name: str, spec: Spec) -> Module:
        return _SymlogModule(spec)


class _SymlogModule(Module):
    def __init__(self, spec: Spec) -> None:
        self._spec, self.size = spec, spec.size

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        return in_symlog(ops, self._spec, leaf)


class Embedding(Network):
    """The features of vectors go through hidden layers together. Those of images have had enough layers."""

    def __init__(self, config: "Dreamer", modules: list[Module]) -> None:
        self._modules = modules
        light = sum(module.size for module in modules if not module.is_heavy)
        self.parts = [Stack("embedding", light, config.hidden_sizes, config.activation)] if light else []
        self.size = sum(part.size for part in self.parts) + sum(module.size for module in modules if module.is_heavy)

    def __call__(self, ops: Ops, weights: Weights, observation: Nest) -> Array:
        heavy, light = list[Array](), list[Array]()
        for module, leaf in zip(self._modules, nests.leaves(observation), strict=True):
            (heavy if module.is_heavy else light).append(module(ops, weights, leaf))
        return ops.concat([*heavy, *(stack(ops, weights, ops.concat(light)) for stack in self.parts)])


class Decoder(Network):
    """Predicts every field but the action mask. TensorFlow only."""

    def __init__(self, config: "Dreamer", observation_spec: Nest) -> None:
        fields = nests.named_leaves(observation_spec, "observation")
        self.specs = {path: spec for path, spec in fields if not _is_mask(path)}
        name, hidden, latent = f"{HIDDEN}decoder", config.hidden_sizes, config.classes * config.latents
        sizes = (config.memory_size, latent, hidden[0], config.blocks)
        self.images = {
            path: ImageDecoder(f"{name}/{path}", Pyramid(path, spec, config.cnn_depth), sizes, config.activation)
            for path, spec in self.specs.items()
            if _is_picture(path, spec)
        }
        self._choices = {path: OneHot().build(path, spec) for path, spec in self.specs.items() if spec.categorical}
        self._outputs = {
            path: Linear(f"{name}/{path}", hidden[-1], self._choices.get(path, spec).size)
            for path, spec in self.specs.items()
            if path not in self.images
        }
        self._stack = Stack(name, config.memory_size + latent, hidden, config.activation)
        self.parts = [*self.images.values(), *self._outputs.values(), *[self._stack] * bool(self._outputs)]

    def __call__(self, ops: Ops, weights: Weights, memory: Array, latent: Array) -> dict[str, Array]:
        """By field, in the form of `targets`. For choices, these are log-probabilities."""
        predicted = {path: decoder(ops, weights, memory, latent) for path, decoder in self.images.items()}
        if self._outputs:
            hidden = self._stack(ops, weights, ops.concat([memory, latent]))
            predicted |= {path: output(ops, weights, hidden) for path, output in self._outputs.items()}
        for path in self._choices:
            by_entry = tf.reshape(predicted[path], (memory.shape[0], self.specs[path].size, -1))
            predicted[path] = tf.reshape(tf.nn.log_softmax(by_entry), (memory.shape[0], -1))
        return predicted

    def targets(self, ops: Ops, observation: Nest) -> dict[str, Array]:
        def target(path: str, leaf: Array) -> Array:
            if path in self.images:
                return self.images[path].pyramid.numbers(ops, leaf)
            return (
                self._choices[path](ops, {}, leaf) if path in self._choices else in_symlog(ops, self.specs[path], leaf)
            )

        fields = nests.named_leaves(observation, "observation")
        return {path: target(path, leaf) for path, leaf in fields if path in self.specs}

    def loss(self, ops: Ops, weights: Weights, memory: Array, latent: Array, observation: Nest) -> Array:
        """`[N]`: summed squared errors, and cross-entropies for choices."""
        predicted, total = self(ops, weights, memory, latent), tf.zeros(memory.shape[0])
        for path, target in self.targets(ops, observation).items():
            errors = -target * predicted[path] if path in self._choices else tf.square(predicted[path] - target)
            total += ops.sum(tf.reshape(errors, (memory.shape[0], -1)))
        return total


class MaskPredictor(Network):
    """Imagined steps have no observation, so which actions are legal is predicted too. TensorFlow only."""

    def __init__(self, config: "Dreamer", observation_spec: Nest, inputs: int) -> None:
        self._spec = observation_spec.get(MASK, ()) if isinstance(observation_spec, dict) else ()
        self._sizes = [spec.size for spec in nests.leaves(self._spec)]
        self._head = Stack(f"{HIDDEN}mask", inputs, config.hidden_sizes[:1], config.activation, sum(self._sizes))
        self.parts = [self._head] if self._sizes else []

    def __call__(self, ops: Ops, weights: Weights, features: Array) -> Nest:
        """As much of an observation as an `ActionHead` reads."""
        if not self._sizes:
            return {}
        return {MASK: nests.unflatten(self._spec, tf.split(self._head(ops, weights, features) > 0, self._sizes, -1))}

    def losses(self, ops: Ops, weights: Weights, features: Array, observation: Nest) -> dict[str, Array]:
        if not self._sizes:
            return {}
        masks = [tf.reshape(tf.cast(x, tf.float32), (features.shape[0], -1)) for x in nests.leaves(observation[MASK])]
        legal, logits = tf.cast(ops.concat(masks) > 0, tf.float32), self._head(ops, weights, features)
        return {"loss/action_mask": ops.sum(tf.nn.sigmoid_cross_entropy_with_logits(legal, logits))}
