"""Stock TF-Agents: an Actor and a Learner that take turns over a Reverb server, as its own examples do."""

import itertools
import os

import gymnasium
import numpy as np
import reverb
import tensorflow as tf
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.dqn.dqn_agent import DqnAgent
from tf_agents.agents.ppo.ppo_clip_agent import PPOClipAgent
from tf_agents.agents.sac.sac_agent import SacAgent
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.environments.batched_py_environment import BatchedPyEnvironment
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.q_network import QNetwork
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.replay_buffers.reverb_replay_buffer import ReverbReplayBuffer
from tf_agents.replay_buffers.reverb_utils import ReverbAddTrajectoryObserver, ReverbTrajectorySequenceObserver
from tf_agents.specs import BoundedArraySpec
from tf_agents.train.actor import Actor
from tf_agents.train.learner import Learner
from tf_agents.train.ppo_learner import PPOLearner
from tf_agents.train.utils import spec_utils, train_utils
from tf_agents.trajectories import time_step
from tf_agents.utils import nest_utils

from benchmarks.peers import workloads
from benchmarks.peers.workloads import THROUGHPUT, Job, Meter, OffPolicy, OnPolicy

TABLE = "experience"
QUIET = {"summary_interval": 0, "checkpoint_interval": 10**9}


def spec_of(space: gymnasium.Space) -> BoundedArraySpec:
    if isinstance(space, gymnasium.spaces.Discrete):
        return BoundedArraySpec((), np.int64, 0, space.n - 1)
    return BoundedArraySpec(space.shape, space.dtype, space.low, space.high)


class GymnasiumEnv(PyEnvironment):
    """TF-Agents wraps only the old gym."""

    def __init__(self, env_id: str) -> None:
        super().__init__(handle_auto_reset=True)
        self._env = workloads.make_env(env_id)

    def observation_spec(self) -> BoundedArraySpec:
        return spec_of(self._env.observation_space)

    def action_spec(self) -> BoundedArraySpec:
        return spec_of(self._env.action_space)

    def _reset(self) -> time_step.TimeStep:
        return time_step.restart(self._env.reset()[0])

    def _step(self, action: np.ndarray) -> time_step.TimeStep:
        observation, reward, terminated, truncated, _ = self._env.step(action)
        make = time_step.termination if terminated else time_step.truncation if truncated else time_step.transition
        return make(observation, np.float32(reward))


class BatchPolicy(PyTFEagerPolicy):
    """Given a batch, the stock policy returns tensors, which are slow to unstack and which gymnasium refuses."""

    def _action(self, *arguments, **keywords):
        return tf.nest.map_structure(np.asarray, super()._action(*arguments, **keywords))


def ppo_agent(work: OnPolicy, observation, action, step, **common) -> PPOClipAgent:
    layers = {"fc_layer_params": work.hidden_sizes, "activation_fn": tf.nn.tanh}
    return PPOClipAgent(
        step,
        action,
        tf.keras.optimizers.legacy.Adam(work.learning_rate),
        ActorDistributionNetwork(observation, action, **layers),
        ValueNetwork(observation, **layers),
        importance_ratio_clipping=work.clip_range,
        use_gae=True,
        use_td_lambda_return=True,
        gradient_clipping=0.5,
        normalize_observations=False,
        normalize_rewards=False,
        # PPOLearner does these three itself.
        num_epochs=1,
        compute_value_and_advantage_in_train=False,
        update_normalizers_in_train=False,
        **common,
    )


def dqn_agent(work: OffPolicy, observation, action, step, **common) -> DqnAgent:
    network = QNetwork(observation, action, fc_layer_params=work.hidden_sizes)
    period = round(workloads.DQN_TARGET_PERIOD * work.updates_per_step)
    optimizer = tf.keras.optimizers.legacy.Adam(work.learning_rate)
    return DqnAgent(step, action, network, optimizer, target_update_period=period, gamma=0.99, **common)


def sac_agent(work: OffPolicy, observation, action, step, **common) -> SacAgent:
    actor = ActorDistributionNetwork(
        observation, action, fc_layer_params=work.hidden_sizes, continuous_projection_net=TanhNormalProjectionNetwork
    )
    critic = CriticNetwork((observation, action), joint_fc_layer_params=work.hidden_sizes)
    optimizers = [tf.keras.optimizers.legacy.Adam(work.learning_rate) for _ in range(3)]
    return SacAgent(step, action, critic, actor, *optimizers, target_update_tau=0.005, gamma=0.99, **common)


AGENTS = {"ppo": ppo_agent, "dqn": dqn_agent, "sac": sac_agent}


class Pipeline:
    """An actor that writes windows of `length` steps, `stride` apart, and the buffer that reads them."""

    def __init__(self, job: Job, observer: type, length: int, stride: int, **table) -> None:
        work = THROUGHPUT[job.workload]
        envs = BatchedPyEnvironment([GymnasiumEnv(work.env) for _ in range(work.num_envs)], multithreading=False)
        self.train_step = train_utils.create_train_step()
        self.agent = AGENTS[job.workload](work, *spec_utils.get_tensor_specs(envs), train_step_counter=self.train_step)
        self.agent.initialize()
        limiter = reverb.rate_limiters.MinSize(1)
        self._server = reverb.Server(
            [reverb.Table(TABLE, remover=reverb.selectors.Fifo(), rate_limiter=limiter, **table)]
        )
        self.buffer = ReverbReplayBuffer(self.agent.collect_data_spec, TABLE, length, local_server=self._server)
        # No stock observer takes a batch of envs.
        self._observers = [observer(self.buffer.py_client, TABLE, length, stride) for _ in range(work.num_envs)]
        policy = BatchPolicy(self.agent.collect_policy, use_tf_function=True, batch_time_steps=False)
        self._actor = Actor(envs, policy, self.train_step, steps_per_run=1, observers=[self._write])
        self._rows = 0

    def _write(self, trajectories) -> None:
        self._rows += 1
        for observer, trajectory in zip(self._observers, nest_utils.unstack_nested_arrays(trajectories), strict=True):
            observer(trajectory)

    def collect(self, rows: int) -> None:
        """The row that joins two episodes is no env step, but counts as one here, in TF-Agents' favour."""
        goal = self._rows + rows
        while self._rows < goal:
            self._actor.run()
        for observer in self._observers:
            observer.flush()


def on_policy_rounds(job: Job, work: OnPolicy):
    length = work.batch_size // work.num_envs
    queue = {"sampler": reverb.selectors.Fifo(), "max_size": work.num_envs, "max_times_sampled": 1}
    pipeline = Pipeline(job, ReverbTrajectorySequenceObserver, length, length, **queue)
    agent, outer = pipeline.agent, (work.num_envs, length)
    # PPOLearner reads each batch twice. Its example writes two tables for that; reading one into variables is cheaper.
    columns = [tf.Variable(tf.zeros((*outer, *s.shape), s.dtype)) for s in tf.nest.flatten(agent.collect_data_spec)]

    def read(_):
        batch = tf.nest.pack_sequence_as(agent.collect_data_spec, [column.read_value() for column in columns])
        return agent.preprocess_sequence(batch), ()

    def dataset() -> tf.data.Dataset:
        return tf.data.Dataset.range(1).map(read)

    sizes = {"minibatch_size": work.batch_size // work.minibatches, "shuffle_buffer_size": work.batch_size}
    learner = PPOLearner(job.folder, pipeline.train_step, agent, dataset, dataset, 1, work.epochs, **sizes, **QUIET)
    while True:
        pipeline.collect(length)
        items = [item.data for item in pipeline.buffer.py_client.sample(TABLE, work.num_envs, emit_timesteps=False)]
        for column, values in zip(columns, zip(*items, strict=True), strict=True):
            column.assign(np.stack(values))
        learner.run()
        yield work.batch_size


def off_policy_rounds(job: Job, work: OffPolicy):
    pipeline = Pipeline(
        job, ReverbAddTrajectoryObserver, 2, 1, sampler=reverb.selectors.Uniform(), max_size=work.capacity
    )
    pipeline.collect(work.warmup_steps // work.num_envs)

    def dataset() -> tf.data.Dataset:
        return pipeline.buffer.as_dataset(work.batch_size, num_steps=2).prefetch(4)

    learner = Learner(job.folder, pipeline.train_step, pipeline.agent, dataset, **QUIET)
    rows = job.settings["train_freq"]
    while True:
        pipeline.collect(rows)
        learner.run(round(rows * work.num_envs * work.updates_per_step))
        yield rows * work.num_envs


def main() -> None:
    job = Job.from_command_line()
    tf.config.threading.set_intra_op_parallelism_threads(job.settings["intra_op_threads"])
    tf.config.threading.set_inter_op_parallelism_threads(job.settings["inter_op_threads"])
    tf.keras.utils.set_random_seed(job.seed)
    work, meter = THROUGHPUT[job.workload], Meter(job.seconds)
    rounds = (on_policy_rounds if isinstance(work, OnPolicy) else off_policy_rounds)(job, work)
    for steps in itertools.accumulate(rounds):
        meter.mark(steps)
        if meter.done:
            job.report(meter.rate, "tf-agents", "dm-reverb", "tensorflow")
            # Reverb's writers and samplers can hang on their way out.
            os._exit(0)


if __name__ == "__main__":
    main()
