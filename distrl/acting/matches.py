"""Games between one side and an opponent. Where one agent's gain is another's loss, nothing else measures skill."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.acting.driver import Seat
from distrl.acting.episodes import Episode
from distrl.acting.evaluation import EvalPlayer
from distrl.acting.trained import find_checkpoint, fitted, rebuilt
from distrl.algorithms.baseline import RandomPolicy
from distrl.config.run_spec import RunSpec
from distrl.core.algorithm import Policy
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError
from distrl.core.settings import SettingError
from distrl.core.specs import Spaces, flat_spaces
from distrl.core.types import Weights
from distrl.monitoring.metrics import read_rows
from distrl.networks.actor import Actor
from distrl.population.policies import SelfPlay, agents_by_policy, matches
from distrl.replay.messages import Publication
from distrl.saving.checkpoints import saved_policies
from distrl.system.files import local_path

RANDOM = "random"


class Player:
    """A policy with its weights. It keeps the actors that TensorFlow has traced."""

    def __init__(self, policy: Policy, weights: Weights, traced: dict[Any, Actor] | None = None) -> None:
        self._policy, self._weights = policy, weights
        self._traced = {} if traced is None else traced

    def actor(self, greedy: bool, seed: int, use: str = "") -> Actor:
        """Two that are in use at once, with the same policy, need a `use` each."""
        key = (id(self._policy), greedy, use)
        actor = self._traced.get(key) or Actor(self._policy, greedy, seed, any_batch=True)
        if self._policy.needs_tensorflow:
            self._traced[key] = actor
        actor.load(self._weights)
        return actor


Team = Mapping[str, Player]  # By agent.


def opponent_named(name: str, spaces: Mapping[str, Spaces]) -> tuple[str, Team]:
    """`name` is `random`, or a run's folder with an optional `@checkpoint`. Returns a label for metrics too."""
    if name == RANDOM:
        policies = {agent: RandomPolicy(one) for agent, one in spaces.items()}
        return name, {
            agent: Player(one, one.initial_weights(np.random.default_rng(0))) for agent, one in policies.items()
        }
    folder, _, which = (name, "", "") if local_path(name, "The opponent").is_dir() else name.rpartition("@")
    root = local_path(folder or name, "The opponent")
    if not root.is_dir():
        raise ConfigError(
            f"The opponent {name!r} is no folder. Write 'random', or a run's, as in 'runs/a' or 'runs/a@best'."
        )
    by_policy: dict[str | None, Player] = {}
    team = {}
    for agent, wanted in spaces.items():
        policy = agent if agent in saved_policies(root) else None
        by_policy[policy] = team[agent] = by_policy.get(policy) or _stored(root, policy, which or "latest", wanted)
    return root.resolve().name + (f"@{which}" if which else ""), team


def _stored(root: Path, name: str | None, which: str, wanted: Spaces) -> Player:
    checkpoint = find_checkpoint(root, name, which)[1]
    found = differences(flat_spaces(wanted), flat_spaces(Spaces.from_json(checkpoint.spaces)))
    if found:
        raise ConfigError(
            f"The opponent in {root} has trained with other spaces: {in_words(found[:1], 'in its checkpoint')}. "
            "Choose one from this env, with the same wrappers."
        )
    with rebuilt(root, checkpoint) as policy:
        player = Player(policy, fitted(checkpoint, policy).weights)
        # A stock agent is built on first use, from gin bindings that hold only now.
        player.actor(False, 0, "theirs").act(wanted.zero_observation(1), policy.initial_state(1), 1)
    return player


def sides_of(run_spec: RunSpec, policy: str) -> dict[str, list[str]]:
    """The seats that a policy can take, by name: each team of self-play, or else each agent."""
    entry = run_spec.policies[policy].entry
    seated = entry.base if entry.kind == "past" else policy  # A past version's own lineup gives it only one side.
    agents = next(by_policy[seated] for by_policy in map(agents_by_policy, run_spec.lineups) if seated in by_policy)
    population = run_spec.policy_settings.population
    if not (isinstance(population, SelfPlay) and population.teams):
        return {agent: [agent] for agent in agents}
    sides = ([agent for agent in agents if any(matches(word, agent) for word in team)] for team in population.teams)
    return {"+".join(side): side for side in sides if side}


@dataclasses.dataclass(frozen=True)
class Match:
    returns: list[float]
    scores: list[float]  # 1 for a win, 0.5 for a draw and 0 for a loss.

    def columns(self) -> dict[str, list[float]]:
        """Their means are shares of the games."""
        kinds = {"wins": 1.0, "draws": 0.5, "losses": 0.0}
        return {name: [float(score == value) for score in self.scores] for name, value in kinds.items()}


@dataclasses.dataclass(frozen=True)
class Referee:
    """Opponents draw their actions as collectors do. If both sides were greedy, every game could be the same."""

    player: EvalPlayer
    seed: int
    until: Callable[[], Any] | None = None

    def play(self, ours: Player, side: Sequence[str], theirs: Team, greedy: bool = True, fresh: bool = False) -> Match:
        seed, others = 2 * self.seed + fresh, [agent for agent in theirs if agent not in side]
        seats = [Seat(ours.actor(greedy, 2 * seed), side)]
        for number, opponent in enumerate(dict.fromkeys(theirs[agent] for agent in others)):
            agents = [agent for agent in others if theirs[agent] is opponent]
            seats.append(Seat(opponent.actor(False, 2 * (seed + number) + 1, "theirs"), agents))
        episodes = self.player.play(seats, self.until, fresh)
        returns = [sum(episode.returns[agent] for agent in side) / len(side) for episode in episodes]
        best = [max(episode.returns[agent] for agent in others) for episode in episodes]
        return Match(
            returns, [0.5 + 0.5 * ((own > other) - (own < other)) for own, other in zip(returns, best, strict=True)]
        )


def is_competitive(episodes: Sequence[Episode]) -> bool:
    """Whether some of these games had a winner, and the returns in all of those add up to the same."""
    sums = [sum(one.returns.values()) for one in episodes if len(set(one.returns.values())) > 1]
    return bool(sums) and max(sums) - min(sums) < 1e-6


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


def expected_score(lead: float) -> float:
    return float(1 / (1 + 10 ** (-lead / 400)))


def likeliest_rating(results: Sequence[tuple[float, Sequence[float]]]) -> float:
    """From each opponent's rating and the scores against it. One more draw with each keeps a clean sweep finite."""
    total = sum(sum(scores) + 0.5 for _, scores in results)
    low, high = min(rating for rating, _ in results) - 4000, max(rating for rating, _ in results) + 4000
    while high - low > 0.01:
        middle = (low + high) / 2
        expected = sum((len(scores) + 1) * expected_score(middle - rating) for rating, scores in results)
        low, high = (middle, high) if expected < total else (low, middle)
    return (low + high) / 2
