"""Stable-Baselines3 and SBX, which share an interface."""

import functools
import importlib
import time

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from benchmarks.peers import workloads
from benchmarks.peers.workloads import GOALS, THROUGHPUT, Job, Meter, OffPolicy, OnPolicy
from benchmarks.sleepy import Sleepy

FOREVER = 10**9
MODULES = {"sb3": "stable_baselines3", "sbx": "sbx"}
PACKAGES = {"sb3": ("stable-baselines3", "torch"), "sbx": ("sbx-rl", "stable-baselines3", "jax", "flax")}
# Algorithm, envs and arguments, from hyperparams/ppo.yml and hyperparams/sac.yml of RL Baselines3 Zoo at 22e3ff2
# (github.com/DLR-RM/rl-baselines3-zoo). Their schedules are constant, so the length of the run changes nothing.
ZOO = {
    "lunarlander": (
        "PPO",
        16,
        {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01},
    ),
    "pendulum": ("SAC", 1, {"learning_rate": 1e-3}),
}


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
    """Stops at the goal or at the time limit. The clock stands still during evals."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._goal = job, GOALS[job.workload]
        self._next_eval, self._excused = self._goal.eval_period, 0.0
        self.solved_after: float | None = None

    def _on_step(self) -> bool:
        now = time.time()
        if (charged := now - self._job.launched - self._excused) > self._job.seconds:
            return False
        if self.num_timesteps >= self._next_eval:
            self._next_eval += self._goal.eval_period
            envs = vector_env(self._goal.env, workloads.EVAL_EPISODES)
            envs.seed(self._job.seed + self.num_timesteps)
            mean_return, _ = evaluate_policy(self.model, envs, workloads.EVAL_EPISODES, deterministic=True, warn=False)
            self._excused += time.time() - now
            if mean_return >= self._goal.mean_return:
                self.solved_after = charged
        return self.solved_after is None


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


def measure(job: Job, library) -> None:
    work, settings = THROUGHPUT[job.workload], job.settings
    envs = vector_env(work.env, work.num_envs, settings.get("subprocesses", False))
    network = {"net_arch": list(work.hidden_sizes)}
    if isinstance(work, OnPolicy):
        algorithm, arguments = library.PPO, ppo_arguments(work)
    else:
        algorithm, arguments = getattr(library, job.workload.upper()), replay_arguments(work, settings["train_freq"])
    if job.workload == "dqn":
        arguments["target_update_interval"] = workloads.DQN_TARGET_PERIOD
        arguments["exploration_fraction"] = workloads.DQN_EXPLORATION_STEPS / FOREVER
    if settings.get("fused_adam"):
        network["optimizer_kwargs"] = {"fused": True}
    model = algorithm(env=envs, learning_rate=work.learning_rate, policy_kwargs=network, seed=job.seed, **arguments)
    if settings.get("channels_last"):
        model.policy.to(memory_format=torch.channels_last)
    meter = Meter(job.seconds)
    model.learn(FOREVER, Measure(meter), log_interval=None)
    envs.close()
    job.report(meter.rate, *PACKAGES[job.peer])


def solve(job: Job, library) -> None:
    if count := job.settings.get("envs"):  # As untuned as `ppo.gin`: the defaults, and their steps in a batch.
        name, arguments = "PPO", {"n_steps": 2048 // count}
        envs = SubprocVecEnv([Sleepy] * count, start_method="fork")
    else:
        name, count, arguments = ZOO[job.workload]
        envs = vector_env(GOALS[job.workload].env, count)
    if job.settings.get("fused_adam"):
        # Given any arguments, PPO's Adam loses its usual epsilon.
        adam = {"fused": True, "eps": 1e-5 if name == "PPO" else 1e-8}
        arguments = arguments | {"policy_kwargs": {"optimizer_kwargs": adam}}
    if train_freq := job.settings.get("train_freq"):
        arguments = arguments | {"train_freq": train_freq, "gradient_steps": train_freq}
    model, callback = getattr(library, name)("MlpPolicy", envs, seed=job.seed, **arguments), Solve(job)
    start_up = time.time() - job.launched
    model.learn(FOREVER, callback, log_interval=None)
    job.report(callback.solved_after, *PACKAGES[job.peer], env_steps=model.num_timesteps, start_up=start_up)


def main() -> None:
    job = Job.from_command_line()
    torch.set_num_threads(job.settings.get("threads", 1))
    torch.distributions.Distribution.set_default_validate_args(False)
    (solve if job.workload in GOALS else measure)(job, importlib.import_module(MODULES[job.peer]))


if __name__ == "__main__":
    main()
