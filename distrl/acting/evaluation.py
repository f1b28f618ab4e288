"""What eval, its videos and `distrl play` share, so that they all play the same episodes."""

from collections.abc import Mapping

from distrl.acting.driver import Seat, draw_seeds
from distrl.config.run_spec import RunSpec
from distrl.core.experiment import Experiment
from distrl.networks.actor import Actor
from distrl.population.lineups import Lineup, agents_by_policy
from distrl.replay.messages import Publication
from distrl.saving.checkpoints import Checkpoint

_SEED_BRANCH = 2


def eval_seeds(experiment: Experiment) -> list[int]:
    """One for each of eval's envs. Every eval has the same, so that two results differ by their weights alone."""
    return draw_seeds(min(experiment.eval_episodes, max(experiment.num_envs, 10)), experiment.seed, _SEED_BRANCH)


def greedy_seats(run_spec: RunSpec, lineup: Lineup, players: Mapping[str, Publication | Checkpoint]) -> list[Seat]:
    seats = []
    for name, agents in agents_by_policy(lineup).items():
        actor = Actor(run_spec.policies[name].policy, greedy=True, seed=run_spec.experiment.seed)
        clock = players[name].clock
        actor.load(players[name].weights, clock.version, clock.generation)
        seats.append(Seat(actor, agents))
    return seats
