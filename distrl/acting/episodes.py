"""What an episode came to, and the metrics that collectors and eval make of that."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from distrl.core.types import LAST, SUCCESS_KEYS
from distrl.envs.batch import StepResult, Tick


@dataclasses.dataclass(slots=True)
class Episode:
    length: int
    returns: dict[str, float]  # By agent, in the env's own rewards.
    lengths: dict[str, int] | None = None  # By agent, if the env has several.
    info: dict[str, float] | None = None
    began: int = dataclasses.field(default=0, compare=False)  # How many ticks its driver had done by then.
    shaped_returns: dict[str, float] | None = None  # In those that training saw, if wrappers shape them.
    is_cut: bool = False  # Eval's limit ended it, and not the env.
    # For each key of `info` that is known so far, whether an episode without it counts as 0.
    info_is_zero: dict[str, bool] = dataclasses.field(default_factory=dict, compare=False)


class Tally:
    """Adds up the episodes in progress in a batch of envs. `reductions` says how to sum up each value from `info`.

    Many envs give a key only when something happens. Its absence then counts as 0 if it is summed, if it says whether
    the episode succeeded, or if it has only ever been 1 or True. Any other number, such as a landing's speed, is
    unknown where it is absent.
    """

    def __init__(self, agents: Collection[str], size: int, reductions: Mapping[str, str]) -> None:
        self.ticks = 0
        self._began = [0] * size
        self._returns = {agent: np.zeros(size) for agent in agents}
        self._shaped: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(size))
        self._lengths = {agent: np.zeros(size, np.int64) for agent in agents if len(agents) > 1}
        self._reductions = reductions
        self._info = {name: np.zeros((2, size)) for name in reductions}  # The value so far, and how many went into it.
        self._is_zero = {name: True for name, how in reductions.items() if how == "sum"}

    def add(self, before: Tick, after: Tick) -> list[tuple[int, Episode]]:
        """Returns the episodes of the envs that this tick has reset."""
        self.ticks += 1
        episodes = [
            (env, self._close(env, self.ticks - 1 - self._began[env])) for env in before.ended.nonzero()[0].tolist()
        ]
        for agent, length in self._lengths.items():
            length += before.agents[agent].step_type != LAST
        self._add_up(after, slice(None))
        return episodes

    def cut(self, tick: Tick, limit: int) -> list[tuple[int, Episode]]:
        """Closes and returns the episodes that go on after `limit` steps. `tick` is the latest."""
        envs = [env for env, began in enumerate(self._began) if self.ticks - began >= limit and not tick.ended[env]]
        return [(env, dataclasses.replace(self._close(env, limit), is_cut=True)) for env in envs]

    def _add_up(self, tick: Tick, envs: np.ndarray | slice) -> None:
        for agent, total in self._returns.items():
            total[envs] += tick.own_rewards[agent] if tick.own_rewards else tick.agents[agent].reward
        for agent in tick.own_rewards:
            self._shaped[agent][envs] += tick.agents[agent].reward
        for name, totals in self._info.items():
            (value, count), new, how = totals[:, envs], tick.info[name], self._reductions[name]
            seen = np.isfinite(new)
            if how != "sum" and self._is_zero.get(name, True) and seen.any():
                self._is_zero[name] = name in SUCCESS_KEYS or bool((new[seen] == 1).all())
            merged = {"last": new, "max": np.where(count > 0, np.fmax(value, new), new)}.get(how, value + new)
            totals[:, envs] = np.where(seen, merged, value), count + seen

    def _close(self, env: int, length: int) -> Episode:
        began, self._began[env] = self._began[env], self.ticks
        episode = Episode(length, {agent: float(total[env]) for agent, total in self._returns.items()}, began=began)
        if self._shaped:
            episode.shaped_returns = {agent: float(total[env]) for agent, total in self._shaped.items()}
        if self._lengths:
            episode.lengths = {agent: int(length[env]) for agent, length in self._lengths.items()}
        if self._info:
            episode.info, episode.info_is_zero = self._reduced(env, length), dict(self._is_zero)
        for totals in (*self._returns.values(), *self._shaped.values(), *self._lengths.values(), *self._info.values()):
            totals[..., env] = 0
        return episode

    def _reduced(self, env: int, length: int) -> dict[str, float]:
        reduced = {}
        for name, (value, count) in self._info.items():
            if count[env]:
                steps = max(length, count[env]) if self._is_zero[name] else count[env]
                reduced[name] = float(value[env] / (steps if self._reductions[name] == "mean" else 1))
        return reduced


class PacedTally(Tally):
    """For envs that keep their own time. An episode counts as soon as it ends, and only if it was seen whole."""

    def __init__(self, agents: Collection[str], size: int, reductions: Mapping[str, str]) -> None:
        super().__init__(agents, size, reductions)
        self.lost = 0  # Episodes.
        self._rows = np.zeros(size, np.int64)  # Of each env's episode so far. All but the first follow a step.
        self._resumed: set[int] = set()

    def take(self, result: StepResult, limit: int | None = None) -> tuple[list[tuple[int, Episode]], int]:
        """Returns the episodes that have ended or reached `limit` steps, and how many env steps were taken."""
        envs, tick, lost, resumed = result
        episodes, steps = [], 0
        if tick:
            self.ticks += 1
            self._resumed.update(resumed)
            rows = self._rows[envs]
            self._rows[envs], steps = rows + 1, int(np.count_nonzero(rows))
            is_over = tick.ended | (rows >= limit) if limit else tick.ended
            for agent, length in self._lengths.items():
                length[envs] += (tick.agents[agent].step_type < LAST) & ~is_over
            self._add_up(tick, envs)
            episodes = [(env, episode) for env in envs[is_over].tolist() if (episode := self._end(env))]
            for env, episode in episodes if limit else ():
                episode.is_cut = env not in envs[tick.ended]
        for env in lost:
            self.lost += bool(self._rows[env])
            self._end(env)
        return episodes, steps

    def _end(self, env: int) -> Episode | None:
        episode, is_whole = self._close(env, int(self._rows[env]) - 1), env not in self._resumed
        self._rows[env] = 0
        self._resumed.discard(env)
        return episode if is_whole else None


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
    found |= _info_columns(episodes)
    if cut := [float(episode.length) for episode in episodes if episode.is_cut]:
        found |= {"cut_at": cut[:1], "cut_share": [float(episode.is_cut) for episode in episodes]}
    for episode in episodes:
        if episode.lengths is not None:
            found.setdefault("team_return_mean", []).append(sum(episode.returns.values()))
            for agent in filter(episode.lengths.get, agents):
                found["length_mean"].append(episode.lengths[agent])
                found.setdefault(f"agents/{agent}/return_mean", []).append(episode.returns[agent])
                found.setdefault(f"agents/{agent}/length_mean", []).append(episode.lengths[agent])
    return {name: values for name, values in found.items() if values}


def merged_info_is_zero(episodes: Iterable[Episode], known: Mapping[str, bool]) -> dict[str, bool]:
    """Returns for each key of `info` whether its absence counts as 0, by all of the episodes and by what is `known`."""
    is_zero = dict(known)
    for episode in episodes:
        is_zero |= {name: flag and is_zero.get(name, True) for name, flag in episode.info_is_zero.items()}
    return is_zero


def _info_columns(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    is_zero = merged_info_is_zero(episodes, {})
    infos, found = [episode.info or {} for episode in episodes], {}
    for name, counts_as_zero in is_zero.items():
        found[f"info/{name}"] = [info.get(name, 0.0) for info in infos if counts_as_zero or name in info]
        found[f"info_share/{name}"] = [float(name in info) for info in infos]
    if keys := [key for key in SUCCESS_KEYS if key in is_zero]:
        found["success_rate"] = [next((info[key] for key in keys if key in info), 0.0) for info in infos]
    return found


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
