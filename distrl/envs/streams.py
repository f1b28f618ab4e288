"""Seeds what many envs draw from in place of their `np_random`: the global streams, and generators of their own."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from distrl.envs.layers import can_patch, is_pool, is_stock
from distrl.envs.roster import is_turn_based

_MOST_PARTS = 1024  # Anything longer is data.


def seed_globals(*path: int) -> None:
    # Not the seed itself, or they would repeat what an env draws from a generator of its own.
    words = np.random.SeedSequence([len(path), *path], spawn_key=[1]).generate_state(4)
    random.seed(words.tobytes())
    np.random.seed(words[::-1].copy())  # noqa: NPY002


class _Streams:
    """Both streams, as one env has left them."""

    current: "_Streams | None" = None

    def __init__(self) -> None:
        self._numpy, self._python = np.random.MT19937(0), random.getstate()

    def enter(self) -> None:
        if _Streams.current is self:
            return
        if _Streams.current:
            _Streams.current._python = random.getstate()
        _Streams.current = self
        random.setstate(self._python)
        np.random.set_bit_generator(self._numpy)


class _InStreams:
    def __init__(self, method: Callable[..., Any], streams: _Streams, layers: Sequence[Any]) -> None:
        self.__wrapped__, self._streams, self._layers = method, streams, layers

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._streams.enter()
        if isinstance(seed := keywords.get("seed"), int):
            seed_globals(seed)
            _seed_generators(self._layers, seed)
        return self.__wrapped__(*arguments, **keywords)


def _seed_generators(layers: Sequence[Any], seed: int) -> None:
    """Seeds the generators that the layers or their attributes hold, in case `reset` drops its seed."""
    seeds = np.random.default_rng([seed, 1])
    if isinstance(layers[0], gymnasium.Env | gymnasium.vector.VectorEnv):
        layers[0].np_random  # noqa: B018 - it is made on first use.
    held = [part for layer in layers for part in _parts(layer) if not isinstance(part, gymnasium.Space)]
    for part in [*held, *(inner for one in held for inner in _parts(one))]:
        if isinstance(part, np.random.Generator):
            part.bit_generator.state = type(part.bit_generator)(seeds.integers(2**31)).state
        elif isinstance(part, np.random.RandomState | random.Random):
            part.seed(int(seeds.integers(2**31)))


def _parts(holder: Any) -> list[Any]:
    parts = holder if isinstance(holder, list | tuple | dict) else getattr(holder, "__dict__", ())
    return list(itertools.islice(parts.values() if isinstance(parts, dict) else parts, _MOST_PARTS))


def give_own_streams(layers: Sequence[Any]) -> None:
    """Makes an env's episodes depend on the seed of its reset alone, for eval. It costs about 20 µs a step."""
    env = layers[-1]
    is_vector = isinstance(env, gymnasium.vector.VectorEnv) and not is_pool(layers[0])
    if (can_patch(env) or is_turn_based(env) or is_vector) and not all(map(is_stock, layers)):
        streams = _Streams()
        env.reset, env.step = _InStreams(env.reset, streams, layers), _InStreams(env.step, streams, layers)
