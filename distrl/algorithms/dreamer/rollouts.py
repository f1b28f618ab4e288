"""Compares real steps with imagined ones: the model sees the start of a window, and then only its actions."""

import numpy as np

from distrl.algorithms.dreamer.maths import sample_latents, symexp
from distrl.algorithms.dreamer.policy import DreamerPolicy
from distrl.algorithms.dreamer.settings import DreamerSettings
from distrl.learning import RewardUnit, Trajectory, as_sequences, flatten_time, scan, steps_of
from distrl.networks import Array, Compiled, Nest, TrainingOps, Weights, nests

_FILMED = 6  # How many windows a video shows.
_SIDE = 96  # Small images are enlarged to about this many pixels.
_SEEN, _IMAGINED = (0, 160, 0), (220, 0, 0)  # The colours of the bar between the real and the predicted frames.


class Rollouts:
    """Shows how well a Dreamer's model predicts, for TensorBoard."""

    def __init__(self, config: DreamerSettings, policy: DreamerPolicy, ops: TrainingOps) -> None:
        self._policy = policy
        self._ops = ops
        self._latents = config.latents
        self._seen = max(config.burn_in + 1, config.sequence_length + 1 - config.horizon)  # How many rows it sees.
        self._predict = Compiled(self._predictions)

    def __call__(self, weights: Weights, items: Trajectory) -> dict[str, np.ndarray]:
        """Returns a video for each image, and for the reward and other fields the mean error 1, 2, 4 ... steps on."""
        decoder = self._policy.decoder
        seen = self._seen
        noise = np.random.default_rng(0).random((*items.step_type.shape, self._latents), np.float32)
        real, predicted, reward = self._predict(weights, as_sequences(items) | {"uniform": noise})
        unbroken = np.logical_and.accumulate(steps_of(items)[:, seen - 1 :], 1)  # The model does not imagine resets.
        shown = {}
        errors = {"reward": np.abs(reward[:, seen:] - steps_of(items, items.reward)[:, seen - 1 :])}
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
                for name, error in errors.items():
                    shown[f"imagined/{name}/error_{steps:02}"] = error[counted, steps - 1].mean()
        return shown

    def _predictions(self, weights: Weights, batch: Nest) -> Nest:
        """Returns the real fields, the predicted ones, and the predicted rewards, all `[B, L+1, ...]`."""
        ops, policy, seen = self._ops, self._policy, self._seen
        shape = batch["first"].shape
        observation = policy.normalizer(ops, weights, flatten_time(batch["observation"]))
        filtered = policy.rssm.observe(ops, weights, policy.embedding(ops, weights, observation), batch)[:2]

        def step(state: Nest, row: Nest) -> tuple[Nest, Nest]:
            memory, latent = state
            action, uniform = row
            memory = policy.rssm.advance(ops, weights, memory, latent, action)
            after = memory, sample_latents(ops, policy.rssm.prior(ops, weights, memory), uniform)
            return after, after

        def swap_time_and_batch(nest: Nest) -> Nest:
            return nests.map_leaves(lambda x: ops.transpose(x, (1, 0, 2)), nest)

        def joined(start: Array, rest: Array) -> Array:
            return flatten_time(ops.concat_along([start[:, :seen], rest], 1))

        actions = ops.reshape(policy.rssm.encode_action(ops, batch["action"]), (*shape, -1))
        rows = swap_time_and_batch((actions[:, seen - 1 : -1], batch["uniform"][:, seen:]))
        _, imagined = scan(step, nests.take(filtered, np.s_[:, seen - 1]), rows)
        memory, latent = nests.map_leaves(joined, filtered, swap_time_and_batch(imagined))
        reward = self._reward(weights, ops.concat([memory, latent]))
        results = policy.decoder.targets(ops, observation), policy.decoder(ops, weights, memory, latent), reward
        return nests.map_leaves(lambda x: ops.reshape(x, (*shape, *x.shape[1:])), results)

    def _reward(self, weights: Weights, features: Array) -> Array:
        """Returns the predicted reward in the env's units. The discounted share of an offset belongs to later steps."""
        policy, ops = self._policy, self._ops
        reward = RewardUnit.to_env(weights, policy.mean(ops, weights, policy.reward, features))
        discount = ops.sigmoid(policy.continues(ops, weights, features)[:, 0])
        return reward - discount * RewardUnit.to_env(weights, 0.0)


def _video(real: np.ndarray, predicted: np.ndarray, seen: int) -> np.ndarray:
    """Returns `[T, height, width, 3]`: the `real [B, T, H, W, C]` windows side by side, above the `predicted`."""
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
