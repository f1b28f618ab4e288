"""What stands in for eval's results in a run that has no eval role."""

import collections
from pathlib import Path

from distrl.acting.episodes import summarize
from distrl.core.algorithm import Clock
from distrl.monitoring.metrics import Metrics, read_rows
from distrl.replay.messages import CollectReport

_RETURN = "collect/return_mean"


class CollectedReturns:
    """Once a greedy client has played, its episodes since the last result.

    Until then, the collectors' latest episodes: `episodes` of them, or as many more as came in one report.
    """

    def __init__(self, policy: str, clock: Clock, episodes: int, earlier: float | None, folder: Path) -> None:
        """`folder` is eval's, and `earlier` the result from before a restart."""
        rows = read_rows(folder / "metrics.jsonl")
        self.is_greedy = bool(rows and rows[-1].get("from_clients"))
        self._policy, self._mean, self._episodes = policy, earlier, episodes
        self._reports: collections.deque[tuple[float, int]] = collections.deque()
        self._greedy: list[float] = []
        self._metrics = Metrics(folder, tag_prefix="eval/")
        if self.is_greedy:
            self._metrics.rewind(policy, clock.env_steps, clock.generation)

    def add(self, report: CollectReport) -> None:
        self._greedy += report.greedy_returns
        count = (report.counts or {}).get(_RETURN, report.episodes)
        if _RETURN not in report.episode_sums or not count or self.is_greedy:
            return
        self._reports.append((report.episode_sums[_RETURN], count))
        total = sum(count for _, count in self._reports)
        while total - self._reports[0][1] >= self._episodes:
            total -= self._reports.popleft()[1]
        self._mean = sum(returns for returns, _ in self._reports) / total

    def result(self, clock: Clock, final: bool) -> dict[str, float] | None:
        if self._greedy:
            result, self._greedy, self.is_greedy = summarize({"return_mean": self._greedy}), [], True
            about = {"version": clock.version, "generation": clock.generation, "final": final, "from_clients": True}
            self._metrics.write(self._policy, clock, result | about)
            self._mean = result["return_mean"]
        elif self.is_greedy and not final:
            return None
        return None if self._mean is None else {"return_mean": self._mean}
