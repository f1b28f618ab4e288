"""PufferLib's trainer, on gymnasium's NumPy CartPole.

Its advantage kernel needs CUDA, so a stand-in that costs nothing takes its place. It is timed, and learns nothing.
"""

import itertools

import gymnasium
import numpy as np
import torch
from pufferlib import pufferl

from benchmarks.peers.workloads import THROUGHPUT, Job, Meter, OnPolicy


class Envs:
    """What the trainer asks of a vector env."""

    def __init__(self, work: OnPolicy) -> None:
        self._env = gymnasium.make_vec(work.env, work.num_envs, vectorization_mode="vector_entry_point")
        self.single_observation_space = self._env.single_observation_space
        self.single_action_space = self._env.single_action_space
        self.num_agents = work.num_envs
        self._ids, self._all = np.arange(work.num_envs), np.ones(work.num_envs, bool)

    def async_reset(self, seed: int) -> None:
        self._result = (self._env.reset(seed=seed)[0], np.zeros(self.num_agents, np.float32), ~self._all, ~self._all)

    def send(self, actions: np.ndarray) -> None:
        self._result = self._env.step(actions)[:4]

    def recv(self) -> tuple:
        return *self._result, None, [], self._ids, self._all


class Policy(torch.nn.Module):
    """An actor and a critic that share nothing, as distrl's."""

    def __init__(self, envs: Envs, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        sizes = (*envs.single_observation_space.shape, *hidden_sizes)

        def network(outputs: int) -> torch.nn.Module:
            hidden = [x for pair in itertools.pairwise(sizes) for x in (torch.nn.Linear(*pair), torch.nn.Tanh())]
            return torch.nn.Sequential(*hidden, torch.nn.Linear(sizes[-1], outputs))

        self.actor, self.critic = network(int(envs.single_action_space.n)), network(1)

    def forward(self, observation: torch.Tensor, state: dict) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor(observation), self.critic(observation)

    forward_eval = forward


def configuration(work: OnPolicy, job: Job) -> dict:
    minibatch = work.batch_size // work.minibatches
    return {
        "env": work.env,
        "seed": job.seed,
        "device": "cpu",
        "data_dir": job.folder,
        "total_timesteps": 10**12,
        "checkpoint_interval": 10**9,
        "batch_size": work.batch_size,
        "bptt_horizon": "auto",
        "minibatch_size": minibatch,
        "max_minibatch_size": minibatch,
        "update_epochs": work.epochs,
        "optimizer": "adam",
        "learning_rate": work.learning_rate,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_eps": 1e-5,
        "max_grad_norm": 0.5,
        "gamma": work.gamma,
        "gae_lambda": work.gae_lambda,
        "clip_coef": work.clip_range,
        "ent_coef": work.entropy_weight,
        "vf_coef": 0.5,
        "vf_clip_coef": 0.2,
        "vtrace_rho_clip": 1.0,
        "vtrace_c_clip": 1.0,
        "prio_alpha": 0.0,
        "prio_beta0": 1.0,
        "precision": "float32",
        **dict.fromkeys(("compile", "torch_deterministic", "cpu_offload", "use_rnn", "anneal_lr"), False),
    }


def main() -> None:
    job = Job.from_command_line()
    work, meter = THROUGHPUT[job.workload], Meter(job.seconds)
    torch.manual_seed(job.seed)
    torch.set_num_threads(job.settings["threads"])
    pufferl.compute_puff_advantage = lambda values, rewards, *_: rewards
    pufferl.PuffeRL.print_dashboard = lambda *_, **__: None
    envs = Envs(work)
    trainer = pufferl.PuffeRL(configuration(work, job), envs, Policy(envs, work.hidden_sizes))
    try:
        while not meter.done:
            trainer.evaluate()
            trainer.train()
            meter.mark(trainer.global_step)
    finally:
        trainer.utilization.stop()
    job.report(meter.rate, "pufferlib-core", "torch")


if __name__ == "__main__":
    main()
