"""Runs distrl and its peers in turn on the same work, and compares their speed and their time to solve a task."""

import argparse
import dataclasses
import importlib.metadata
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import compare_chart, runs
from benchmarks.limits import bare_rate, sac_product_rate, tensorflow_import_seconds
from benchmarks.peers.launch import SETTINGS, run_peer
from benchmarks.peers.results import DISTRL, PLAIN, Comparison, machine
from benchmarks.peers.workloads import EVAL_EPISODES, GOALS
from benchmarks.runs import Run, run
from distrl.system.machine import cpu_has_bfloat16

SOLVE_LIMIT_SECONDS = 120
# distrl's clock includes tracing, and its steady rate starts at the second train row.
WARMUP_SECONDS = 5
RARELY = 10**9
TWO_COLLECTORS = ("--num_collectors=2", "Experiment.num_envs=32")  # The preset's 64 envs, shared out.
FLOAT32 = ("Runtime.precision='float32'",)
NATIVE = ("Experiment.vectorization='native'",)
ROBOTS = (
    "--env=benchmarks.free_envs:robots",
    "Experiment.num_envs=4096",
    "Experiment.num_eval_envs=0",
    "PPO.hidden_sizes=[256, 128, 64]",
    "PPO.activation='relu'",
    "PPO.batch_size=131072",
    "PPO.sequence_length=32",
    "PPO.epochs=5",
)
CARTPOLES = (*NATIVE, "Experiment.num_envs=1024", "PPO.batch_size=65536", "PPO.epochs=1", "PPO.minibatches=8")
POOL = ("Experiment.env_arguments={}", "Experiment.wrappers=[]")


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    preset: str
    seconds: float = 7  # Of steady state.
    flags: tuple[str, ...] = ()
    # Off-policy collectors run ahead of the learner, so the steps trained on are counted from its updates.
    steps_per_update: float | None = None
    limit: Callable[[], float] | None = None  # Measures the physical limit, in env steps a second.
    plain: tuple[str, ...] | None = None  # With these, its rival is distrl itself, on plain envs.


WORKLOADS = {
    "ppo": Workload("PPO, CartPole", "bench_ppo", flags=TWO_COLLECTORS, limit=bare_rate),
    "dqn": Workload("DQN, CartPole", "bench_dqn", steps_per_update=4, limit=bare_rate),
    "sac": Workload("SAC, Pendulum, 256x256", "bench_sac", steps_per_update=1, limit=sac_product_rate),
    "sac_small": Workload(
        "SAC, Pendulum, 64x64", "bench_sac", flags=("SAC.hidden_sizes=[64, 64]",), steps_per_update=1
    ),
    "pong": Workload("PPO, Pong from pixels", "bench_pong", seconds=12),
    "robots": Workload("PPO, 4,096 robots that cost nothing", "bench_ppo", 10, ROBOTS),
    "cartpoles": Workload("PPO, 1,024 NumPy CartPoles", "bench_ppo", flags=CARTPOLES),
    "native": Workload("PPO, NumPy vector CartPole", "bench_ppo", flags=NATIVE, plain=TWO_COLLECTORS),
    "pong_pool": Workload("PPO, EnvPool's Pong", "bench_pong", 12, ("--env=benchmarks.pools:pong", *POOL), plain=()),
    "hopper_pool": Workload("PPO, EnvPool's Hopper", "ppo_hopper", 7, ("--env=benchmarks.pools:hopper",), plain=()),
    "lunarlander": Workload("PPO, LunarLander to 200", "ppo_lunarlander"),
    "pendulum": Workload("SAC, Pendulum to -200", "sac_pendulum"),
}
if cpu_has_bfloat16():
    WORKLOADS["sac_float32"] = Workload("SAC, 256x256, in float32", "bench_sac", flags=FLOAT32, steps_per_update=1)
    WORKLOADS["pong_float32"] = Workload("PPO, Pong, in float32", "bench_pong", 12, FLOAT32)


def distrl_rate(workload: Workload, seed: int, seconds: float, distrl: str = runs.DISTRL) -> tuple[float, Run]:
    result = run(
        workload.preset,
        f"--seed={seed}",
        f"--steps={RARELY}",
        f"Experiment.max_seconds={seconds + WARMUP_SECONDS}",
        f"Experiment.eval_period={RARELY}",
        f"Experiment.save_period={RARELY}",
        "Experiment.eval_episodes=1",
        *workload.flags,
        distrl=distrl,
    )
    steps = workload.steps_per_update
    return steps * result.rate_of("train_steps") if steps else result.steady_rate, result


def distrl_time_to_solve(name: str, seed: int, limit: float) -> tuple[float | None, Run]:
    """The preset's `max_env_steps` stays, since its schedules depend on it."""
    goal = GOALS[name]
    result = run(
        WORKLOADS[name].preset,
        f"--seed={seed}",
        f"Experiment.max_seconds={limit}",
        f"Experiment.stop_at_return={goal.mean_return}",
        f"Experiment.eval_period={goal.eval_period}",
        f"Experiment.eval_episodes={EVAL_EPISODES}",
        *WORKLOADS[name].flags,
    )
    solved = (row["time"] - result.started for row in result.eval_rows if row["return_mean"] >= goal.mean_return)
    seconds = next(solved, math.inf)
    return seconds if seconds <= limit else None, result


def run_once(contender: str, name: str, seed: int, seconds: float) -> dict:
    workload = WORKLOADS[name]
    if contender == PLAIN:
        workload = dataclasses.replace(workload, flags=workload.plain)
    elif contender != DISTRL:
        return run_peer(contender, name.removesuffix("_float32"), seed, seconds, SETTINGS[name][contender])
    limit = workload.limit
    value, result = distrl_time_to_solve(name, seed, seconds) if name in GOALS else distrl_rate(workload, seed, seconds)
    packages = ("distrl", "tensorflow", "dm-reverb", "gymnasium", "numpy")
    return {
        "value": value,
        "versions": {package: importlib.metadata.version(package) for package in packages},
        "settings": workload.flags,
        "env_steps": result.train_rows[-1]["env_steps"],
        "wall_seconds": result.seconds,
        "first_update_seconds": result.updated_rows[0]["time"] - result.started,
        **({} if name in GOALS else {"cores": result.steady_cores}),
        **({"share_of_limit": value / limit(), "import_seconds": tensorflow_import_seconds()} if limit else {}),
    }


def compare(name: str, arguments: argparse.Namespace, results: dict[str, Comparison]) -> None:
    workload, limit = WORKLOADS[name], arguments.limit if name in GOALS else None
    peers = [peer for peer in SETTINGS.get(name, ()) if peer in arguments.peers]
    others = peers if workload.plain is None else [PLAIN]
    comparison = Comparison(workload.title, limit, machine())
    for seed in range(arguments.repeats):
        for contender in (DISTRL, *others):
            try:
                result = run_once(contender, name, seed, limit or arguments.seconds or workload.seconds)
            except RuntimeError as error:
                comparison.failures.append(f"{contender}, seed {seed}")
                print(error, file=sys.stderr, flush=True)
            else:
                comparison.runs.setdefault(contender, []).append({"seed": seed, **result})
                print(f"{name}, {contender}, seed {seed}: {comparison.show(result['value'])}", flush=True)
            results[name] = comparison
            if arguments.out:
                arguments.out.write_text(json.dumps(results, indent=1, default=dataclasses.asdict) + "\n")
    print(f"\n{comparison.report()}\n", flush=True)


def parse_arguments() -> argparse.Namespace:
    peers = sorted({peer for settings in SETTINGS.values() for peer in settings})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from: {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, on seeds 0, 1, ...")
    parser.add_argument("--peers", default=",".join(peers), help="default: %(default)s; empty runs distrl alone")
    parser.add_argument("--seconds", type=float, help="steady state to measure, in place of each workload's own")
    parser.add_argument("--limit", type=float, default=SOLVE_LIMIT_SECONDS, help="seconds allowed to solve a task")
    parser.add_argument("--out", type=Path, help="a JSON file; the workloads that are run replace their entries in it")
    parser.add_argument("--chart", type=Path, help="an image; with no workloads and an existing --out, nothing is run")
    arguments = parser.parse_args()
    arguments.peers = [peer for peer in arguments.peers.split(",") if peer]
    for given, known in ((arguments.workloads, WORKLOADS), (arguments.peers, peers)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is unknown. Choose from: {', '.join(known)}.")
    if arguments.repeats < 1:
        parser.error(f"--repeats is {arguments.repeats}, but must be at least 1.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    saved = json.loads(arguments.out.read_text()) if arguments.out and arguments.out.exists() else {}
    results = {name: Comparison(**fields) for name, fields in saved.items()}
    if arguments.chart and results and not arguments.workloads:
        names = list(results)
        print("\n\n".join(comparison.report() for comparison in results.values()))
    else:
        names = arguments.workloads or list(WORKLOADS)
        for name in names:
            compare(name, arguments, results)
    if arguments.chart:
        compare_chart.draw([results[name] for name in WORKLOADS if name in results], arguments.chart)
    return int(any(results[name].failures for name in names))


if __name__ == "__main__":
    sys.exit(main())
