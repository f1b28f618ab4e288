"""What an episode came to, and the metrics that collectors and eval make of that."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from distrl.core.types import LAST
from distrl.envs.batch import Tick


@dataclasses.dataclass(slots=True)
class Episode:
    length: int
    returns: dict[str, float]  # By agent, in the env's own rewards.
    lengths: dict[str, int] | None = None  # By agent, if the env has several.
    info: dict[str, float] | None = None
    began: int = dataclasses.field(default=0, compare=False)  # How many ticks its driver had done by then.
    shaped_returns: dict[str, float] | None = None  # In those that training saw, if wrappers shape them.


class Tally:
    """Adds up the episodes in progress in a batch of envs. `reductions` says how to sum up each value from `info`."""

    def __init__(self, first: Tick, reductions: Mapping[str, str]) -> None:
        size = len(first.ended)
        self.ticks = 0
        self._began = [0] * size
        self._returns = {agent: np.zeros(size) for agent in first.agents}
        self._shaped = {agent: np.zeros(size) for agent in first.own_rewards}
        self._lengths = {agent: np.zeros(size, np.int64) for agent in first.agents if len(first.agents) > 1}
        self._reductions = reductions
        self._info = {name: np.zeros((2, size)) for name in reductions}  # The value so far, and how many went into it.

    def add(self, before: Tick, after: Tick) -> list[tuple[int, Episode]]:
        """Returns the episodes of the envs that this tick has reset."""
        self.ticks += 1
        episodes = [(env, self._close(env)) for env in before.ended.nonzero()[0].tolist()]
        for agent, total in self._returns.items():
            total += after.own_rewards[agent] if self._shaped else after.agents[agent].reward
        for agent, total in self._shaped.items():
            total += after.agents[agent].reward
        for agent, length in self._lengths.items():
            length += before.agents[agent].step_type != LAST
        for name, (value, count) in self._info.items():
            new, how = after.info[name], self._reductions[name]
            seen = np.isfinite(new)
            merged = {"last": new, "max": np.where(count > 0, np.fmax(value, new), new)}.get(how, value + new)
            value[seen] = merged[seen]
            count += seen
        return episodes

    def _close(self, env: int) -> Episode:
        began, self._began[env] = self._began[env], self.ticks
        episode = Episode(self.ticks - 1 - began, {a: float(x[env]) for a, x in self._returns.items()}, began=began)
        if self._shaped:
            episode.shaped_returns = {agent: float(total[env]) for agent, total in self._shaped.items()}
        if self._lengths:
            episode.lengths = {agent: int(length[env]) for agent, length in self._lengths.items()}
        if self._info:
            episode.info = {
                name: float(value[env] / (count[env] if self._reductions[name] == "mean" else 1))
                for name, (value, count) in self._info.items()
                if count[env]
            }
        for totals in (*self._returns.values(), *self._shaped.values(), *self._lengths.values(), *self._info.values()):
            totals[..., env] = 0
        return episode


def policy_returns(episodes: Iterable[Episode], agents: Sequence[str]) -> list[float]:
    """For each episode in which any of a policy's agents took part, the mean over those."""
    means = []
    for episode in episodes:
        if episode.lengths is None:
            means.append(episode.returns[agents[0]])
        elif returns := [episode.returns[agent] for agent in agents if episode.lengths[agent]]:
            means.append(sum(returns) / len(returns))
    return means


def columns(episodes: Sequence[Episode], agents: Sequence[str]) -> dict[str, list[float]]:
    """By metric, the values to take the mean of, for the policy that played `agents`."""
    found = {"return_mean": policy_returns(episodes, agents)}
    shaped = [dataclasses.replace(one, returns=one.shaped_returns) for one in episodes if one.shaped_returns]
    found["shaped_return_mean"] = policy_returns(shaped, agents)
    found["length_mean"] = [episode.length for episode in episodes if episode.lengths is None]
    for episode in episodes:
        for name, value in (episode.info or {}).items():
            found.setdefault(f"info/{name}", []).append(value)
        if episode.lengths is not None:
            found.setdefault("team_return_mean", []).append(sum(episode.returns.values()))
            for agent in filter(episode.lengths.get, agents):
                found["length_mean"].append(episode.lengths[agent])
                found.setdefault(f"agents/{agent}/return_mean", []).append(episode.returns[agent])
                found.setdefault(f"agents/{agent}/length_mean", []).append(episode.lengths[agent])
    return {name: values for name, values in found.items() if values}


def summarize(values: Mapping[str, Sequence[float]]) -> dict[str, float]:
    played = values.get("return_mean", ())
    returns = np.array(played or [0.0])
    spread = {
        "return_mean": returns.mean(),
        "return_std": returns.std(),
        "return_min": returns.min(),
        "return_max": returns.max(),
    }
    means = {name: np.mean(column) for name, column in values.items() if column}
    return {name: float(value) for name, value in (means | spread).items()} | {"episodes": len(played)}
