"""What stands in for eval's results in a run that has no eval role."""

import collections
from pathlib import Path

from distrl.acting.episodes import summarize
from distrl.core.algorithm import Clock
from distrl.core.curriculum import Encoded
from distrl.monitoring.metrics import Metrics, read_rows
from distrl.replay.messages import CollectReport, EvalReport
from distrl.roles.train.policy_state import PolicyState

_RETURN = "collect/return_mean"


class CollectedReturns:
    """Once a greedy client has played, its episodes since the last result.

    Until then, the collectors' latest episodes: `episodes` of them, or as many more as came in one report.
    """

    def __init__(self, state: PolicyState, folder: Path) -> None:
        """`folder` is eval's."""
        rows, clock = read_rows(folder / "metrics.jsonl"), state.clock
        self.is_greedy = bool(rows and rows[-1].get("from_clients"))
        self._policy, self._mean, self._episodes = state.name, state.eval_score, state.run_spec.experiment.eval_episodes
        # An episode begins some time before it is reported, so it counts for a curriculum's stage at the last result.
        self._stage = state.env_parameters()
        self._reports: collections.deque[tuple[float, int, Encoded]] = collections.deque()
        self._greedy: list[float] = []
        self._metrics = Metrics(folder, tag_prefix="eval/")
        if self.is_greedy:
            self._metrics.rewind(state.name, clock.env_steps, clock.generation)

    def add(self, report: CollectReport) -> None:
        self._greedy += report.greedy_returns
        count = (report.counts or {}).get(_RETURN, report.episodes)
        if _RETURN not in report.episode_sums or not count or self.is_greedy:
            return
        self._reports.append((report.episode_sums[_RETURN], count, self._stage))
        total = sum(count for _, count, _ in self._reports)
        while total - self._reports[0][1] >= self._episodes:
            total -= self._reports.popleft()[1]
        self._mean = sum(returns for returns, _, _ in self._reports) / total

    def report(self, clock: Clock, final: bool, env_parameters: Encoded) -> EvalReport | None:
        """Returns what eval would report now, if any episode has ended."""
        stage = self._reports[0][2] if self._reports else self._stage
        self._stage = env_parameters
        if self._greedy:
            result, self._greedy, self.is_greedy = summarize({"return_mean": self._greedy}), [], True
            about = {"version": clock.version, "generation": clock.generation, "final": final, "from_clients": True}
            self._metrics.write(self._policy, clock, result | about)
            self._mean = result["return_mean"]
        elif self.is_greedy and not final:
            return None
        if self._mean is None:
            return None
        return EvalReport(clock.generation, clock.version, {"return_mean": self._mean}, stage)
