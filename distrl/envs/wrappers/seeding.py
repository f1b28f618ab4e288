"""Seeds what many envs draw from in place of their `np_random`: the global generators, and their own."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from distrl.core.tensors import loaded_torch
from distrl.envs.wrappers.layers import can_patch, is_pool, is_stock, is_turn_based

_MOST_PARTS = 1024  # Anything longer is data.


def seed_globals(*path: int) -> None:
    """Seeds `random`, `np.random`, and torch if it is loaded, from a sequence of whole numbers."""
    # Not the seed itself, or they would repeat what an env draws from a generator of its own.
    words = np.random.SeedSequence([len(path), *path], spawn_key=[1]).generate_state(4)
    random.seed(words.tobytes())
    np.random.seed(words[::-1].copy())  # noqa: NPY002
    if torch := loaded_torch():
        torch.manual_seed(int(words[0]))


class _RandomState:
    """The state of the global generators on the CPU, as one env has left them."""

    current: "_RandomState | None" = None

    def __init__(self) -> None:
        self._numpy, self._python = np.random.MT19937(0), random.getstate()
        self._torch = loaded_torch() and loaded_torch().get_rng_state()

    def enter(self) -> None:
        if _RandomState.current is self:
            return
        torch = loaded_torch()
        if _RandomState.current:
            _RandomState.current._python = random.getstate()
            _RandomState.current._torch = torch and torch.get_rng_state()
        _RandomState.current = self
        random.setstate(self._python)
        np.random.set_bit_generator(self._numpy)
        if self._torch is not None:
            torch.set_rng_state(self._torch)


class OwnGenerators:
    """Global generators for eval's turn in a process that it shares.

    Eval seeds them alike each time, so without this the collector's envs would draw the same numbers after each eval.
    """

    def __init__(self) -> None:
        self._numpy = np.random.MT19937(0)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Leaves the process's generators as they were, whatever the block seeds or draws."""
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, _RandomState, "current", None)
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_bit_generator, np.random.get_bit_generator())
            np.random.set_bit_generator(self._numpy)
            if torch := loaded_torch():
                gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
                stack.enter_context(torch.random.fork_rng(gpus))
            yield


class _WithRandomState:
    """Takes the place of `reset` or `step`, and calls it with that env's own state of the generators."""

    def __init__(self, method: Callable[..., Any], streams: _RandomState, layers: Sequence[Any]) -> None:
        self.__wrapped__, self._state, self._layers = method, streams, layers

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._state.enter()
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


def seed_unseeded(layers: Sequence[Any], seed: int) -> None:
    """Seeds, once, what an env may draw from though its reset does not seed it: its generators and its spaces."""
    _seed_generators(layers, seed)
    for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
        if isinstance(space := getattr(layers[0], name, None), gymnasium.Space):
            seed += 1
            space.seed(seed)


def _parts(holder: Any) -> list[Any]:
    """Returns the values that a container or an object holds."""
    parts = holder if isinstance(holder, list | tuple | dict) else getattr(holder, "__dict__", ())
    return list(itertools.islice(parts.values() if isinstance(parts, dict) else parts, _MOST_PARTS))


def isolate_random_state(layers: Sequence[Any]) -> None:
    """Makes an env's episodes depend on the seed of its reset alone, for eval. It costs about 20 µs a step."""
    env = layers[-1]
    is_vector = isinstance(env, gymnasium.vector.VectorEnv) and not is_pool(layers[0])
    if (can_patch(env) or is_turn_based(env) or is_vector) and not all(map(is_stock, layers)):
        streams = _RandomState()
        env.reset, env.step = _WithRandomState(env.reset, streams, layers), _WithRandomState(env.step, streams, layers)
