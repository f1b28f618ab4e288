"""RSL-RL's PPO, on the robots that cost nothing."""

import contextlib

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks import free_envs
from benchmarks.peers.workloads import THROUGHPUT, Job, Meter, OnPolicy


class Robots(VecEnv):
    """Gives the env's arrays as tensors, without a copy."""

    def __init__(self, count: int) -> None:
        self._env = free_envs.robots(count)
        self.num_envs, self.device, self.cfg = count, "cpu", {}
        (self.num_actions,) = self._env.single_action_space.shape
        self.max_episode_length = free_envs.EPISODE_STEPS
        self._observation = self._env.reset()[0]

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": torch.from_numpy(self._observation)}, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple:
        self._observation, reward, _, truncated, _ = self._env.step(actions)
        ended = torch.from_numpy(truncated)
        return self.get_observations(), torch.from_numpy(reward), ended, {"time_outs": ended}


def configuration(work: OnPolicy, settings: dict) -> dict:
    network = {"class_name": "MLPModel", "hidden_dims": work.hidden_sizes, "activation": "relu"}
    return {
        "num_steps_per_env": work.batch_size // work.num_envs,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": work.epochs,
            "num_mini_batches": work.minibatches,
            "learning_rate": work.learning_rate,
            "clip_param": work.clip_range,
            "entropy_coef": work.entropy_weight,
            "schedule": "fixed",
            "use_clipped_value_loss": False,
            "use_mixed_precision": settings["mixed"],
        },
    }


def main() -> None:
    job = Job.from_command_line()
    work, meter = THROUGHPUT[job.workload], Meter(job.seconds)
    torch.manual_seed(job.seed)
    torch.set_num_threads(job.settings["threads"])
    runner = OnPolicyRunner(Robots(work.num_envs), configuration(work, job.settings))

    def after_update(_runner: OnPolicyRunner, iteration: int, *_: dict) -> None:
        meter.mark((iteration + 1) * work.batch_size)
        if meter.done:
            raise StopIteration

    runner.iteration_callbacks.append(after_update)
    with contextlib.suppress(StopIteration):
        runner.learn(10**9)
    job.report(meter.rate, "rsl-rl-lib", "torch")


if __name__ == "__main__":
    main()
