"""A policy's tables, from the learner's side: weights go out, and reports come in."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from distrl.core.types import Weights
from distrl.networks.actor import acting_weights
from distrl.replay import messages, tables
from distrl.replay.messages import Publication
from distrl.replay.readers import Mailbox
from distrl.replay.tables import Tables
from distrl.replay.variables import Publisher, ShardedPublisher, as_stock_variables
from distrl.roles.train.policy_state import PolicyState


class Channel:
    def __init__(self, state: PolicyState, shards: Sequence[Tables]) -> None:
        connection = shards[0]
        self.variables = ShardedPublisher(shards, tables.variables(state.name))
        self.candidates = Publisher(connection, tables.candidates(state.name))
        self.servers = 0  # How many it has published to.
        self._state = state
        self._stock: Publisher | None = None
        if state.spec.by_field:
            self._stock = Publisher(connection, tables.variable_container(state.name), as_stock_variables)
        self._reports = [Mailbox(shard, tables.reports(state.name), messages.decode) for shard in shards]

    def publish(self, **fields: Any) -> None:
        """Gives collectors the weights as they stand, as a new version."""
        weights = acting_weights(self._state.weights())
        self._state.clock.version += 1
        publication = self._publication(weights, **fields)
        self.variables.publish(publication)
        if self._stock:
            self._stock.publish(publication)

    def publish_candidate(self, weights: Weights, final: bool = False) -> None:
        self.candidates.publish(self._publication(weights, final=final))

    def take_reports(self) -> list[Any]:
        """Also sends what was waiting for the server."""
        self.variables.flush(0)
        for publisher in filter(None, (self.candidates, self._stock)):
            publisher.flush(0)
        return [report for mailbox in self._reports for report in mailbox.take()]

    def _publication(self, weights: Weights, **fields: Any) -> Publication:
        clock, resumed_at = dataclasses.replace(self._state.clock), self._state.resumed_at.env_steps
        return Publication(
            clock,
            weights,
            resumed_at=resumed_at,
            servers=self.servers,
            env_parameters=self._state.env_parameters(),
            **fields,
        )
