"""Steers each cost to its limit, by a multiplier under proportional and integral control (Stooke et al., 2020).

An integral alone is the usual Lagrangian method, which oscillates. The control acts on the multiplier's logarithm, and
on errors as a share of the limit, so that the same gains suit costs and rewards of any size.
"""

import math
from collections.abc import Mapping

import numpy as np

from distrl.core.errors import ConfigError
from distrl.core.types import Weights
from distrl.learning.costs import MULTIPLIER
from distrl.replay.messages import CollectReport

_PROPORTIONAL, _INTEGRAL = 2.0, 0.2
_DRIFT = 0.05  # By what share of its limit a cost may really change in one period.
_NOISE_RATE = 0.05
_LEAST_PACE = 0.25
_PERIOD = 150  # Updates, in which a policy has moved enough to show the effect of its multiplier.
_LOG_RANGE = (-5.0, 5.0)  # Of a multiplier. At the lower end it is 0.
_MARGIN = 0.02  # It aims this share below a limit, since at the limit half of all evals would break it.
_EXCESS_RATE = 0.7  # How far an eval without noise moves the estimate of the excess.
_MOST_EXCESS = 0.5  # As a share of the limit.
_STEPS_TO_REPORT = 2000  # A cost must occur in whole episodes of so many steps together.
_STATE = "constraints/"


def keeps_limits(limits: Mapping[str, float] | None, result: Mapping[str, float]) -> bool:
    """Returns whether the costs in an eval's `result` are within their `limits`."""
    return all(result.get(f"info/{name}", 0.0) <= limit for name, limit in (limits or {}).items())


class Multipliers:
    """The multipliers of a policy's costs. It is told of the collectors' episodes, of updates, and of evals."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        self._names = sorted(limits)
        self._limits = np.array([limits[name] for name in self._names])
        self._values = {
            "integral": np.zeros(len(limits)),
            "mean": np.full(len(limits), np.nan),  # Of the latest episodes' costs.
            "variance": np.zeros(len(limits)),  # Of that estimate.
            "measured": np.zeros(len(limits)),  # In the last step of the control.
            "noise": np.zeros(len(limits)),  # The variance of one episode's cost.
            "largest": np.zeros(len(limits)),
            "excess": np.zeros(len(limits)),  # Of eval's greedy episodes over the collectors'.
            "is_reported": np.zeros(len(limits), bool),
        }
        self._sums = np.zeros(len(limits))  # Of the episodes since the last step of the control.
        self._episodes = 0
        self._updates = 0
        self._finished_steps = 0.0

    def hyperparameters(self) -> dict[str, float]:
        """Returns each multiplier, by its name in a learner's `hyper`."""
        logarithm = np.clip(self._values["integral"] + _PROPORTIONAL * self._error(), *_LOG_RANGE)
        values = np.exp(logarithm) - math.exp(_LOG_RANGE[0])
        return {MULTIPLIER + name: float(value) for name, value in zip(self._names, values, strict=True)}

    def add_episodes(self, report: CollectReport) -> None:
        """Takes in a collector's finished episodes. Raises `ConfigError` if enough have lacked a cost."""
        sums = report.episode_sums
        self._sums += [sums.get(f"collect/info/{name}", 0.0) for name in self._names]
        self._episodes += report.episodes
        self._values["is_reported"] |= [sums.get(f"collect/info_share/{name}", 0) > 0 for name in self._names]
        self._finished_steps += sums.get("collect/length_mean", 0.0)
        if self._finished_steps >= _STEPS_TO_REPORT:
            self.check_reported()

    def check_reported(self) -> None:
        """Raises `ConfigError` unless every cost has occurred in an episode."""
        for index in np.flatnonzero(~self._values["is_reported"]):
            name = self._names[index]
            if not self._finished_steps:
                raise ConfigError(
                    f"Experiment.constraints limits the {name!r} of an episode, but none has ended. Give the env a "
                    "time limit, or train for more steps."
                )
            raise ConfigError(
                f"Experiment.constraints names {name!r}, but the env has not reported info[{name!r}] in "
                f"{self._finished_steps:,.0f} steps. Correct the name, or have it report 0 where a step costs nothing."
            )

    def add_updates(self, count: int, progress: float) -> None:
        """Takes a step of the control, if episodes have ended. `progress` is the share of the run that is done.

        The step is shorter if few updates have been made since the last, and towards the end, so that it settles.
        """
        self._updates += count
        if not (self._episodes and self._updates):
            return
        pace = min(1.0, self._updates / _PERIOD) * min(1.0, max(_LEAST_PACE, 2 * (1 - progress)))
        self._track_mean(self._sums / self._episodes, self._episodes, pace)
        integral = self._values["integral"] + _INTEGRAL * pace * self._error()
        self._values["integral"] = np.clip(integral, *_LOG_RANGE)
        self._sums[:] = self._episodes = self._updates = 0

    def add_eval(self, result: Mapping[str, float], state: Weights) -> None:
        """Learns how much more greedy episodes cost than sampled ones. `state` is that of the weights in play."""
        values = self._values
        greedy = np.array([result.get(f"info/{name}", 0.0) for name in self._names])
        most = _MOST_EXCESS * np.abs(self._limits)
        excess = np.nan_to_num(greedy - state[_STATE + "mean"]).clip(-most, most)
        drift = np.square(_DRIFT * self._scale())
        trust = drift / (drift + values["noise"] / result.get("episodes", 1))
        values["excess"] += _EXCESS_RATE * trust * (excess - values["excess"])

    def state(self) -> Weights:
        return {_STATE + name: values.copy() for name, values in self._values.items()}

    def load(self, state: Weights) -> None:
        self._values = {name: np.array(state[_STATE + name]) for name in self._values}

    def _track_mean(self, measured: np.ndarray, episodes: int, pace: float) -> None:
        """Follows the mean of the costs with a Kalman filter, which averages over more episodes if they vary more."""
        values = self._values
        values["largest"] = np.maximum(values["largest"], np.abs(measured))
        if np.isnan(values["mean"]).any():
            values |= {"mean": measured, "measured": measured}
        values["noise"] += _NOISE_RATE * (episodes * np.square(measured - values["measured"]) / 2 - values["noise"])
        variance = values["variance"] + pace * np.square(_DRIFT * self._scale())
        gain = variance / (variance + values["noise"] / episodes)
        values["mean"] = values["mean"] + gain * (measured - values["mean"])
        values |= {"variance": (1 - gain) * variance, "measured": measured}

    def _scale(self) -> np.ndarray:
        """Returns the size of each limit. For a limit of 0, a tenth of the largest cost so far stands in."""
        scale = np.where(self._limits, np.abs(self._limits), 0.1 * self._values["largest"])
        return np.where(scale, scale, 1.0)

    def _error(self) -> np.ndarray:
        """Returns how far each cost is above its aim, in sampled or in greedy episodes, as a share of its limit."""
        aim = self._limits - _MARGIN * np.abs(self._limits)
        above = self._values["mean"] + self._values["excess"].clip(0) - aim
        return np.asarray(np.nan_to_num(above / self._scale()).clip(-1, 1))
