"""Plans, and a learner's policies on a real server in this process."""

import contextlib
import threading

import numpy as np

from distrl.replay import server
from distrl.replay.connection import Connection
from distrl.replay.readers import Batch
from distrl.runtime.bindings import own_gin_state
from distrl.runtime.config import make_plan, read_config

SMALL_PPO = (
    "Experiment.algorithm = @PPO()",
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


def plan_of(env, *bindings):
    with own_gin_state():
        return make_plan(read_config([], [*SMALL_PPO, f"Experiment.env = 'tests.{env}'", *bindings]))


@contextlib.contextmanager
def serving(plan, folder):
    """Yields a function that connects a trained policy."""
    port, trained = server.claim_port(), plan.trained
    replays, sizes = (
        {n: own.replay for n, own in trained.items()},
        {n: own.layout.item_bytes for n, own in trained.items()},
    )
    frozen = [name for name in plan.policies if name not in trained]
    with (
        server.serve(replays, sizes, port, True, folder / "scratch", None, frozen, plan.members),
        contextlib.closing(Connection(f"127.0.0.1:{port}")) as connection,
    ):

        def connect(trainee):
            trainee.connect([connection], threading.Event(), 0)
            trainee.reader.close()  # Tests hand it its batches.
            trainee.greet_server()
            return trainee

        yield connect


def batch_for(trainee, items, **stamps):
    stamps = {"generation": trainee.clock.generation, "version": trainee.clock.version} | stamps
    info = items.policy_info | {name: np.full(items.step_type.shape, x, np.int32) for name, x in stamps.items()}
    return Batch(items._replace(policy_info=info), np.zeros(0), [], np.zeros(0))


def trained_part(weights):
    return {name: array for name, array in weights.items() if name.startswith(("actor/", "critic/"))}
