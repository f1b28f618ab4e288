"""What eval, its videos and `distrl play` share, so that they all play the same episodes."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from distrl.acting.driver import Driver, Seat, draw_seeds
from distrl.acting.episodes import Episode, merged_info_is_zero
from distrl.config.run_spec import RunSpec
from distrl.core.experiment import Experiment
from distrl.core.types import SUCCESS_KEYS
from distrl.envs.batch import Envs
from distrl.envs.places import eval_streams
from distrl.networks.actor import Actor
from distrl.population.policies import Lineup, agents_by_policy
from distrl.replay.messages import Publication
from distrl.saving.checkpoints import Checkpoint

_SEED_BRANCH, _FRESH_SEED_BRANCH = 2, 4
_LEAST_LIMIT = 500  # Steps of an episode.
# An episode is followed for this many steps to see whether it ends, and for more if they take little time.
_FOLLOWED_STEPS, _FOLLOWED_CHEAP_STEPS, _FOLLOWING_SECONDS = 30_000, 100_000, 5.0
_REST = 10  # After an episode that did not end, none is followed for this many times as long as that took.


def eval_seeds(experiment: Experiment, fresh: bool = False) -> list[int]:
    """One for each stream of episodes. Every eval has the same, so that two results differ by their weights alone.

    Nothing is chosen by the `fresh` ones, so luck on them cannot have picked the weights.
    """
    return draw_seeds(eval_streams(experiment), experiment.seed, _FRESH_SEED_BRANCH if fresh else _SEED_BRANCH)


class _Round(NamedTuple):
    """A reset of all envs, and how many episodes each then plays."""

    seeds: list[int]
    shares: list[int]


class EvalPlayer:
    """Plays the same episodes on any number of envs.

    Episodes are cut at `limit`. Unless the user has set it, it rises past every episode that is seen to end. Once one
    does not, it stays until `reconsider_limit` finds that it is time to look again.
    """

    def __init__(self, experiment: Experiment, envs: Envs, cut_at: int = 0) -> None:
        """`cut_at` is where the run's evals have cut episodes before, if they have."""
        self.limit = experiment.eval_max_episode_steps or max(_LEAST_LIMIT, envs.declared_limit, cut_at)
        self._is_fixed = bool(experiment.eval_max_episode_steps or cut_at >= self.limit)
        # How far an episode is always followed. Training itself cannot finish a longer one.
        self._longest = min(_FOLLOWED_STEPS, (experiment.max_env_steps or math.inf) / experiment.num_envs)
        self._follow_at = time.monotonic() + _REST * _FOLLOWING_SECONDS
        self._experiment, self._envs = experiment, envs
        # Whether an episode without a key of `info` counts as 0. One eval may never see a key that the last one did.
        self._info_is_zero = {key: True for key in experiment.info_metrics if key in SUCCESS_KEYS}
        self._driver: Driver | None = None

    @property
    def env_steps(self) -> int:
        """Since it was made. Any thread may ask."""
        return self._driver.env_steps if self._driver else 0

    @property
    def may_replay(self) -> bool:
        """Whether `play` is likely to take steps of episodes that it does not return."""
        return not (self._is_fixed or self._envs.declared_limit)

    def reconsider_limit(self, final: bool) -> None:
        """Lets the next `play` follow an episode again, if it is time to. Better weights may now reach its end."""
        is_due = time.monotonic() > self._follow_at or (final and self._longest > self.limit)
        if is_due and not self._experiment.eval_max_episode_steps:
            self._is_fixed = False

    def play(self, seats: Sequence[Seat], until: Callable[[], Any] | None = None, fresh: bool = False) -> list[Episode]:
        """Returns the episodes stream by stream."""
        episodes = self._play_streams(eval_seeds(self._experiment, fresh), seats, until)
        self._info_is_zero = merged_info_is_zero(episodes, self._info_is_zero)
        return [dataclasses.replace(episode, info_is_zero=self._info_is_zero) for episode in episodes]

    def _play_streams(self, seeds: list[int], seats: Sequence[Seat], until: Callable[[], Any] | None) -> list[Episode]:
        """After a cut, a stream goes on from a new seed."""
        size, total = self._envs.size, self._experiment.eval_episodes
        left = [len(range(stream, total, len(seeds))) for stream in range(len(seeds))]
        played: list[list[Episode]] = [[] for _ in seeds]
        while streams := [stream for stream, count in enumerate(left) if count][:size]:
            idle = [(streams[0] + env) % len(seeds) for env in range(len(streams), size)]
            round_ = _Round(
                [seeds[stream] for stream in streams + idle], [left[one] for one in streams] + [0] * len(idle)
            )
            episodes = self._play_whole(round_, seats, until)
            for env, episode in episodes:
                stream = streams[env]
                played[stream].append(episode)
                left[stream] -= 1
                if episode.is_cut:
                    (seeds[stream],) = draw_seeds(1, seeds[stream])
            if not episodes:  # `until` holds.
                break
        return list(itertools.chain(*played))

    def _play_whole(
        self, round_: _Round, seats: Sequence[Seat], until: Callable[[], Any] | None
    ) -> list[tuple[int, Episode]]:
        """Plays a round, and again with a higher limit if an episode that was cut turns out to end."""
        while True:
            episodes = self._run(self._envs, round_, seats, self.limit, until)
            cut = next((env for env, episode in episodes if episode.is_cut), None)
            if cut is None or self._is_fixed:
                return episodes
            began = time.monotonic()
            length = self._follow(round_, cut, sum(env == cut for env, _ in episodes), seats, until)
            if length is None:
                self._is_fixed, now = True, time.monotonic()
                self._follow_at = now + _REST * (now - began)
                return episodes
            self.limit = 2 * max(length, self.limit)

    def _follow(
        self, round_: _Round, env: int, count: int, seats: Sequence[Seat], until: Callable[[], Any] | None
    ) -> int | None:
        """Plays one env's first `count` episodes again. Returns the last one's length, or None if it does not end."""
        experiment, began = self._experiment, time.monotonic()
        alone = None if self._envs.is_async else self._envs.first(1)
        shares = [count * (other == env) for other in range(self._envs.size)]
        round_ = _Round([round_.seeds[env]], [count]) if alone else _Round(round_.seeds, shares)
        last_step = self.env_steps + self._longest * len(round_.seeds)

        def gives_up() -> Any:
            seconds = time.monotonic() - began
            is_enough = self.env_steps > last_step or seconds > (experiment.max_seconds or math.inf) / 2
            return (is_enough and seconds > _FOLLOWING_SECONDS) or (until and until())

        unobserved = [dataclasses.replace(seat, observers=()) for seat in seats]
        limit = max(_FOLLOWED_CHEAP_STEPS, 2 * self.limit)
        episodes = [episode for _, episode in self._run(alone or self._envs, round_, unobserved, limit, gives_up)]
        return episodes[-1].length if len(episodes) == count and not episodes[-1].is_cut else None

    def _run(
        self, envs: Envs, round_: _Round, seats: Sequence[Seat], limit: int, until: Callable[[], Any] | None
    ) -> list[tuple[int, Episode]]:
        driver = Driver(envs, seats, round_.seeds, self._experiment.info_reductions)
        driver.env_steps, driver.limit, self._driver = self.env_steps, limit, driver
        episodes = driver.run_shares(round_.shares, until=until)
        driver.end_episodes()
        return episodes


def greedy_seats(
    run_spec: RunSpec,
    lineup: Lineup,
    players: Mapping[str, Publication | Checkpoint],
    traced: dict[str, Actor] | None = None,
) -> list[Seat]:
    """`traced` keeps the actors that TensorFlow runs from one call to the next."""
    seats = []
    for name, agents in agents_by_policy(lineup).items():
        policy = run_spec.policies[name].policy
        actor = (traced or {}).get(name) or Actor(policy, True, run_spec.experiment.seed, any_batch=True)
        if traced is not None and policy.needs_tensorflow:
            traced[name] = actor
        clock = players[name].clock
        actor.load(players[name].weights, clock.version, clock.generation)
        seats.append(Seat(actor, agents))
    return seats
