"""Scenarios for docker/env.yml, with an env that only a simulator's image has."""

import functools
import json
import os
import re
import subprocess
from pathlib import Path

from tests.docker.cluster import ROLES, ROOT, Cluster, docker, ends_once_with, exit_codes, logs

SIMULATOR, ENV_IMAGE = os.environ["CHECK_SIMULATOR"], os.environ["CHECK_ENV_IMAGE"]
FOLDER = Path(os.environ["CHECK_FOLDER"])
PYTHON = "/opt/simulator/bin/python"


def users_python() -> Path:
    """One that Reverb has no wheels for."""
    prefix = FOLDER / "simulator" / "python"
    if not prefix.exists():
        options = ["--yes", "--quiet", "--always-copy", f"--prefix={prefix}", "--channel=conda-forge"]
        subprocess.run(["micromamba", "create", *options, "python=3.13", "pip"], check=True)
    return prefix / "bin" / "python"


@functools.cache
def make_simulator() -> None:
    base = os.environ.get("DISTRL_BASE_IMAGE") or "python:3.11-slim"
    subprocess.run([ROOT / "tests/docker/make_simulator.sh", SIMULATOR, base, users_python().parents[2]], check=True)


def use_env_image(cluster: Cluster, *bindings: str) -> None:
    make_simulator()
    cluster.files = ["-f", "docker-compose.yml", "-f", "docker/env.yml"]
    cluster.settings = {"ENV_BASE_IMAGE": SIMULATOR, "ENV_IMAGE": ENV_IMAGE, "ENV_PYTHON": PYTHON}
    cluster.settings["BINDINGS"] = "; ".join(["Experiment.env='simulator:make'", *bindings])


def packages(image: str) -> dict[str, str]:
    listing = docker("run", "--rm", "--user=0", f"--entrypoint={PYTHON}", image, "-m", "pip", "list", "--format=json")
    return {package["name"].lower(): package["version"] for package in json.loads(listing)}


def env_of_another_image_trains(cluster: Cluster) -> None:
    use_env_image(cluster, "Experiment.max_env_steps=4000", "Experiment.num_envs=4", "Experiment.num_eval_envs=2")
    cluster.settings["NAME"] = "apart"
    cluster.compose("up", "-d", *ROLES)
    before, after = packages(SIMULATOR), packages(ENV_IMAGE)
    assert before.items() <= after.items()
    assert not after.keys() & {"tensorflow", "dm-reverb", "tf-agents"}
    assert exit_codes(cluster.containers(*ROLES)) == {0}
    printed = "".join(map(logs, cluster.containers(*ROLES)))
    seats = re.findall(r"seat (\w+) (\d+): Python 13, NumPy 2.2.6, TensorFlow None", printed)
    expected = [("eval", 0), ("eval", 1), *(("collect", index) for index in range(2, 10))]
    assert sorted((role, int(index)) for role, index in seats) == sorted(expected), seats
    summary = cluster.summary("apart")
    assert (summary["status"], summary["return_mean"] is None) == ("finished", False), summary


def env_image_is_never_ignored(cluster: Cluster) -> None:
    cluster.settings = {"ENV_IMAGE": ENV_IMAGE, "COLLECTORS": "1"}
    ends_once_with(cluster, ROLES, 2, "-f docker/env.yml")


def env_image_keeps_a_package_that_is_too_old(cluster: Cluster) -> None:
    make_simulator()
    old = f"{SIMULATOR}-old"
    build = ["docker", "build", f"--network={os.environ.get('DISTRL_BUILD_NETWORK', 'default')}", "--force-rm"]
    recipe = f"FROM {SIMULATOR}\nUSER 0\nRUN {PYTHON} -m pip install gymnasium==1.0.0"
    subprocess.run([*build, "--quiet", f"--tag={old}", "-"], input=recipe, text=True, check=True)
    try:
        build += ["--file=docker/env.Dockerfile", f"--build-arg=BASE_IMAGE={old}", f"--build-arg=PYTHON={PYTHON}", "."]
        done = subprocess.run(build, cwd=cluster.checkout, capture_output=True, text=True, check=False)
    finally:
        docker("rmi", "--force", old)
    assert done.returncode
    assert "gymnasium==1.0.0" in done.stdout + done.stderr
    assert "upgrade it in the base image" in done.stdout + done.stderr


def env_image_with_the_engine_runs_a_stock_agent(cluster: Cluster) -> None:
    use_env_image(cluster, "Experiment.max_env_steps=1500", "Experiment.eval_episodes=2")
    cluster.settings |= {"ENV_IMAGE": f"{ENV_IMAGE}-engine", "ENV_ENGINE": "1"}
    cluster.settings |= {"GIN": "reinforce_cartpole.gin", "COLLECTORS": "1"}
    cluster.compose("up", "-d", *ROLES)
    assert exit_codes(cluster.containers(*ROLES)) == {0}
    assert "Building distrl's engine" not in "".join(map(logs, cluster.containers("collect", "eval")))
    assert cluster.summary("reinforce_cartpole")["return_mean"] is not None
