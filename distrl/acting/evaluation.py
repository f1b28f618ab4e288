"""What eval, its videos and `distrl play` share, so that they all play the same episodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distrl.acting.driver import BaseDriver, Seat, draw_seeds
from distrl.acting.episodes import Episode
from distrl.acting.paced_driver import driver_for
from distrl.config.run_spec import RunSpec
from distrl.core.experiment import Experiment
from distrl.envs.paced import AnyEnvs
from distrl.envs.places import eval_streams
from distrl.networks.actor import Actor
from distrl.population.lineups import Lineup, agents_by_policy
from distrl.replay.messages import Publication
from distrl.saving.checkpoints import Checkpoint

_SEED_BRANCH, _FRESH_SEED_BRANCH = 2, 4


def eval_seeds(experiment: Experiment, fresh: bool = False) -> list[int]:
    """One for each stream of episodes. Every eval has the same, so that two results differ by their weights alone.

    Nothing is chosen by the `fresh` ones, so luck on them cannot have picked the weights.
    """
    return draw_seeds(eval_streams(experiment), experiment.seed, _FRESH_SEED_BRANCH if fresh else _SEED_BRANCH)


class EvalPlayer:
    """Plays the same episodes on any number of envs."""

    def __init__(self, experiment: Experiment, envs: AnyEnvs) -> None:
        self._experiment, self._envs = experiment, envs
        self._driver: BaseDriver | None = None

    @property
    def env_steps(self) -> int:
        """Since it was made. Any thread may ask."""
        return self._driver.env_steps if self._driver else 0

    def play(self, seats: Sequence[Seat], until: Callable[[], Any] | None = None, fresh: bool = False) -> list[Episode]:
        """Returns the episodes stream by stream."""
        seeds, size, total = eval_seeds(self._experiment, fresh), self._envs.size, self._experiment.eval_episodes
        episodes = []
        for first in range(0, len(seeds), size):
            streams = range(first, first + size)
            shares = [len(range(stream, total, len(seeds))) if stream < len(seeds) else 0 for stream in streams]
            turn = [seeds[stream % len(seeds)] for stream in streams]
            driver = driver_for(self._envs, seats, turn, self._experiment.info_reductions)
            driver.env_steps, self._driver = self.env_steps, driver
            episodes += [episode for _, episode in sorted(driver.run_shares(shares, until=until), key=lambda x: x[0])]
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
