"""What stands in for eval's results when eval is off."""

import collections

from distrl.replay.messages import CollectReport

_RETURN = "collect/return_mean"


class CollectedReturns:
    """The mean return of the collectors' latest episodes: `episodes` of them, or as many more as came in one report."""

    def __init__(self, episodes: int, earlier: float | None) -> None:
        self.mean = earlier  # From before a restart, until an episode ends.
        self._episodes = episodes
        self._reports: collections.deque[tuple[float, int]] = collections.deque()

    def add(self, report: CollectReport) -> None:
        count = (report.counts or {}).get(_RETURN, report.episodes)
        if _RETURN not in report.episode_sums or not count:
            return
        self._reports.append((report.episode_sums[_RETURN], count))
        total = sum(count for _, count in self._reports)
        while total - self._reports[0][1] >= self._episodes:
            total -= self._reports.popleft()[1]
        self.mean = sum(returns for returns, _ in self._reports) / total
