"""Stable-Baselines3 and SBX, which share an interface."""

import functools
import importlib
import time

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize

from benchmarks.peers import workloads
from benchmarks.peers.workloads import GOALS, THROUGHPUT, Job, Meter, OffPolicy, OnPolicy
from benchmarks.sleepy import Sleepy

FOREVER = 10**9
MODULES = {"sb3": "stable_baselines3", "sbx": "sbx"}
PACKAGES = {"sb3": ("stable-baselines3", "torch"), "sbx": ("sbx-rl", "stable-baselines3", "jax", "flax")}


class Measure(BaseCallback):
    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self._meter = meter

    def _on_rollout_start(self) -> None:
        if self.model._n_updates:
            self._meter.mark(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return not self._meter.done


class Solve(BaseCallback):
    """Stops at the goal or at the time limit. Evals count, as they do for distrl."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._goal = job, GOALS[job.workload]
        self._next_eval, self._envs = self._goal.eval_period, vector_env(self._goal.env, workloads.EVAL_EPISODES)
        self.solved_after: float | None = None

    def _on_step(self) -> bool:
        if self.num_timesteps >= self._next_eval:
            self._next_eval += self._goal.eval_period
            if self._mean_return() >= self._goal.mean_return:
                self.solved_after = time.time() - self._job.launched
        return self.solved_after is None and time.time() < self._job.launched + self._job.seconds

    def _mean_return(self) -> float:
        envs = self._envs
        envs.seed(self._job.seed + self.num_timesteps)
        if trained := self.model.get_vec_normalize_env():
            envs = VecNormalize(envs, training=False, norm_reward=False)
            envs.obs_rms = trained.obs_rms
        return evaluate_policy(self.model, envs, workloads.EVAL_EPISODES, deterministic=True, warn=False)[0]


def vector_env(env_id: str, count: int, subprocesses: bool = False) -> VecEnv:
    makers = [functools.partial(workloads.make_env, env_id)] * count
    return SubprocVecEnv(makers, start_method="fork") if subprocesses else DummyVecEnv(makers)


def ppo_arguments(work: OnPolicy) -> dict:
    return {
        "policy": "CnnPolicy" if work.env == workloads.PONG else "MlpPolicy",
        "n_steps": work.batch_size // work.num_envs,
        "batch_size": work.batch_size // work.minibatches,
        "n_epochs": work.epochs,
        "clip_range": work.clip_range,
        "ent_coef": work.entropy_weight,
        "gamma": work.gamma,
        "gae_lambda": work.gae_lambda,
    }


def replay_arguments(work: OffPolicy, train_freq: int) -> dict:
    return {
        "policy": "MlpPolicy",
        "batch_size": work.batch_size,
        "buffer_size": work.capacity,
        "learning_starts": work.warmup_steps,
        "train_freq": train_freq,
        "gradient_steps": round(train_freq * work.num_envs * work.updates_per_step),
    }


def model_for(job: Job, library, work: OnPolicy | OffPolicy, envs: VecEnv, learning_rate):
    settings, network = job.settings, {"net_arch": list(work.hidden_sizes)}
    if isinstance(work, OnPolicy):
        algorithm, arguments = library.PPO, ppo_arguments(work)
    else:
        algorithm = library.DQN if job.workload == "dqn" else library.SAC
        arguments = replay_arguments(work, settings["train_freq"])
    if job.workload == "dqn":
        arguments["target_update_interval"] = workloads.DQN_TARGET_PERIOD
        arguments["exploration_fraction"] = workloads.DQN_EXPLORATION_STEPS / FOREVER
    if settings.get("fused_adam"):
        # Given any arguments, PPO's Adam loses its usual epsilon.
        network["optimizer_kwargs"] = {"fused": True, "eps": 1e-5 if isinstance(work, OnPolicy) else 1e-8}
    model = algorithm(env=envs, learning_rate=learning_rate, policy_kwargs=network, seed=job.seed, **arguments)
    if settings.get("channels_last"):
        model.policy.to(memory_format=torch.channels_last)
    if settings.get("autocast"):
        # Without the cache, which would keep the weights as they were before the first minibatch.
        model.train = torch.autocast("cpu", torch.bfloat16, cache_enabled=False)(model.train)
    return model


def measure(job: Job, library) -> None:
    work, meter = THROUGHPUT[job.workload], Meter(job.seconds)
    envs = vector_env(work.env, work.num_envs, job.settings.get("subprocesses", False))
    model_for(job, library, work, envs, work.learning_rate).learn(FOREVER, Measure(meter), log_interval=None)
    envs.close()
    job.report(meter.rate, *PACKAGES[job.peer])


def solve(job: Job, library) -> None:
    work, steps = workloads.TO_SOLVE.get(job.workload), FOREVER
    if not work:  # As untuned as `ppo.gin`: the defaults, and their steps in a batch.
        count = job.settings["envs"]
        envs = SubprocVecEnv([Sleepy] * count, start_method="fork")
        model = library.PPO("MlpPolicy", envs, n_steps=2048 // count, seed=job.seed)
    elif isinstance(work, OnPolicy):
        envs, steps = VecNormalize(vector_env(work.env, work.num_envs), gamma=work.gamma), workloads.ANNEALING_STEPS
        model = model_for(job, library, work, envs, lambda left: left * work.learning_rate)
    else:
        model = model_for(job, library, work, vector_env(work.env, work.num_envs), work.learning_rate)
    callback, start_up = Solve(job), time.time() - job.launched
    model.learn(steps, callback, log_interval=None)
    job.report(callback.solved_after, *PACKAGES[job.peer], env_steps=model.num_timesteps, start_up=start_up)


def main() -> None:
    job = Job.from_command_line()
    torch.set_num_threads(job.settings.get("threads", 1))
    torch.distributions.Distribution.set_default_validate_args(False)
    (solve if job.workload in GOALS else measure)(job, importlib.import_module(MODULES[job.peer]))


if __name__ == "__main__":
    main()
