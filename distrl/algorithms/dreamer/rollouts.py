"""Real steps against imagined ones: the model sees the start of a window, and is then given only the actions."""

from typing import TYPE_CHECKING

import numpy as np

from distrl.algorithms.dreamer.maths import sample_latents, symexp
from distrl.algorithms.dreamer.policy import DreamerPolicy
from distrl.learning import RewardUnit, Trajectory, as_sequences, flatten_time, scan, steps_of
from distrl.networks import Array, Compiled, Nest, Ops, Weights, nests, tf

if TYPE_CHECKING:
    from distrl.algorithms.dreamer.settings import Dreamer

_FILMED = 6  # Windows.
_SIDE = 96  # Small images are enlarged to about this many pixels.
_SEEN, _IMAGINED = (0, 160, 0), (220, 0, 0)  # The colours of the bar between the real and the predicted frames.


class Rollouts:
    def __init__(self, config: "Dreamer", policy: DreamerPolicy, ops: Ops) -> None:
        self._policy, self._ops, self._latents = policy, ops, config.latents
        self._seen = max(config.burn_in + 1, config.sequence_length + 1 - config.horizon)  # Rows.
        self._predict = Compiled(self._predictions)

    def __call__(self, weights: Weights, items: Trajectory) -> dict[str, np.ndarray]:
        """For each image a video, and for the reward and other fields the mean error at 1, 2, 4 and more steps."""
        decoder, seen, valid = self._policy.decoder, self._seen, steps_of(items)
        noise = np.random.default_rng(0).random((*items.step_type.shape, self._latents), np.float32)
        real, predicted, reward = self._predict(weights, as_sequences(items) | {"uniform": noise})
        unbroken = np.logical_and.accumulate(valid[:, seen - 1 :], 1)  # The model does not imagine resets.
        shown, errors = {}, {"reward": np.abs(reward[:, seen:] - steps_of(items, items.reward)[:, seen - 1 :])}
        for path, spec in decoder.specs.items():
            if path in decoder.images:
                filmed = np.argsort(-unbroken.sum(1), kind="stable")[:_FILMED]
                shown[f"imagined/{path}"] = _video(real[path][filmed], predicted[path][filmed], seen)
            elif spec.categorical:  # The chance of a wrong choice.
                errors[path] = 1 - (real[path] * np.exp(predicted[path]))[:, seen:].sum(-1) / spec.size
            else:
                errors[path] = np.abs(symexp(predicted[path]) - symexp(real[path]))[:, seen:].mean(-1)
        longest = unbroken.shape[1]
        for steps in {*(2**power for power in range(longest.bit_length())), longest}:
            if (counted := unbroken[:, steps - 1]).any():
                shown |= {
                    f"imagined/{name}/error_{steps:02}": x[counted, steps - 1].mean() for name, x in errors.items()
                }
        return shown

    def _predictions(self, weights: Weights, batch: Nest) -> Nest:
        """The real fields, the predicted ones, and the predicted rewards: `[B, L+1, ...]`."""
        policy, ops, seen, shape = self._policy, self._ops, self._seen, batch["first"].shape
        observation = policy.normalizer(ops, weights, flatten_time(batch["observation"]))
        filtered = policy.rssm.observe(ops, weights, policy.embedding(ops, weights, observation), batch)[:2]

        def step(state: Nest, row: Nest) -> tuple[Nest, Nest]:
            memory = policy.rssm.advance(ops, weights, state[0], state[1], row[0])
            after = memory, sample_latents(ops, policy.rssm.prior(ops, weights, memory), row[1])
            return after, after

        def turned(nest: Nest) -> Nest:
            return nests.map_leaves(lambda x: tf.transpose(x, (1, 0, 2)), nest)

        def joined(start: Array, rest: Array) -> Array:
            return flatten_time(tf.concat([start[:, :seen], rest], 1))

        actions = tf.reshape(policy.rssm.encode_action(ops, batch["action"]), (*shape, -1))
        rows = turned((actions[:, seen - 1 : -1], batch["uniform"][:, seen:]))
        _, imagined = scan(step, nests.take(filtered, np.s_[:, seen - 1]), rows)
        memory, latent = nests.map_leaves(joined, filtered, turned(imagined))
        reward = self._reward(weights, ops.concat([memory, latent]))
        results = policy.decoder.targets(ops, observation), policy.decoder(ops, weights, memory, latent), reward
        return nests.map_leaves(lambda x: tf.reshape(x, (*shape, *x.shape[1:])), results)

    def _reward(self, weights: Weights, features: Array) -> Array:
        """The predicted reward in the env's units. The discounted share of a value's offset belongs to later steps."""
        policy, ops = self._policy, self._ops
        reward = RewardUnit.to_env(weights, policy.mean(ops, weights, policy.reward, features))
        discount = tf.sigmoid(policy.continues(ops, weights, features)[:, 0])
        return reward - discount * RewardUnit.to_env(weights, 0.0)


def _video(real: np.ndarray, predicted: np.ndarray, seen: int) -> np.ndarray:
    """Two of `[B, T, H, W, C]` -> `[T, height, width, 3]`, with the real windows side by side above the predicted."""
    frames = np.stack([real, predicted])
    if frames.shape[-1] != 3:  # Of a stack of frames, the newest.
        frames = frames[..., -3:] if frames.shape[-1] % 3 == 0 else frames[..., -1:].repeat(3, -1)
    # By the real frames' own range, since a grid of small numbers would look black.
    frames = np.clip((frames - real.min()) / (np.ptp(real) or 1), 0, 1)
    zoom = max(1, _SIDE // max(frames.shape[3:5]))
    tiles = (255 * frames).astype(np.uint8).repeat(zoom, 3).repeat(zoom, 4)
    tiles = np.pad(tiles, [(0, 0)] * 4 + [(1, 1), (0, 0)], constant_values=128)
    above, below = np.concatenate(list(tiles.swapaxes(0, 1)), 3)
    bar = np.empty((len(above), 4, *above.shape[2:]), np.uint8)
    bar[:seen], bar[seen:] = _SEEN, _IMAGINED
    return np.concatenate([above, bar, below], 1)
