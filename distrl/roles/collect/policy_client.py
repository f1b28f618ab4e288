"""One policy in one of a collector's groups of envs: weights come in, items and reports go out."""

import collections
from collections.abc import Sequence

from distrl.acting.episodes import Episode, columns, policy_returns
from distrl.config.run_spec import PolicySpec
from distrl.networks.actor import Actor
from distrl.replay import messages, tables
from distrl.replay.messages import CollectReport, Publication
from distrl.replay.observers import TableWriter, observer_for
from distrl.replay.tables import Tables, Writer
from distrl.replay.variables import Subscriber
from distrl.replay.windows import Judge


class PolicyClient:
    def __init__(
        self, spec: PolicySpec, agents: Sequence[str], shards: Sequence[Tables], task: int, goals: Judge | None = None
    ) -> None:
        self.spec, self.name, self.agents = spec, spec.name, agents
        self.publication: Publication | None = None
        self.lag = 0  # How many versions came out during the latest round.
        self.dropping = False  # Its table is stuck, and the other policies in its envs go on without it.
        self.greedy_returns: collections.deque[float] = collections.deque()  # Another thread adds to it.
        self._home = shards[task % len(shards)]
        self.subscriber = Subscriber(shards[0], tables.variables(spec.name), spec.blank_acting_weights, self._home)
        self.writer = TableWriter(shards, tables.episodes(spec.name), first=task)
        self.observer = observer_for(spec.replay, self.writer, goals, seed=task)
        self._first, self._reporters = shards[0], dict[Tables, Writer]()
        self._task, self._overflows, self._dropped = task, 0, 0
        self._loaded: Publication | None = None
        self.generation_began = 0  # At this tick of the driver.

    @property
    def is_wanted(self) -> bool:
        """Whether a learner has a use for this policy's steps."""
        return self.spec.entry.trains and not (self.publication and self.publication.final)

    def has_room(self, timeout: float) -> bool:
        room = self.writer.flush(0 if self.dropping else timeout)
        self.dropping &= not room
        return room

    def pull(self) -> Publication | None:
        new, old = self.subscriber.poll(), self.publication
        # One shard may be a little behind another.
        if new and not (old and new.clock.generation == old.clock.generation and new.clock.version < old.clock.version):
            self.publication = new
        return self.publication

    def load(self, actor: Actor, tick: int) -> None:
        assert self.publication
        clock, old = self.publication.clock, self._loaded
        if old and old.clock.generation == clock.generation:
            self.lag = clock.version - old.clock.version
        else:
            self.generation_began = tick
        if self.publication is not old:
            weights = self.publication.weights
            if self.spec.entry.trains:
                weights = self.spec.algorithm.for_collector(weights, self._task)
            actor.load(weights, clock.version, clock.generation)
            self._loaded = self.publication

    def send(self, env_steps: int, episodes: list[Episode], amounts: dict[str, float]) -> None:
        """`amounts` are added to the metrics of those names."""
        if self.dropping:
            self._dropped += env_steps
        else:
            self._reporter().write_bytes(messages.encode(self._report(env_steps, episodes, amounts)))
        if self.publication and self.is_wanted and not self.dropping:
            self.writer.send(self.publication.priority)
        else:
            self.writer.discard()

    def _reporter(self) -> Writer:
        shard = self._home if self._home.answers else self._first
        if shard not in self._reporters:
            self._reporters[shard] = shard.writer(tables.reports(self.name))
        return self._reporters[shard]

    def _report(self, env_steps: int, episodes: list[Episode], amounts: dict[str, float]) -> CollectReport:
        totals = amounts | {"collect/overflows": self.observer.overflows - self._overflows}
        if self._dropped:
            totals["collect/dropped_steps"] = self._dropped
        self._overflows, self._dropped = self.observer.overflows, 0
        values = {f"collect/{name}": column for name, column in columns(episodes, self.agents).items()}
        returns = []
        if self.spec.entry.kind == "member":
            returns = policy_returns((e for e in episodes if e.began >= self.generation_began), self.agents)
        return CollectReport(
            env_steps,
            len(episodes),
            {name: sum(column) for name, column in values.items()},
            totals,
            {name: len(column) for name, column in values.items() if len(column) != len(episodes)},
            self._loaded.clock.generation if self._loaded else 0,
            len(returns),
            sum(returns),
            tuple(self.greedy_returns.popleft() for _ in range(len(self.greedy_returns))),
        )
