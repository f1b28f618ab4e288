"""A collector's end of one policy's tables: weights come in, and items and reports go out."""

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
    """Pulls the weights of one policy in one group of envs, and sends its items and reports.

    Attributes:
        publication: The newest weights, once there are any.
        lag: How many versions came out during the latest round.
        is_dropping: Whether its table is stuck, so that the other policies in its envs go on without it.
        greedy_returns: Those of greedy clients, for the next report. Another thread adds to it.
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
        self.greedy_returns: collections.deque[float] = collections.deque()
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
        assert self.publication
        clock = self.publication.clock
        if self._loaded and self._loaded.clock.generation == clock.generation:
            self.lag = clock.version - self._loaded.clock.version
        else:
            self.generation_began = tick
        if self.publication is not self._loaded:
            weights = self.publication.weights
            if self.spec.entry.trains:
                weights = self.spec.algorithm.for_collector(weights, self._task)
            actor.load(weights, clock.version, clock.generation)
            self._loaded = self.publication

    def send(self, env_steps: int, episodes: list[Episode], amounts: dict[str, float]) -> None:
        """Sends a round's report and items. `amounts` are added to the metrics of those names."""
        if self.is_dropping:
            self._dropped_steps += env_steps
        else:
            self._report_writer().write_bytes(messages.encode(self._report(env_steps, episodes, amounts)))
        if self.publication and self.is_wanted and not self.is_dropping:
            self.writer.send(self.publication.priority)
        else:
            self.writer.discard()

    def _report_writer(self) -> Writer:
        shard = self._home_shard if self._home_shard.answers else self._first_shard
        if shard not in self._report_writers:
            self._report_writers[shard] = shard.writer(tables.reports(self.name))
        return self._report_writers[shard]

    def _report(self, env_steps: int, episodes: list[Episode], amounts: dict[str, float]) -> CollectReport:
        totals = amounts | {"collect/overflows": self.observer.overflows - self._reported_overflows}
        if self._dropped_steps:
            totals["collect/dropped_steps"] = self._dropped_steps
        self._reported_overflows = self.observer.overflows
        self._dropped_steps = 0
        values = {f"collect/{name}": column for name, column in columns(episodes, self.agents).items()}
        # A member of a population is scored only on episodes that its current generation has played from the start.
        scored = [one for one in episodes if one.began >= self.generation_began and self.spec.entry.kind == "member"]
        returns = policy_returns(scored, self.agents)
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
