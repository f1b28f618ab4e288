"""Sample Factory's APPO."""

from sample_factory.algo.runners.runner import Runner
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.peers.workloads import PONG, THROUGHPUT, Job, Meter, make_env


def env_by_workload(name: str, *_):
    return make_env(THROUGHPUT[name].env)


def command_line(job: Job) -> list[str]:
    work = THROUGHPUT[job.workload]
    flags = {
        "env": job.workload,
        "train_dir": job.folder,
        "device": "cpu",
        "seed": job.seed,
        "num_envs_per_worker": work.num_envs // job.settings["num_workers"],
        "rollout": work.batch_size // work.num_envs,
        "batch_size": work.batch_size // work.minibatches,
        "num_batches_per_epoch": work.minibatches,
        "num_epochs": work.epochs,
        "learning_rate": work.learning_rate,
        "ppo_clip_ratio": work.clip_range,
        "exploration_loss_coeff": work.entropy_weight,
        "use_rnn": False,
        "recurrence": 1,
        "normalize_input": False,
        "decorrelate_envs_on_one_worker": False,
        "set_workers_cpu_affinity": False,
        "log_to_file": False,
    }
    if work.env == PONG:
        network = ["--encoder_conv_architecture=convnet_atari", "--nonlinearity=relu", "--obs_scale=255"]
    else:
        network = ["--nonlinearity=tanh", "--actor_critic_share_weights=False", "--encoder_mlp_layers"]
        network += map(str, work.hidden_sizes)
    tuned = {name: value for name, value in job.settings.items() if name != "environment"}
    return [*(f"--{name}={value}" for name, value in (flags | tuned).items()), *network]


def main() -> None:
    job = Job.from_command_line()
    register_env(job.workload, env_by_workload)
    arguments, meter = command_line(job), Meter(job.seconds)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))

    def on_update(runner: Runner, message: dict, _policy: int) -> None:
        meter.mark(message[LEARNER_ENV_STEPS])
        if meter.done:
            runner.cfg.train_for_env_steps = 0

    # register_policy_msg_handler stores a bare function where the runner expects a list.
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(on_update)
    runner.init()
    runner.run()
    job.report(meter.rate, "sample-factory", "torch")


if __name__ == "__main__":
    main()
