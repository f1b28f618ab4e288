"""Runs docker-compose.yml as a user would, on a copy of the checkout. Start it through .ci/check_docker.sh."""

import argparse
import contextlib
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from tests.docker import env_image, split
from tests.docker.cluster import (
    FREEZE,
    IMAGE,
    PROJECT,
    ROLES,
    ROOT,
    USER,
    Cluster,
    check_is_refused,
    check_key_is_hidden,
    docker,
    ends_once_with,
    exit_codes,
    inspect,
    logs,
    status_from_outside,
    wait,
)

OWN_ENV = """
import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Pole(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            print(f"seeded with {seed}", flush=True)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


gymnasium.register("Pole-v0", Pole, max_episode_steps=100)
"""
OWN_GIN = """
include 'dqn_cartpole.gin'
Experiment.env = 'pole:Pole-v0'
Experiment.num_envs = 2
Experiment.eval_episodes = 2
Experiment.save_period = 1_000
DQN.updates_per_step = 0.05
"""
KEY_FILE = "/distrl-key/key"
TINY_POPULATION = [
    "PBT.size=2",
    "PBT.initial=None",
    "PBT.period=1000",
    "PBT.min_episodes=2",
    "Experiment.max_env_steps=8000",
    "Experiment.eval_episodes=2",
]


def owners(container: str) -> set[str]:
    return set(docker("top", container, "-o", "uid,pid").split()[2::2])


def page(url: str) -> bytes:
    """Empty while the server starts."""
    with contextlib.suppress(OSError):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30).read()
    return b""


def only_roles_have_the_key(cluster: Cluster) -> str:
    """Returns the key."""
    server, board = cluster.containers("replay", "tensorboard")
    key = docker("exec", server, "cat", KEY_FILE)
    check_is_refused(f"{PROJECT}_default", "replay:8008")
    assert "roles" in status_from_outside(f"{PROJECT}_default", "replay:8008", key)
    assert docker("exec", server, "stat", "--format=%u %a", KEY_FILE) == "0 600"
    environments = "for process in /proc/[0-9]*; do cat $process/environ 2>/dev/null; done; true"
    seen = docker("exec", f"--user={USER}:{os.getgid()}", board, "sh", "-c", environments)
    assert ("TF_CPP_MIN_LOG_LEVEL" in seen, key in seen) == (True, False)
    return key


def default_preset_reaches_its_target(cluster: Cluster) -> None:
    cluster.compose("up", "-d")
    roles, (learner, board) = cluster.containers(*ROLES), cluster.containers("train", "tensorboard")
    wait("it trains from a first `up`", lambda: " updates, " in logs(learner))
    # Frozen, the learner cannot finish while the containers are looked at.
    docker("exec", f"--user={USER}", learner, "python", "-Ic", FREEZE, "/opt/distrl/bin/distrl-train")
    for container in [*roles, board]:  # A health check is root for its first moments.
        wait("no process is root's", lambda one=container: owners(one) == {str(USER)}, 30)
    key = only_roles_have_the_key(cluster)
    cluster.crash("replay", "--listen=all")
    wait("the collectors are back at the new server", lambda: len(cluster.alive("collect")) == 2)
    check_key_is_hidden(key, [*roles, board], cluster.runs)
    cluster.crash("train", "/opt/distrl/bin/distrl-train")
    assert not any(inspect(one)["HostConfig"]["PortBindings"] for one in roles)
    assert exit_codes(roles) == {0}
    summary = cluster.summary("ppo_cartpole")
    print(f"  {summary}")
    assert summary["status"] == "finished"
    assert summary["return_mean"] >= 475

    (port,) = inspect(board)["NetworkSettings"]["Ports"]["6006/tcp"]
    assert port["HostIp"] == "127.0.0.1"
    wait("TensorBoard shows the run", lambda: b"ppo_cartpole" in page(f"http://127.0.0.1:{port['HostPort']}/data/runs"))
    check_key_is_hidden(key, [board], cluster.runs)
    cluster.compose("down")
    assert {path.stat().st_uid for path in [cluster.runs, *cluster.runs.rglob("*")]} == {USER}
    subprocess.run(["rm", "-r", "runs"], cwd=cluster.checkout, user=USER, check=True)


def bad_config_does_not_loop(cluster: Cluster) -> None:
    cluster.settings = {"BINDINGS": "PPO.gamma=0.9; PPO.gama='a;b'", "COLLECTORS": "1"}
    ends_once_with(cluster, ("train", "collect", "eval"), 2, "gama")
    ends_once_with(cluster, ("replay",), 2, "logs collect", start=False)  # It reads no config itself.


def bare_folder_name_is_explained(cluster: Cluster) -> None:
    for variable in ("RUNS", "CODE"):
        variables = os.environ | {f"DISTRL_{variable}": "results"}
        command = [*cluster.tool, "--project-name", PROJECT, "up", "--no-start"]
        done = subprocess.run(command, cwd=cluster.checkout, env=variables, text=True, capture_output=True, check=False)
        assert done.returncode
        assert f"start DISTRL_{variable} with ./" in done.stderr, done.stderr


def own_image_is_built_on_and_kept(cluster: Cluster) -> None:
    own, built = f"{IMAGE}-own", f"{IMAGE}-built"
    packages = "$(echo /opt/distrl/lib/*/site-packages)"
    recipe = f"FROM {IMAGE}\nUSER 0\nRUN touch {packages}/own_package.py\nUSER 1000"
    subprocess.run(["docker", "build", "--quiet", f"--tag={own}", "-"], input=recipe, text=True, check=True)
    before = inspect(own)["Id"]
    cluster.settings = {"BASE_IMAGE": own, "IMAGE": built}
    try:
        cluster.compose("build")
        assert inspect(own)["Id"] == before
        docker("run", "--rm", built, "python", "-c", "import own_package, distrl.launch.compose.service, reverb")
    finally:
        subprocess.run(["docker", "rmi", built, own], capture_output=True, check=False)


def wrong_env_ends_every_role(cluster: Cluster) -> None:
    cluster.settings = {"BINDINGS": "Experiment.env='CartPol-v1'", "NAME": "wrong"}
    ends_once_with(cluster, ("collect", "eval"), 2, "Did you mean 'CartPole-v1'")
    ends_once_with(cluster, ("replay", "train"), 2, "logs collect", start=False)


def divergence_does_not_loop(cluster: Cluster) -> None:
    cluster.settings = {"BINDINGS": "Experiment.max_loss=1e-9; Experiment.max_loss_patience=1", "COLLECTORS": "1"}
    ends_once_with(cluster, ("train",), 3, "diverged")
    assert exit_codes(cluster.containers("replay", "collect", "eval")) == {0}


def roles_may_share_a_pid(_: Cluster) -> None:
    """Reverb's own client takes a server with its PID on loopback for its own process, and crashes."""
    common = ["run", "-d", "--read-only", "--tmpfs=/tmp", "--user=23456", f"--label={PROJECT}"]
    flags = ["--gin_file=ppo_cartpole.gin", "--steps=2000", "--root_dir=/tmp/run"]
    flags.append("--gin_bindings=Runtime.final_eval_timeout=1")
    server = docker(*common, "--network=none", "--entrypoint=distrl-replay", IMAGE, *flags)
    common.append(f"--network=container:{server}")
    clients = [
        docker(*common, f"--entrypoint=distrl-{role}", IMAGE, *flags, "--server=127.0.0.1:8008")
        for role in ("train", "collect")
    ]
    assert exit_codes([server, *clients]) == {0}, "\n".join(map(logs, [server, *clients]))


def central_inference_trains_two_workers(cluster: Cluster) -> None:
    cluster.settings = {"BINDINGS": "Experiment.max_env_steps=20000", "COLLECTORS": "1", "ENV_HOSTS": "2"}
    cluster.settings |= {"WORKERS": "2", "KEY": secrets.token_hex(16)}
    cluster.compose("up", "-d", *ROLES, "env")
    hosts = cluster.containers("env")
    own_key = f"{PROJECT}_default", "replay:8008", cluster.settings["KEY"]
    wait("the user's own key is the run's", lambda: "roles" in status_from_outside(*own_key))
    assert exit_codes([*cluster.containers(*ROLES), *hosts]) == {0}
    assert ["envs for the collector" in logs(one) for one in hosts] == [True, True]
    assert "train-worker-1: training has finished" in logs(*cluster.containers("train"))
    assert cluster.summary("ppo_cartpole")["status"] == "finished"


def own_env_on_two_shards_survives_faults(cluster: Cluster) -> None:
    code = cluster.checkout / "my code"
    code.mkdir()
    (code / "pole.py").write_text(OWN_ENV)
    (code / "mine.gin").write_text(OWN_GIN)
    os.chown(code, USER, -1)
    cluster.settings = {"CODE": str(code), "GIN": "mine.gin", "SHARDS": "2", "BINDINGS": "Experiment.max_env_steps=1e8"}
    cluster.compose("up", "-d", "--scale", "collect=4", *ROLES)
    collectors, (learner, server) = cluster.containers("collect"), cluster.containers("train", "replay")

    def seeds() -> set[str]:
        return {seed for one in collectors for seed in re.findall(r"seeded with (\d+)", logs(one))[-2:]}

    wait("4 collectors have 4 ids and 8 seeds", lambda: len(cluster.alive("collect")) == 4 and len(seeds()) == 8)
    names = set(cluster.alive("collect"))
    assert names == {f"collect-{task}" for task in range(4)}
    cluster.trains("on the user's env")
    roles = cluster.containers(*ROLES)
    wait("all are healthy", lambda: {inspect(one)["State"]["Health"]["Status"] for one in roles} == {"healthy"})

    network = f"{PROJECT}_default"
    docker("kill", collectors[0])
    docker("network", "disconnect", network, collectors[1])
    wait("a killed and a cut-off collector are missed", lambda: len(cluster.alive("collect")) == 2)
    cluster.trains("without them")
    docker("start", collectors[0])
    docker("network", "connect", network, collectors[1])
    wait("both are back with their ids", lambda: set(cluster.alive("collect")) == names)

    cluster.crash("replay", "--port=8009")
    cluster.trains("after losing a shard")
    for name, container in {"learner": learner, "server": server}.items():
        docker("kill", container)
        docker("start", container)
        cluster.trains(f"after `docker kill` of the {name}")

    cluster.compose("down")
    stopped = cluster.summary("mine")
    assert stopped["status"] == "interrupted"
    assert any((cluster.runs / "mine/shards/1/replay/snapshots").iterdir())
    target = stopped["env_steps"] + 2000
    cluster.settings |= {"BINDINGS": f"Experiment.max_env_steps={target}", "COLLECTORS": "1"}
    cluster.compose("up", "-d", *ROLES)
    assert exit_codes(cluster.containers(*ROLES)) == {0}
    steps = re.findall(r"main: ([\d,]+) steps, ", logs(*cluster.containers("train")))
    assert int(steps[0].replace(",", "")) >= stopped["env_steps"], "It started afresh."
    assert cluster.summary("mine")["env_steps"] >= target
    print(f"  resumed from {stopped['env_steps']:,} steps: {cluster.summary('mine')}")


def population_trains_on_two_learners(cluster: Cluster) -> None:
    cluster.settings = {"GIN": "pbt_cartpole.gin", "BINDINGS": "; ".join(TINY_POPULATION), "LEARNERS": "2"}
    cluster.settings["COLLECTORS"] = "1"
    cluster.compose("up", "-d", "replay", "train", "eval")  # With no collector yet, training cannot end too soon.
    (learners,) = cluster.containers("train")

    def healthy() -> bool:
        command = ["docker", "exec", learners, *inspect(learners)["Config"]["Healthcheck"]["Test"][1:]]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    wait("both learners are there", lambda: set(cluster.alive("train")) == {"train-1", "train-2"} and healthy())
    docker("exec", f"--user={USER}", learners, "python", "-Ic", FREEZE, "--policies=2/2")
    wait("one frozen learner fails the health check", lambda: not healthy())
    assert set(cluster.alive("train")) == {"train-1"}
    cluster.crash("train", "--policies=2/2")
    cluster.compose("up", "-d", "--no-recreate", "collect")
    assert exit_codes(cluster.containers(*ROLES)) == {0}
    assert not re.search("train-1 (exited|was ended)", logs(learners))
    summary, train = cluster.summary("pbt_cartpole"), cluster.runs / "pbt_cartpole" / "train"
    print(f"  {summary}")
    assert summary["status"] == "finished"
    assert summary["return_mean"] is not None
    assert {path.name for path in (train / "checkpoints").iterdir()} == {"main_0", "main_1"}
    assert any('"clone"' in path.read_text() for path in (train / "lineage").glob("*.jsonl")), "Nobody was cloned."


def one_learners_divergence_is_the_services(cluster: Cluster) -> None:
    bindings = [*TINY_POPULATION, "PBT.replaced_share=0", "Experiment.max_loss=1e-9", "Experiment.max_loss_patience=1"]
    cluster.settings = {"GIN": "pbt_cartpole.gin", "BINDINGS": "; ".join(bindings), "NAME": "diverging"}
    cluster.settings |= {"LEARNERS": "2", "COLLECTORS": "1"}
    ends_once_with(cluster, ("train",), 3, "diverged")
    assert exit_codes(cluster.containers("replay", "collect", "eval")) == {0}
    assert cluster.summary("diverging")["status"] == "diverged"


SHORT = [
    default_preset_reaches_its_target,
    bad_config_does_not_loop,
    roles_may_share_a_pid,
    bare_folder_name_is_explained,
    central_inference_trains_two_workers,
    split.split_trains_on_loopback_and_saves,
]
FULL = [
    *SHORT,
    own_env_on_two_shards_survives_faults,
    divergence_does_not_loop,
    population_trains_on_two_learners,
    one_learners_divergence_is_the_services,
    wrong_env_ends_every_role,
    own_image_is_built_on_and_kept,
    env_image.env_of_another_image_trains,
    env_image.env_image_is_never_ignored,
    env_image.env_image_keeps_a_package_that_is_too_old,
    env_image.env_image_with_the_engine_runs_a_stock_agent,
    split.split_resumes_after_kills,
    split.split_keeps_exit_codes,
]


def compose_tools() -> list[list[str]]:
    plugin = subprocess.run(["docker", "compose", "version"], capture_output=True, check=False).returncode == 0
    return [["docker-compose"]] * bool(shutil.which("docker-compose")) + [["docker", "compose"]] * plugin


@contextlib.contextmanager
def copy_of_checkout() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        checkout = Path(folder) / "distrl"
        of_builds = ("build", "*.egg-info", "distrl-[0-9]*")  # Another check may be writing these.
        ignored = shutil.ignore_patterns(".git", ".*env", ".uv", ".peers", "runs", "[._]*cache*", *of_builds)
        shutil.copytree(ROOT, checkout, ignore=ignored)
        os.chown(checkout, USER, -1)
        yield checkout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="Add the long scenarios.")
    parser.add_argument("scenarios", nargs="*", help=f"Only these, of: {', '.join(one.__name__ for one in FULL)}.")
    options = parser.parse_args()
    by_name = {scenario.__name__: scenario for scenario in FULL}
    scenarios = [by_name[name] for name in options.scenarios] or (FULL if options.full else SHORT)
    if not shutil.which("micromamba"):
        print("Skipped: the scenarios on Python 3.13, which micromamba provides.")
        scenarios = [one for one in scenarios if one.__module__ == __name__]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    tools = compose_tools()
    with copy_of_checkout() as checkout:
        if default_preset_reaches_its_target not in scenarios:  # That one leaves it to `up`.
            Cluster(tools[0], checkout).compose("build")
        for scenario in scenarios:
            # Where both generations of Compose are installed, they take turns.
            cluster = Cluster(tools[FULL.index(scenario) % len(tools)], checkout)
            print(f"{time.strftime('%H:%M:%S')} {scenario.__name__}, with {' '.join(cluster.tool)}", flush=True)
            try:
                scenario(cluster)
            except Exception:
                print(cluster.compose("logs", "--no-color", "--tail=25"))
                raise
            finally:
                cluster.compose("down", "--timeout=0", "--volumes")
                if others := docker("ps", "-aq", f"--filter=label={PROJECT}").split():
                    docker("rm", "--force", *others)
    print(f"docker: {len(scenarios)} passed, 0 failed")


if __name__ == "__main__":
    main()
