"""The global streams of `random` and `np.random`, which many envs draw from in place of their own `np_random`."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrl.envs.layers import can_patch, is_stock
from distrl.envs.roster import is_turn_based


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
    def __init__(self, method: Callable[..., Any], streams: _Streams) -> None:
        self.__wrapped__, self._streams = method, streams

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._streams.enter()
        if keywords.get("seed") is not None:
            seed_globals(keywords["seed"])
        return self.__wrapped__(*arguments, **keywords)


def give_own_streams(layers: Sequence[Any]) -> None:
    """For eval, whose episodes must not depend on which envs share a process. It costs about 20 µs a step."""
    env = layers[-1]
    if (can_patch(env) or is_turn_based(env)) and not all(map(is_stock, layers)):
        streams = _Streams()
        env.reset, env.step = _InStreams(env.reset, streams), _InStreams(env.step, streams)
