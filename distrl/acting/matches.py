"""Games against opponents, and Elo ratings. Where one agent's gain is another's loss, nothing else measures skill."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from distrl.acting.driver import Seat, Until
from distrl.acting.episodes import Columns, Episode
from distrl.acting.evaluation import ActorCache, EvalPlayer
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
_MOST_VERSIONS = 16  # Of a policy, that are kept to rate its next ones against.
_OUTCOMES = {"wins": 1.0, "draws": 0.5, "losses": 0.0}  # The score of each.


class Player:
    """A policy with its weights."""

    def __init__(self, policy: Policy, weights: Weights, actors: ActorCache | None = None) -> None:
        self._policy = policy
        self._weights = weights
        self._actors = actors or ActorCache()

    def actor(self, greedy: bool, seed: int, use: str = "") -> Actor:
        """Returns an actor with these weights. `use` is as for `ActorCache.get`."""
        actor = self._actors.get(self._policy, greedy, seed, use)
        actor.load(self._weights)
        return actor


Team = Mapping[str, Player]  # By agent.


def opponent_named(name: str, spaces: Mapping[str, Spaces]) -> tuple[str, Team]:
    """Returns a label for metrics and a team. `name` is `random`, or a run's folder and an optional `@checkpoint`."""
    if name == RANDOM:
        return name, _random_team(spaces)
    folder, _, which = (name, "", "") if local_path(name, "The opponent").is_dir() else name.rpartition("@")
    root = local_path(folder or name, "The opponent")
    if not root.is_dir():
        raise ConfigError(
            f"The opponent {name!r} is no folder. Write 'random', or a run's, as in 'runs/a' or 'runs/a@best'."
        )
    by_policy: dict[str | None, Player] = {}
    team = {}
    for agent, agent_spaces in spaces.items():
        policy = agent if agent in saved_policies(root) else None
        if policy not in by_policy:
            by_policy[policy] = _saved_player(root, policy, which or "latest", agent_spaces)
        team[agent] = by_policy[policy]
    return root.resolve().name + (f"@{which}" if which else ""), team


def _random_team(spaces: Mapping[str, Spaces]) -> Team:
    policies = {agent: RandomPolicy(one) for agent, one in spaces.items()}
    return {agent: Player(one, one.initial_weights(np.random.default_rng(0))) for agent, one in policies.items()}


def _saved_player(root: Path, name: str | None, which: str, spaces: Spaces) -> Player:
    _, checkpoint = find_checkpoint(root, name, which)
    found = differences(flat_spaces(spaces), flat_spaces(Spaces.from_json(checkpoint.spaces)))
    if found:
        raise ConfigError(
            f"The opponent in {root} has trained with other spaces: {in_words(found[:1], 'in its checkpoint')}. "
            "Choose one from this env, with the same wrappers."
        )
    with rebuilt(root, checkpoint) as policy:
        player = Player(policy, fitted(checkpoint, policy).weights)
        # A stock agent is built on first use, from gin bindings that hold only now.
        player.actor(False, 0, "theirs").act(spaces.zero_observation(1), policy.initial_state(1), 1)
    return player


def sides_of(run_spec: RunSpec, policy: str) -> dict[str, list[str]]:
    """Returns the agents of each side that a policy can take: each team of self-play, or else each agent."""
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
    """One side's results in some games."""

    returns: list[float]
    scores: list[float]  # 1 for a win, 0.5 for a draw and 0 for a loss.

    def columns(self) -> Columns:
        """Returns whether each game was a win, a draw and a loss, so that the means are shares of the games."""
        return {name: [float(score == value) for score in self.scores] for name, value in _OUTCOMES.items()}


@dataclasses.dataclass(frozen=True)
class MatchRunner:
    """Plays eval's episodes between one side and an opponent.

    Opponents draw their actions as collectors do. If both sides were greedy, every game could be the same.
    """

    player: EvalPlayer
    seed: int
    until: Until = None

    def play(self, ours: Player, side: Sequence[str], theirs: Team, greedy: bool = True, fresh: bool = False) -> Match:
        """Returns the results of `ours`, which plays the agents of `side`. `theirs` plays the rest."""
        seed = 2 * self.seed + fresh
        others = [agent for agent in theirs if agent not in side]
        seats = [Seat(ours.actor(greedy, 2 * seed), side)]
        for number, opponent in enumerate(dict.fromkeys(theirs[agent] for agent in others)):
            agents = [agent for agent in others if theirs[agent] is opponent]
            seats.append(Seat(opponent.actor(False, 2 * (seed + number) + 1, "theirs"), agents))
        match = Match([], [])
        for episode in self.player.play(seats, self.until, fresh):
            own = sum(episode.returns[agent] for agent in side) / len(side)
            best_other = max(episode.returns[agent] for agent in others)
            match.returns.append(own)
            match.scores.append(0.5 if own == best_other else float(own > best_other))
        return match


def is_competitive(episodes: Sequence[Episode]) -> bool:
    """Returns whether some of these games had a winner, and the returns in all of those add up to the same."""
    sums = [sum(one.returns.values()) for one in episodes if len(set(one.returns.values())) > 1]
    return bool(sums) and max(sums) - min(sums) < 1e-6


class Games:
    """Eval in a game: wins, draws and losses against fixed opponents, and a rating against past versions.

    Attributes:
        opponents: The teams by label. Unless the user names some, a competitive turn-based env has a random one.
    """

    def __init__(self, run_spec: RunSpec, player: EvalPlayer, takes_turns: bool, folder: Path, until: Until) -> None:
        self._run_spec = run_spec
        self._folder = folder
        self._runner = MatchRunner(player, run_spec.experiment.seed, until)
        self._rated_versions: dict[str, list[tuple[float, Team]]] = collections.defaultdict(list)  # By policy.
        self._actors = ActorCache()
        spaces = run_spec.env.spaces
        settings = run_spec.policy_settings
        names = settings.opponents
        if names and len(spaces) < 2:
            raise SettingError(settings, "opponents", "is set, but the env has only one agent. Remove it.")
        if names is None and takes_turns and len(spaces) > 1:
            names = (RANDOM,) if isinstance(settings.population, SelfPlay) or self._has_winners(player, until) else ()
        self.opponents = dict(opponent_named(name, spaces) for name in names or ())

    def measure(self, name: str, newest: Mapping[str, Publication]) -> Columns:
        """Plays a policy against each opponent from each side, and returns its metrics with its rating."""
        lineup = next(lineup for lineup in self._run_spec.lineups if name in lineup.values())
        specs = self._run_spec.policies
        players = {one: Player(specs[one].policy, newest[one].weights, self._actors) for one in lineup.values()}
        found: Columns = collections.defaultdict(list)
        for label, theirs in self.opponents.items():
            for side, agents in sides_of(self._run_spec, name).items():
                match = self._runner.play(players[name], agents, theirs)
                found["return_mean"] += match.returns
                found[f"against/{label}/return_mean"] += match.returns
                found |= {f"against/{label}/{side}/{kind}": column for kind, column in match.columns().items()}
                if newest[name].final:
                    found["fresh_return_mean"] += self._runner.play(players[name], agents, theirs, fresh=True).returns
        team = {agent: players[policy] for agent, policy in lineup.items()}
        return found | {"rating": [self._rate(name, players[name], team)]}

    def _has_winners(self, player: EvalPlayer, until: Until) -> bool:
        team = _random_team(self._run_spec.env.spaces)
        seats = [Seat(one.actor(False, seed), [agent]) for seed, (agent, one) in enumerate(team.items())]
        return is_competitive(player.play(seats, until))

    def _rate(self, name: str, ours: Player, team: Team) -> float:
        """Returns a rating from games against a random player, which has 0, and two earlier versions.

        After a restart there are no earlier versions, so the first takes over the last rating that was logged.
        """
        versions = self._rated_versions[name]
        rows = [] if versions else read_rows(self._folder / "metrics.jsonl")
        rating = next((row["rating"] for row in rows[::-1] if row["policy"] == name and "rating" in row), None)
        if rating is None:
            earlier = [versions[index] for index in {len(versions) // 2, len(versions) - 1} if versions]
            sides = sides_of(self._run_spec, name).values()
            results = []
            for their_rating, theirs in [(0.0, _random_team(self._run_spec.env.spaces)), *earlier]:
                played = [self._runner.play(ours, side, theirs, greedy=False) for side in sides]
                results.append((their_rating, [score for match in played for score in match.scores]))
            rating = likeliest_rating(results)
        if len(versions) == _MOST_VERSIONS:
            del versions[:-1:2]
        versions.append((rating, team))
        return float(rating)


def expected_score(lead: float) -> float:
    """Returns Elo's mean score for a lead in rating. 400 points mean odds of 10 to 1."""
    return float(1 / (1 + 10 ** (-lead / 400)))


def likeliest_rating(results: Sequence[tuple[float, Sequence[float]]]) -> float:
    """Returns the rating that best explains the scores against opponents, each given with its rating.

    One more draw with each opponent keeps the rating finite even if every game was won.
    """
    total = sum(sum(scores) + 0.5 for _, scores in results)
    low = min(rating for rating, _ in results) - 4000
    high = max(rating for rating, _ in results) + 4000
    while high - low > 0.01:
        middle = (low + high) / 2
        expected = sum((len(scores) + 1) * expected_score(middle - rating) for rating, scores in results)
        low, high = (middle, high) if expected < total else (low, middle)
    return (low + high) / 2
