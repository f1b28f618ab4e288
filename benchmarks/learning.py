"""Trains presets on several seeds, and compares the median final return of 100 greedy episodes with a target."""

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from benchmarks.runs import run

ONLY_FINAL_EVAL = ("Experiment.eval_episodes=100", "Experiment.eval_period=1e9")
RANDOM = ("Experiment.algorithm=@Random()", "--steps=1000")
HIDDEN_VELOCITIES = ("Experiment.wrappers=[@SelectObservation]", "SelectObservation.indices=[0, 2]")
OWN = "--env=benchmarks.problem_envs:"
CURRICULUM = (
    "Experiment.env_parameters={'length': [(0, 1), (100_000, 12)]}",
    "Experiment.eval_env_arguments={'length': 12}",
    "PPO.entropy_weight=0.01",
)
NO_HINDSIGHT = ("DQN.hindsight=False", "Experiment.info_metrics=['is_success']")
INDEPENDENT = ("Experiment.wrappers=[]", "PPO.critic_only=[]")
MIXED = ("Runtime.precision='mixed'", "Runtime.xla=False")
FLOAT32 = ("Runtime.precision='float32'",)
CATCH = "--env=benchmarks.dreamer_envs:Catch"
DREAMER_RATIO = "Dreamer.updates_per_step=0.125"  # Half of the default, so that the runs take half as long.
ONE_CORE = ("--one_process", "Runtime.learner_threads=1", "Runtime.xla=True")
LARGE_DOORKEY = ("--env=MiniGrid-DoorKey-8x8-v0", "--steps=600000")
NO_LUCK = ("Experiment.wrappers=[@FilterObservation]", "FilterObservation.filter_keys=['cue']", "SAC.critic_only=[]")


class Goal:
    """With the flags of a `baseline`, that is run too, and `target` is a function of its median.

    A `control` is run on one seed, and only shown. `metric` takes the place of the return.
    """

    def __init__(
        self,
        target: float | Callable[[float], float],
        *command: str,
        baseline: tuple[str, ...] = (),
        control: tuple[str, ...] = (),
        metric: str = "team_return_mean",
    ) -> None:
        self.target, self.metric = target, metric
        self.commands = {"": command} | {
            name: (*command, *x) for name, x in {"baseline": baseline, "control": control}.items() if x
        }


GOALS = {
    "ppo_cartpole": Goal(475, "ppo_cartpole"),
    "ppo_cartpole_two": Goal(475, "ppo_cartpole", "--num_collectors=2"),
    "dqn_cartpole": Goal(475, "dqn_cartpole"),
    "sac_pendulum": Goal(-175, "sac_pendulum"),
    "ppo_lstm_cartpole": Goal(lambda base: max(450, 2 * base), "ppo_lstm_cartpole", baseline=("PPO.lstm_size=None",)),
    "r2d2_cartpole": Goal(400, "r2d2_cartpole"),
    "ppo_minigrid": Goal(0.9, "ppo_minigrid"),
    "ppo_novelty": Goal(0.8, "ppo_minigrid", *LARGE_DOORKEY, "PPO.novelty=0.003", control=("PPO.novelty=0",)),
    "ppo_lunarlander": Goal(200, "ppo_lunarlander"),
    "ppo_hopper": Goal(2000, "ppo_hopper"),
    "td3_pendulum": Goal(-200, "td3_pendulum"),
    "reinforce_cartpole": Goal(400, "reinforce_cartpole"),
    "ppo_spread": Goal(lambda base: 0.8 * base, "ppo_spread", baseline=RANDOM),
    "ppo_foraging": Goal(lambda _: 0.8, "ppo_foraging", baseline=RANDOM),
    "pbt_cartpole": Goal(lambda base: max(475, 1.5 * base), "pbt_cartpole", baseline=("PBT.replaced_share=0",)),
    "dreamer_cartpole": Goal(450, "dreamer", DREAMER_RATIO, "--env=CartPole-v1"),
    "dreamer_pendulum": Goal(-200, "dreamer", DREAMER_RATIO, "--env=Pendulum-v1"),
    "dreamer_hidden": Goal(400, "dreamer", DREAMER_RATIO, "--env=CartPole-v1", "--steps=40000", *HIDDEN_VELOCITIES),
    "dreamer_catch": Goal(0.9, "dreamer", DREAMER_RATIO, CATCH, "--steps=12000"),
    "dreamer_recall": Goal(0.95, "dreamer", DREAMER_RATIO, "--env=benchmarks.dreamer_envs:Recall", "--steps=15000"),
    "her_bits": Goal(0.9, "her_dqn", f"{OWN}BitFlip", "--steps=50000", control=NO_HINDSIGHT, metric="success_rate"),
    "her_fetch": Goal(0.95, "her", "--env=FetchReach-v4", metric="success_rate"),
    "mappo_luck": Goal(10, "mappo", f"{OWN}LuckyTeam", "--steps=60000", control=INDEPENDENT),
    "mappo_spread": Goal(
        -42,
        "ppo_spread",
        "Experiment.wrappers=[@TeamState]",
        "PPO.critic_only=['observation/team']",
        control=INDEPENDENT,
    ),
    "sac_luck": Goal(
        -0.15, "sac_pendulum", f"{OWN}Lucky", "--steps=6000", "SAC.critic_only=['observation/luck']", control=NO_LUCK
    ),
    "sac_lstm_pendulum": Goal(-250, "sac_lstm_pendulum", control=("SAC.recurrent_core=None",)),
    "ppo_set": Goal(0.9, "ppo_sets", f"{OWN}Heaviest", "Experiment.max_items=8", "--steps=50000"),
    "ppo_graph": Goal(0.9, "ppo_sets", f"{OWN}Successor", "Experiment.max_items=8", "--steps=50000"),
    "ppo_curriculum": Goal(
        1, "ppo", f"{OWN}Lock", "--steps=150000", *CURRICULUM, control=("Experiment.env_parameters=None",)
    ),
    "mixed_pendulum": Goal(-200, "sac", "--env=Pendulum-v1", "--steps=10000", *MIXED, control=FLOAT32),
    "mixed_hopper": Goal(2000, "ppo_hopper", "PPO.hidden_sizes=[128, 128]", "PPO.gamma=0.995", *MIXED, control=FLOAT32),
    "mixed_catch": Goal(0.9, "ppo", CATCH, "--steps=40000", *MIXED, control=FLOAT32),
    "efficient_halfcheetah": Goal(7500, "sac_efficient", "--env=HalfCheetah-v5", *ONE_CORE),
    "efficient_hopper": Goal(2300, "sac_efficient", "--env=Hopper-v5", *ONE_CORE),
    "efficient_walker": Goal(2500, "sac_efficient", "--env=Walker2d-v5", *ONE_CORE),
    "efficient_ant": Goal(747, "sac_efficient", "--env=Ant-v5", *ONE_CORE),
    # The untuned presets, on envs that they were not chosen for.
    "ppo_acrobot": Goal(-100, "ppo", "--env=Acrobot-v1", "--steps=200000"),
    "ppo_pendulum": Goal(-250, "ppo", "--env=Pendulum-v1", "--steps=500000"),
    "impala_acrobot": Goal(-100, "impala", "--env=Acrobot-v1", "--steps=300000"),
    "dqn_acrobot": Goal(-100, "dqn", "--env=Acrobot-v1", "--steps=100000"),
    "dqn_frozenlake": Goal(0.6, "dqn", "--env=FrozenLake-v1", "--steps=100000"),
    "sac_untuned_pendulum": Goal(-200, "sac", "--env=Pendulum-v1", "--steps=10000"),
}


def outcome(command: tuple[str, ...], seed: int, metric: str) -> tuple[float, float]:
    """The final return of the policy, the team or the best member, and the run's seconds."""
    result = run(*command, f"--seed={seed}", *ONLY_FINAL_EVAL)
    return result.eval_rows[-1].get(metric, result.summary["return_mean"]), result.seconds


def median_of(label: str, runs: list[Future]) -> float:
    returns, seconds = zip(*(future.result() for future in runs), strict=True)
    median, seeds = statistics.median(returns), ", ".join(f"{value:.4g}" for value in returns)
    print(f"{label}: median {median:.4g} ({seeds}), in at most {max(seconds):.0f} s")
    return median


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GOALS), help=f"from: {', '.join(GOALS)}; by default all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--torch", action="store_true", help="train on torch, which this Python must have")
    arguments = parser.parse_args()
    backend = ("Runtime.backend='torch'",) if arguments.torch else ()
    if unknown := [name for name in arguments.names if name not in GOALS]:
        parser.error(f"{unknown[0]!r} is unknown. Choose from: {', '.join(GOALS)}.")
    missed, seeds = False, range(arguments.seeds)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        started = {
            name: {
                kind: [
                    pool.submit(outcome, (*command, *backend), seed, GOALS[name].metric)
                    for seed in ([0] if kind == "control" else seeds)
                ]
                for kind, command in GOALS[name].commands.items()
            }
            for name in arguments.names
        }
        for name, runs in started.items():
            medians = {kind: median_of(f"  {kind}" if kind else name, each) for kind, each in runs.items()}
            median, target = medians[""], GOALS[name].target
            target = target(medians["baseline"]) if "baseline" in medians else target
            missed |= median < target
            print(f"  target {target:.4g}: {'MISSED' if median < target else 'met'}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
