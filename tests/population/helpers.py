"""Run specs, and a learner's policies on a real server in this process."""

import contextlib
import threading

import numpy as np

from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.replay.readers import Batch
from distrl.roles.train.diagnostics import TrainLog
from distrl.roles.train.population import Member
from distrl.roles.train.trainer import Trainer
from tests.ports import serving_tables

SMALL_PPO = (
    "Experiment.algorithm = @PPO()",
    "PPO.anneal = []",
    "PPO.normalize_observations = 'off'",
    "Experiment.num_envs = 4",
    "Experiment.eval_episodes = 4",
    "PPO.hidden_sizes = [16]",
    "PPO.batch_size = 64",
    "PPO.sequence_length = 8",
    "PPO.epochs = 2",
    "PPO.minibatches = 2",
    "PPO.gamma = 0.0",
    "PPO.learning_rate = 0.01",
)


def spec_of(env, *bindings):
    with own_gin_state():
        return make_run_spec(read_config([], [*SMALL_PPO, f"Experiment.env = 'tests.{env}'", *bindings]))


@contextlib.contextmanager
def serving(run_spec, folder):
    """Yields a function that takes a `PolicyState`, and returns its `Trainer` or `Member`."""
    replays = {name: spec.replay for name, spec in run_spec.trained.items()}
    with serving_tables(
        replays, {}, folder / "scratch", frozen=run_spec.frozen, members=run_spec.members
    ) as connection:

        def start(state):
            state.begin_generation(0)
            kind = Member if state.name in run_spec.members else Trainer
            trainer = kind(state, TrainLog(state, None, None), [connection], threading.Event())
            trainer.batches.reader.close()  # Tests hand it its batches.
            trainer.on_new_server()
            return trainer

        yield start


def batch_for(member, items):
    clock = member.state.clock
    stamps = {"generation": clock.generation, "version": clock.version}
    info = items.policy_info | {name: np.full(items.step_type.shape, x, np.int32) for name, x in stamps.items()}
    return Batch(items._replace(policy_info=info), np.zeros(0), [], np.zeros(0))


def trained_part(weights):
    return {name: array for name, array in weights.items() if name.startswith(("actor/", "critic/"))}
