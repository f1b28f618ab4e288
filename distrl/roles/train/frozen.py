"""Serves a policy that acts and never trains: a frozen one, or a past version in self-play."""

from collections.abc import Sequence

from distrl.population.policies import SelfPlay
from distrl.replay.messages import CollectReport
from distrl.replay.tables import Tables
from distrl.roles.train.channel import Channel
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.train_log import TrainLog
from distrl.roles.train.trainer import Trainer


def follow(state: PolicyState, host: PolicyState) -> None:
    """A frozen policy has no steps of its own, and logs by those of its host."""
    # Never backwards: it may have trained in this folder before, and its newest checkpoint must stay the newest.
    state.clock.env_steps = max(state.clock.env_steps, host.clock.env_steps)


class FrozenPolicy:
    """The past versions in a pool take the host's weights in turn, one each period."""

    def __init__(self, state: PolicyState, log: TrainLog, host: Trainer, shards: Sequence[Tables]) -> None:
        self.state, self.log = state, log
        self._host, self._channel = host, Channel(state, shards)
        state.resumed_at.env_steps = state.clock.env_steps
        self._turns = self._turns_had()
        if state.spec.entry.kind == "past" and not state.has_resumed:
            state.take_over(host.state.checkpoint())

    def greet_server(self) -> None:
        self._channel.servers += 1
        self._publish()

    def run_periodic_tasks(self) -> None:
        follow(self.state, self._host.state)
        for report in self._channel.take_reports():
            if isinstance(report, CollectReport):
                self.log.add_collected(report)
        if self._turns_had() > self._turns and self._host.is_sound:
            self._turns = self._turns_had()
            self.state.take_over(self._host.state.checkpoint())
            self._publish()
            self.state.save()

    def _publish(self) -> None:
        self._channel.publish()
        self._channel.publish_candidate(self.state.weights())

    def _turns_had(self) -> int:
        entry, pool = self.state.spec.entry, self.state.run_spec.policy_settings.population
        if entry.kind != "past":
            return 0
        assert isinstance(pool, SelfPlay)
        entries = [spec.entry for spec in self.state.run_spec.policies.values()]
        versions = [other for other in entries if (other.base, other.kind) == (entry.base, "past")]
        return len(range(versions.index(entry), self.state.clock.env_steps // pool.period, len(versions)))
