"""A collector's end of one policy's tables: weights come in, and items and reports go out."""

import collections
from collections.abc import Sequence
from typing import Any

from distrl.acting.episodes import Columns, Episode, columns, policy_returns
from distrl.config.run_spec import PolicySpec
from distrl.networks.actor import Actor
from distrl.replay import messages, tables
from distrl.replay.messages import CollectReport, Publication
from distrl.replay.observers import TableWriter, observer_for
from distrl.replay.tables import Tables, Writer
from distrl.replay.variables import Subscriber
from distrl.replay.windows import Judge


class PolicyClient:
    """Pulls the weights of one policy in one group of envs, and sends its items and reports.

    Attributes:
        publication: The newest weights, once there are any.
        lag: How many versions came out during the latest round.
        is_dropping: Whether its table is stuck, so that the other policies in its envs go on without it.
        greedy_episodes: Those of greedy clients, for the next report. Another thread adds to it.
        latencies: Those of the actions since the last report, in milliseconds, if they are measured.
        generation_began: The tick of the driver at which the weights' generation was first loaded.
    """

    def __init__(
        self, spec: PolicySpec, agents: Sequence[str], shards: Sequence[Tables], task: int, goals: Judge | None = None
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.agents = agents
        self.publication: Publication | None = None
        self.lag = 0
        self.is_dropping = False
        self.greedy_episodes: collections.deque[Episode] = collections.deque()
        self.latencies: collections.deque[float] = collections.deque()
        self.generation_began = 0
        self._task = task
        self._first_shard = shards[0]
        self._home_shard = shards[task % len(shards)]
        self.subscriber = Subscriber(
            shards[0], tables.variables(spec.name), spec.blank_acting_weights, self._home_shard, spec.name
        )
        self.writer = TableWriter(shards, tables.episodes(spec.name), first=task)
        self.observer = observer_for(spec.replay, self.writer, goals, seed=task)
        self._report_writers: dict[Tables, Writer] = {}
        self._loaded: Publication | None = None
        self._reported_overflows = 0
        self._dropped_steps = 0

    @property
    def is_wanted(self) -> bool:
        """Whether a learner has a use for this policy's steps."""
        return self.spec.entry.trains and not (self.publication and self.publication.final)

    def has_room(self, timeout: float) -> bool:
        """Returns whether the table has taken every item. It waits up to `timeout` seconds, unless it is dropping."""
        has_room = self.writer.flush(0 if self.is_dropping else timeout)
        if has_room:
            self.is_dropping = False
        return has_room

    def pull(self) -> Publication | None:
        """Fetches new weights if there are any, and returns the newest."""
        new = self.subscriber.poll()
        old = self.publication
        # One shard may be a little behind another.
        if new and not (old and new.clock.generation == old.clock.generation and new.clock.version < old.clock.version):
            self.publication = new
        return self.publication

    def load(self, actor: Actor, tick: int) -> None:
        """Gives the actor the newest weights. `tick` is the driver's count of ticks."""
        publication = self.publication
        assert publication
        clock = publication.clock
        if self._loaded and self._loaded.clock.generation == clock.generation:
            self.lag = clock.version - self._loaded.clock.version
        else:
            self.generation_began = tick
        if publication is not self._loaded:
            weights = publication.weights
            if self.spec.entry.trains:
                weights = self.spec.algorithm.for_collector(weights, self._task)
            actor.load(weights, clock.version, clock.generation)
            self._loaded = publication

    def send(self, env_steps: int, episodes: list[Episode], amounts: dict[str, float]) -> None:
        """Sends a round's report and items. `amounts` are added to the metrics of those names."""
        if self.is_dropping:
            self._dropped_steps += env_steps
        else:
            dropped = {"collect/dropped_steps": self._dropped_steps} if self._dropped_steps else {}
            self._dropped_steps = 0
            self._write_report(env_steps, episodes, amounts | dropped, {})
        if self.publication and self.is_wanted and not self.is_dropping:
            self.writer.send(self.publication.priority)
        else:
            self.writer.take()

    def finish(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the last items to reach the table."""
        self.has_room(timeout)

    def close(self) -> None:
        """Ends its own threads, if it has any."""

    def _report_writer(self) -> Writer:
        shard = self._home_shard if self._home_shard.answers else self._first_shard
        if shard not in self._report_writers:
            self._report_writers[shard] = shard.writer(tables.reports(self.name))
        return self._report_writers[shard]

    def _write_report(
        self, env_steps: int, episodes: list[Episode], amounts: dict[str, float], peaks: dict[str, float]
    ) -> None:
        overflows = self.observer.overflows
        totals = amounts | {"collect/overflows": overflows - self._reported_overflows}
        self._reported_overflows = overflows
        values = {f"collect/{name}": column for name, column in columns(episodes, self.agents).items()}
        if latencies := _drained(self.latencies):
            values["collect/latency_mean_ms"] = latencies
            peaks = peaks | {"collect/latency_max_ms": max(latencies)}
        greedy = columns(_drained(self.greedy_episodes), self.agents) if self.greedy_episodes else {}
        # A member of a population is scored only on episodes that its current generation has played from the start.
        scored = [one for one in episodes if one.began >= self.generation_began and self.spec.entry.kind == "member"]
        returns = policy_returns(scored, self.agents)
        report = CollectReport(
            env_steps,
            len(episodes),
            {name: sum(column) for name, column in values.items()},
            totals,
            {name: len(column) for name, column in values.items() if len(column) != len(episodes)},
            self._loaded.clock.generation if self._loaded else 0,
            len(returns),
            sum(returns),
            tuple(greedy.get("return_mean", ())),
            {name: tuple(column) for name, column in greedy.items() if _was_given(name, greedy)} or None,
            peaks or None,
        )
        self._report_writer().write_bytes(messages.encode(report))


def _was_given(name: str, found: Columns) -> bool:
    """Returns whether a metric is of a key of `info` that some episode had."""
    return name.startswith("info/") and any(found[name.replace("info/", "info_share/", 1)])


def _drained(values: collections.deque[Any]) -> list[Any]:
    """Takes the values that another thread has added so far."""
    return [values.popleft() for _ in range(len(values))]
