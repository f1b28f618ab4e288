"""Plays eval's seeded episodes. Eval, its videos and `distrl play` share this, so they all play the same ones."""

import dataclasses
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from distrl.acting.driver import Driver, Seat, Until
from distrl.acting.episodes import Episode, merged_info_is_zero
from distrl.config.run_spec import RunSpec
from distrl.core.algorithm import Policy
from distrl.core.experiment import Experiment
from distrl.core.types import SUCCESS_KEYS
from distrl.envs.batch import Envs
from distrl.envs.eval_episodes import episode_seeds
from distrl.envs.slots import eval_streams
from distrl.networks.actor import Actor
from distrl.population.policies import Lineup, agents_by_policy
from distrl.replay.messages import Publication
from distrl.saving.checkpoints import Checkpoint

_LEAST_LIMIT = 500  # Steps of an episode.
# An episode that was cut is played again without the limit, to see whether it ends. That is called following it.
_FOLLOWED_STEPS = 30_000  # It is followed for this many steps,
_FOLLOWED_CHEAP_STEPS = 100_000  # and for up to this many,
_FOLLOWING_SECONDS = 5.0  # as long as they take less than this.
_PAUSE_FACTOR = 10  # After an episode that did not end, none is followed for this many times as long as that took.


def eval_seeds(experiment: Experiment, fresh: bool = False) -> list[int]:
    """Returns a seed for each stream of episodes. Every eval has the same, so results differ by their weights alone."""
    return episode_seeds(experiment, eval_streams(experiment), fresh)


class _Round(NamedTuple):
    """A reset of all envs, and what is then played."""

    seeds: list[int]
    shares: list[int]  # How many episodes each env plays.
    seats: Sequence[Seat]
    until: Until


class EvalPlayer:
    """Plays the same episodes on any number of envs.

    Episodes are cut at `limit`. Unless the user has set it, it rises past every episode that is seen to end. Once one
    does not, it stays until `reconsider_limit` finds that it is time to look again.
    """

    def __init__(self, experiment: Experiment, envs: Envs, cut_at: int = 0, by_steps: bool = False) -> None:
        """`cut_at` is where the run's evals have cut episodes before, if they have. With `by_steps`, no time counts."""
        self.limit = experiment.eval_max_episode_steps or max(_LEAST_LIMIT, envs.declared_limit, cut_at)
        self._experiment = experiment
        self._envs = envs
        self._is_limit_fixed = bool(experiment.eval_max_episode_steps or cut_at >= self.limit)
        # How far an episode is always followed. Training itself cannot finish a longer one.
        self._followed_steps = min(_FOLLOWED_STEPS, (experiment.max_env_steps or math.inf) / experiment.num_envs)
        # Whether an episode without a key of `info` counts as 0. One eval may never see a key that the last one did.
        self._info_is_zero = {key: True for key in experiment.info_metrics if key in SUCCESS_KEYS}
        self._has_overrides = False
        self._driver: Driver | None = None
        self._clock = self._seconds_by_steps if by_steps else time.monotonic
        self._follow_at = self._clock() + _PAUSE_FACTOR * _FOLLOWING_SECONDS

    @property
    def env_steps(self) -> int:
        """The steps taken since it was made. Any thread may ask."""
        return self._driver.env_steps if self._driver else 0

    @property
    def may_replay(self) -> bool:
        """Whether `play` is likely to take steps of episodes that it does not return."""
        return not (self._is_limit_fixed or self._envs.declared_limit)

    def reconsider_limit(self, final: bool) -> None:
        """Lets the next `play` follow an episode again, if it is time to. Better weights may now reach its end."""
        is_due = self._clock() > self._follow_at or (final and self._followed_steps > self.limit)
        if is_due and not self._experiment.eval_max_episode_steps:
            self._is_limit_fixed = False

    def play(self, seats: Sequence[Seat], until: Until = None, fresh: bool = False) -> list[Episode]:
        """Plays `eval_episodes` episodes, and returns them stream by stream."""
        episodes = self._play_streams(fresh, seats, until)
        self._has_overrides |= any(episode.overridden for episode in episodes)
        for episode in episodes if self._has_overrides else ():
            episode.overridden = episode.overridden or 0
        self._info_is_zero = merged_info_is_zero(episodes, self._info_is_zero)
        return [dataclasses.replace(episode, info_is_zero=self._info_is_zero) for episode in episodes]

    def _seconds_by_steps(self) -> float:
        """A clock by which following an episode as far as it always is takes just the time that is allowed."""
        return _FOLLOWING_SECONDS * self.env_steps / self._followed_steps

    def _play_streams(self, fresh: bool, seats: Sequence[Seat], until: Until) -> list[Episode]:
        """Plays as many streams at a time as there are envs. After a cut, a stream goes on from a new seed."""
        seeds = eval_seeds(self._experiment, fresh)
        size = self._envs.size
        left = [len(range(stream, self._experiment.eval_episodes, len(seeds))) for stream in range(len(seeds))]
        played: list[list[Episode]] = [[] for _ in seeds]
        while streams := [stream for stream, count in enumerate(left) if count][:size]:
            # Envs that are left over need seeds too, but their episodes do not count.
            idle = [(streams[0] + env) % len(seeds) for env in range(len(streams), size)]
            shares = [left[stream] for stream in streams] + [0] * len(idle)
            episodes = self._play_round(_Round([seeds[stream] for stream in streams + idle], shares, seats, until))
            if not episodes:  # `until` holds.
                break
            for env, episode in episodes:
                stream = streams[env]
                played[stream].append(episode)
                left[stream] -= 1
                if episode.is_cut:
                    number = stream + len(played[stream]) * len(seeds)  # Of the stream's next episode.
                    seeds[stream] = episode_seeds(self._experiment, number + 1, fresh)[number]
        return list(itertools.chain(*played))

    def _play_round(self, round_: _Round) -> list[tuple[int, Episode]]:
        """Plays a round, and again with a higher limit if an episode that was cut turns out to end."""
        while True:
            episodes = self._run(self._envs, round_, self.limit)
            cut_env = next((env for env, episode in episodes if episode.is_cut), None)
            if cut_env is None or self._is_limit_fixed:
                return episodes
            began = self._clock()
            length = self._follow(round_, cut_env, count=sum(env == cut_env for env, _ in episodes))
            if length is None:
                now = self._clock()
                self._is_limit_fixed = True
                self._follow_at = now + _PAUSE_FACTOR * (now - began)
                return episodes
            self.limit = 2 * max(length, self.limit)

    def _follow(self, round_: _Round, env: int, count: int) -> int | None:
        """Plays one env's first `count` episodes again. Returns the last one's length, or None if it does not end."""
        began = self._clock()
        if alone := self._envs.first(1):
            seeds, shares = [round_.seeds[env]], [count]
        else:
            seeds, shares = round_.seeds, [count if other == env else 0 for other in range(self._envs.size)]
        last_step = self.env_steps + self._followed_steps * len(seeds)
        most_seconds = (self._experiment.max_seconds or math.inf) / 2

        def gives_up() -> Any:
            seconds = self._clock() - began
            is_enough = self.env_steps > last_step or seconds > most_seconds
            return (is_enough and seconds > _FOLLOWING_SECONDS) or (round_.until and round_.until())

        unobserved = [dataclasses.replace(seat, observers=()) for seat in round_.seats]
        limit = max(_FOLLOWED_CHEAP_STEPS, 2 * self.limit)
        played = self._run(alone or self._envs, _Round(seeds, shares, unobserved, gives_up), limit)
        if len(played) < count:
            return None
        _, last = played[-1]
        return None if last.is_cut else last.length

    def _run(self, envs: Envs, round_: _Round, limit: int) -> list[tuple[int, Episode]]:
        driver = Driver(envs, round_.seats, round_.seeds, self._experiment.info_reductions)
        driver.env_steps = self.env_steps
        driver.limit = limit
        self._driver = driver
        episodes = driver.run_shares(round_.shares, until=round_.until)
        driver.end_episodes()
        return episodes


class ActorCache:
    """Makes actors for any batch size, and keeps those that TensorFlow runs, since tracing them again is slow."""

    def __init__(self) -> None:
        self._actors: dict[tuple[int, bool, str], Actor] = {}

    def get(self, policy: Policy, greedy: bool, seed: int, use: str = "") -> Actor:
        """Returns an actor that needs weights. Two for one policy that are in use at once need a `use` each."""
        key = (id(policy), greedy, use)
        actor = self._actors.get(key) or Actor(policy, greedy, seed, any_batch=True)
        if policy.needs_tensorflow:
            self._actors[key] = actor
        return actor


def greedy_seats(
    run_spec: RunSpec, lineup: Lineup, players: Mapping[str, Publication | Checkpoint], actors: ActorCache
) -> list[Seat]:
    """Returns a seat for each policy of a lineup, which acts greedily with its weights in `players`."""
    seats = []
    for name, agents in agents_by_policy(lineup).items():
        actor = actors.get(run_spec.policies[name].policy, True, run_spec.experiment.seed, use=name)
        clock = players[name].clock
        actor.load(players[name].weights, clock.version, clock.generation)
        seats.append(Seat(actor, agents))
    return seats
