"""The seeds of eval's episodes, by which an env in any process can tell which of them it is in."""

import inspect
from collections.abc import Sequence
from typing import Any

from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.core.seeds import draw_seeds
from distrl.envs.slots import eval_streams
from distrl.envs.wrappers.layers import has_remote, is_vector

ATTRIBUTE = "distrl_episode"
_ABSENT = object()
_SEED_BRANCH = 2
_FRESH_SEED_BRANCH = 4


def episode_seeds(experiment: Experiment, count: int, fresh: bool = False) -> list[int]:
    """Returns the seeds of eval's first `count` episodes. Every eval has the same.

    Nothing is chosen by the `fresh` seeds, so luck on them cannot have picked the weights.
    """
    return draw_seeds(count, experiment.seed, _FRESH_SEED_BRANCH if fresh else _SEED_BRANCH)


def number_episodes(layers: Sequence[Any], experiment: Experiment) -> None:
    """Has each reset set `distrl_episode` on those of an env's `layers` that have such an attribute."""
    distinct = {id(layer): layer for layer in (*layers, getattr(layers[0], "unwrapped", layers[0]))}.values()
    owners = [one for one in distinct if inspect.getattr_static(one, ATTRIBUTE, _ABSENT) is not _ABSENT]
    if is_vector(layers[-1]) and (owners or has_remote(layers[0], ATTRIBUTE)):
        raise ConfigError(f"A vector env cannot be told its {ATTRIBUTE}. Use the plain env, or remove that attribute.")
    if owners:
        layers[-1].reset = _NumberingReset(layers[-1].reset, owners, experiment)


class _NumberingReset:
    """Takes the place of `reset`, and finds the episode's number from its seed.

    Of `S` streams, stream `s` plays the episodes `s`, `s + S` and so on, and only its first reset has a seed.
    Outside eval, the attribute has the value that the env gave it.
    """

    def __init__(self, method: Any, owners: Sequence[Any], experiment: Experiment) -> None:
        self.__wrapped__ = method
        self._owners = [(owner, getattr(owner, ATTRIBUTE)) for owner in owners]
        self._count = experiment.eval_episodes
        self._streams = eval_streams(experiment)
        seeds = (episode_seeds(experiment, self._count, fresh) for fresh in (False, True))
        self._by_seed = {seed: number for each in seeds for number, seed in enumerate(each)}
        self._number: int | None = None

    def __call__(self, **keywords: Any) -> Any:
        if keywords.get("seed") is not None:
            self._number = self._by_seed.get(keywords["seed"])
        elif self._number is not None:  # An env that has played its share plays on, and those episodes do not count.
            self._number = (self._number + self._streams) % self._count
        for owner, default in self._owners:
            setattr(owner, ATTRIBUTE, default if self._number is None else self._number)
        return self.__wrapped__(**keywords)
