"""The returns and lengths of episodes, and the metrics that collectors and eval make of them."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from distrl.core.types import LAST, SUCCESS_KEYS
from distrl.envs.batch import StepResult, Tick

Columns = dict[str, list[float]]  # By metric, the values to take the mean of.
OVERRIDDEN_SHARE = "overridden_share"
_ALL = slice(None)
_ONE = np.ones(1, np.int64)  # NumPy adds this faster than it does a Python number.


@dataclasses.dataclass(slots=True)
class Episode:
    """The totals of one finished episode."""

    length: int
    returns: dict[str, float]  # By agent, in the env's own rewards.
    lengths: dict[str, int] | None = None  # By agent, if the env has several.
    info: dict[str, float] | None = None  # The values from the env's `info`, summed up.
    began: int = dataclasses.field(default=0, compare=False)  # How many ticks its driver had done by then.
    shaped_returns: dict[str, float] | None = None  # In the rewards that training saw, if wrappers shape them.
    is_cut: bool = False  # Eval's limit ended it, and not the env.
    overridden: int | None = None  # How many of its steps were overridden. None if the env has reported no override.
    # For each key of `info` that is known so far, whether an episode without it counts as 0.
    info_is_zero: dict[str, bool] = dataclasses.field(default_factory=dict, compare=False)


class EpisodeTracker:
    """Adds up the episodes in progress in a batch of envs. An episode counts only if it was seen whole.

    `reductions` says how to sum up each value from `info`. Many envs give a key only when something happens. Its
    absence then counts as 0 if it is summed, if it says whether the episode succeeded, or if it has only ever been 1 or
    True. Any other number, such as a landing's speed, is unknown where it is absent.
    """

    def __init__(
        self, agents: Collection[str], size: int, reductions: Mapping[str, str], is_lockstep: bool = False
    ) -> None:
        self.ticks = 0
        self.lost = 0  # Episodes whose env failed or left.
        self._is_lockstep = is_lockstep
        self._began = [0] * size
        self._rows = np.zeros(size, np.int64)  # Of each env's episode so far. All but the first follow a step.
        self._resumed: set[int] = set()  # The envs whose episode began before it could be seen.
        self._returns = {agent: np.zeros(size) for agent in agents}
        self._shaped: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(size))
        self._lengths = {agent: np.zeros(size, np.int64) for agent in agents if len(agents) > 1}
        self._overridden: np.ndarray | None = None  # Made at the first override.
        self._reductions = reductions
        self._info = {name: np.zeros((2, size)) for name in reductions}  # The value so far, and how many went into it.
        self._is_zero = {name: True for name, how in reductions.items() if how == "sum"}

    def add(self, result: StepResult, limit: int | None = None) -> tuple[list[tuple[int, Episode]], int]:
        """Takes a result that has been acted on.

        Returns the episodes that have ended or reached `limit` steps, each with its env, and the new env steps.
        """
        envs, tick, lost, resumed = result
        episodes, env_steps = [], 0
        if tick:
            self.ticks += 1
            if resumed:
                self._resumed.update(resumed)
            is_over = tick.ended | (self._rows[envs] >= limit) if limit else tick.ended
            if limit and self._resumed:  # Such an episode does not count, and the next cannot begin before its end.
                is_over = np.where(np.isin(envs, list(self._resumed)), tick.ended, is_over)
            if self._is_lockstep:  # The actions have been carried out already, except where an env was reset.
                env_steps = tick.ended.tolist().count(False)
                self._rows += _ONE
            else:
                rows = self._rows[envs]
                env_steps = int(np.count_nonzero(rows))
                self._rows[envs] = rows + 1
            self._add_up(tick, _ALL if self._is_lockstep else envs, is_over)
            if tick.executed:
                if self._overridden is None:
                    self._overridden = np.zeros_like(self._rows)
                self._overridden[envs[[row for _, row in tick.executed]]] += 1
            for row in is_over.nonzero()[0].tolist():
                env = int(envs[row])
                if episode := self._close(env):
                    episode.is_cut = not tick.ended[row]
                    episodes.append((env, episode))
        for env in lost:
            self.lost += bool(self._rows[env])
            self._close(env)
        return episodes, env_steps

    def _add_up(self, tick: Tick, envs: np.ndarray | slice, is_over: np.ndarray) -> None:
        for agent, total in self._returns.items():
            reward = tick.own_rewards[agent] if tick.own_rewards else tick.agents[agent].reward
            if envs is _ALL:  # An index would double the cost.
                total += reward
            else:
                total[envs] += reward
        for agent in tick.own_rewards:
            self._shaped[agent][envs] += tick.agents[agent].reward
        for agent, length in self._lengths.items():
            length[envs] += (tick.agents[agent].step_type < LAST) & ~is_over
        for name in self._info:
            self._add_info(name, tick.info[name], envs)

    def _add_info(self, name: str, new: np.ndarray, envs: np.ndarray | slice) -> None:
        how = self._reductions[name]
        value, count = self._info[name][:, envs]
        is_given = np.isfinite(new)
        if how != "sum" and self._is_zero.get(name, True) and is_given.any():
            self._is_zero[name] = name in SUCCESS_KEYS or bool((new[is_given] == 1).all())
        if how == "last":
            merged = new
        elif how == "max":
            merged = np.where(count > 0, np.fmax(value, new), new)
        else:
            merged = value + new
        self._info[name][:, envs] = np.where(is_given, merged, value), count + is_given

    def _close(self, env: int) -> Episode | None:
        """Starts an env's totals again. Returns its episode, unless the start of that was missed."""
        returns = {agent: float(total[env]) for agent, total in self._returns.items()}
        episode = Episode(int(self._rows[env]) - 1, returns, began=self._began[env])
        if self._shaped:
            episode.shaped_returns = {agent: float(total[env]) for agent, total in self._shaped.items()}
        if self._lengths:
            episode.lengths = {agent: int(length[env]) for agent, length in self._lengths.items()}
        if self._overridden is not None:
            episode.overridden = int(self._overridden[env])
            self._overridden[env] = 0
        if self._info:
            episode.info = self._reduced_info(env, episode.length)
            episode.info_is_zero = dict(self._is_zero)
        for totals in (self._rows, *self._returns.values(), *self._shaped.values(), *self._lengths.values()):
            totals[env] = 0
        for totals in self._info.values():
            totals[:, env] = 0
        self._began[env] = self.ticks
        if env in self._resumed:
            self._resumed.remove(env)
            return None
        return episode

    def _reduced_info(self, env: int, length: int) -> dict[str, float]:
        reduced = {}
        for name, (value, count) in self._info.items():
            if count[env]:
                steps = max(length, count[env]) if self._is_zero[name] else count[env]
                reduced[name] = float(value[env] / (steps if self._reductions[name] == "mean" else 1))
        return reduced


def policy_returns(episodes: Iterable[Episode], agents: Sequence[str]) -> list[float]:
    """Returns the mean return of a policy's agents, for each episode in which any of them took part."""
    means = []
    for episode in episodes:
        if episode.lengths is None:
            means.append(episode.returns[agents[0]])
        elif returns := [episode.returns[agent] for agent in agents if episode.lengths[agent]]:
            means.append(sum(returns) / len(returns))
    return means


def columns(episodes: Sequence[Episode], agents: Sequence[str]) -> Columns:
    """Returns each metric's values in these episodes, for the policy that played `agents`."""
    found: Columns = collections.defaultdict(list)
    found["return_mean"] = policy_returns(episodes, agents)
    shaped = [dataclasses.replace(one, returns=one.shaped_returns) for one in episodes if one.shaped_returns]
    found["shaped_return_mean"] = policy_returns(shaped, agents)
    found["length_mean"] = [episode.length for episode in episodes if episode.lengths is None]
    found |= _info_columns(episodes)
    if any(episode.overridden is not None for episode in episodes):
        found[OVERRIDDEN_SHARE] = [(episode.overridden or 0) / max(1, episode.length) for episode in episodes]
    if cut_lengths := [float(episode.length) for episode in episodes if episode.is_cut]:
        found["cut_at"] = cut_lengths[:1]
        found["cut_share"] = [float(episode.is_cut) for episode in episodes]
    for episode in episodes:
        if episode.lengths is not None:
            found["team_return_mean"].append(sum(episode.returns.values()))
            for agent in filter(episode.lengths.get, agents):
                found["length_mean"].append(episode.lengths[agent])
                found[f"agents/{agent}/return_mean"].append(episode.returns[agent])
                found[f"agents/{agent}/length_mean"].append(episode.lengths[agent])
    return {name: values for name, values in found.items() if values}


def merged_info_is_zero(episodes: Iterable[Episode], known: Mapping[str, bool]) -> dict[str, bool]:
    """Returns for each key of `info` whether its absence counts as 0, by all of the episodes and by what is `known`."""
    is_zero = dict(known)
    for episode in episodes:
        is_zero |= {name: flag and is_zero.get(name, True) for name, flag in episode.info_is_zero.items()}
    return is_zero


def _info_columns(episodes: Sequence[Episode]) -> Columns:
    is_zero = merged_info_is_zero(episodes, {})
    infos = [episode.info or {} for episode in episodes]
    found = {}
    for name, counts_as_zero in is_zero.items():
        found[f"info/{name}"] = [info.get(name, 0.0) for info in infos if counts_as_zero or name in info]
        found[f"info_share/{name}"] = [float(name in info) for info in infos]
    if keys := [key for key in SUCCESS_KEYS if key in is_zero]:
        found["success_rate"] = [next((info[key] for key in keys if key in info), 0.0) for info in infos]
    return found


def summarize(values: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Returns the mean of each column, the spread of the returns, and the number of episodes."""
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
