"""Eval in a game: wins, draws and losses against fixed opponents, and a rating against past versions."""

import collections
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from distrl.acting.driver import Seat
from distrl.acting.evaluation import EvalPlayer
from distrl.acting.matches import RANDOM, Player, Referee, Team, is_competitive, opponent_named, sides_of
from distrl.config.run_spec import RunSpec
from distrl.core.settings import SettingError
from distrl.monitoring.metrics import read_rows
from distrl.networks.actor import Actor
from distrl.population.policies import SelfPlay
from distrl.population.ratings import likeliest_rating
from distrl.replay.messages import Publication

_MOST_VERSIONS = 16

Columns = dict[str, list[float]]


class Games:
    def __init__(
        self, run_spec: RunSpec, player: EvalPlayer, takes_turns: bool, folder: Path, until: Callable[[], Any]
    ) -> None:
        self._run_spec, self._folder = run_spec, folder
        self._referee = Referee(player, run_spec.experiment.seed, until)
        self._ladders: dict[str, list[tuple[float, Team]]] = collections.defaultdict(list)
        self._traced: dict[Any, Actor] = {}
        spaces, settings = run_spec.env.spaces, run_spec.policy_settings
        names = settings.opponents
        if names and len(spaces) < 2:
            raise SettingError(settings, "opponents", "is set, but the env has only one agent. Remove it.")
        if names is None and takes_turns and len(spaces) > 1:
            names = (RANDOM,) if isinstance(settings.population, SelfPlay) or self._has_winners(player, until) else ()
        self.opponents = dict(opponent_named(name, spaces) for name in names or ())

    def measure(self, name: str, newest: Mapping[str, Publication]) -> Columns:
        """Its returns take the place of those from the policy's own lineups."""
        lineup = next(lineup for lineup in self._run_spec.lineups if name in lineup.values())
        policies = self._run_spec.policies
        players = {one: Player(policies[one].policy, newest[one].weights, self._traced) for one in lineup.values()}
        found: Columns = collections.defaultdict(list)
        for metric, column in self._against_opponents(name, players[name], newest[name].final):
            found[metric] += column
        team = {agent: players[policy] for agent, policy in lineup.items()}
        return found | {"rating": [self._rate(name, players[name], team)]}

    def _has_winners(self, player: EvalPlayer, until: Callable[[], Any]) -> bool:
        team = opponent_named(RANDOM, self._run_spec.env.spaces)[1]
        seats = [Seat(one.actor(False, seed), [agent]) for seed, (agent, one) in enumerate(team.items())]
        return is_competitive(player.play(seats, until))

    def _against_opponents(self, name: str, ours: Player, final: bool) -> Iterator[tuple[str, list[float]]]:
        for label, theirs in self.opponents.items():
            for seat, side in sides_of(self._run_spec, name).items():
                match = self._referee.play(ours, side, theirs)
                yield "return_mean", match.returns
                yield f"against/{label}/return_mean", match.returns
                yield from ((f"against/{label}/{seat}/{kind}", column) for kind, column in match.columns().items())
                if final:
                    yield "fresh_return_mean", self._referee.play(ours, side, theirs, fresh=True).returns

    def _rate(self, name: str, ours: Player, team: Team) -> float:
        """A random player has 0. After a restart, the ladder begins again from the last rating that was logged."""
        ladder = self._ladders[name]
        rows = [] if ladder else read_rows(self._folder / "metrics.jsonl")
        rating = next((row["rating"] for row in rows[::-1] if row["policy"] == name and "rating" in row), None)
        if rating is None:
            rungs = [ladder[place] for place in {len(ladder) // 2, len(ladder) - 1} if ladder]
            results = []
            for known, theirs in [(0.0, opponent_named(RANDOM, self._run_spec.env.spaces)[1]), *rungs]:
                sides = sides_of(self._run_spec, name).values()
                played = [self._referee.play(ours, side, theirs, greedy=False) for side in sides]
                results.append((known, [score for match in played for score in match.scores]))
            rating = likeliest_rating(results)
        if len(ladder) == _MOST_VERSIONS:
            del ladder[:-1:2]
        ladder.append((rating, team))
        return float(rating)
