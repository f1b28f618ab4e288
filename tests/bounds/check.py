"""Uses each dependency at its lower bound. `.ci/check_bounds.sh` runs it in an empty folder, and names the extras."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from importlib import metadata
from pathlib import Path

import numpy as np
from jupyter_client import KernelManager
from packaging.requirements import Requirement
from packaging.version import Version

import distrl
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.config.run_settings import bind
from distrl.core import nests
from distrl.envs.make import make_envs
from distrl.gateway import ports

PRESETS = ("dqn_atari", "ppo_atari", "ppo_foraging", "ppo_hopper", "ppo_lunarlander", "ppo_minigrid")
SECONDS = 150


def call(*arguments: str) -> None:
    subprocess.run(["distrl", *arguments], check=True, timeout=SECONDS)


def assert_finished(root: str) -> None:
    summary = json.loads(Path(root, "summary.json").read_text())
    assert (summary["status"], summary["train_steps"] > 0, summary["return_mean"] is None) == ("finished", True, False)


def every_bound_is_installed() -> None:
    """A bound that the resolver has to pass over is never tried."""
    for requirement in map(Requirement, metadata.requires("distrl")):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": name}) for name in sys.argv[1:]):
            found = Version(metadata.version(requirement.name)).release
            for bound in (Version(one.version).release for one in requirement.specifier if one.operator == ">="):
                assert (*found, 0)[: len(bound)] == bound, f"{requirement} resolves to {found}. Raise the bound."


def the_extras_envs_step() -> None:
    for preset in PRESETS:
        with own_gin_state():
            envs = make_envs(bind(read_config([preset], [])).experiment, 1)
        envs.reset([0])
        actions = {name: nests.map_leaves(lambda leaf: leaf.zeros(1), one.action) for name, one in envs.spaces.items()}
        rewards = [step.reward for step in envs.step(actions).agents.values()]
        assert np.isfinite(rewards).all(), preset
        envs.close()


def a_team_trains() -> None:
    bindings = ["Experiment.num_envs=4", "Experiment.eval_episodes=2", "PPO.batch_size=624", "PPO.epochs=1"]
    call("run", "--gin_file=ppo_spread.gin", "--steps=500", *(f"--gin_bindings={one}" for one in bindings))
    assert_finished("runs/ppo_spread")


def central_inference_trains() -> None:
    """A collector's port uses what lies beneath grpcio's own server."""
    call(
        "run", "--gin_file=ppo_cartpole.gin", "--steps=3000", "--root_dir=central", "--gin_bindings=Runtime.env_hosts=1"
    )
    assert_finished("central")


def a_run_records_and_serves_metrics() -> None:
    with ports.reserve() as free:
        port, served = ports.number_of(free), b""
    bindings = [f"Runtime.prometheus_port={port}", "Runtime.resource_seconds=1", "Experiment.record=['eval']"]
    command = ["distrl", "run", "--gin_file=dqn_cartpole.gin", "--steps=3000", "--root_dir=run"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + SECONDS
    with subprocess.Popen([*command, *(f"--gin_bindings={one}" for one in bindings)]) as run:
        while run.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                served += direct.open(f"http://127.0.0.1:{port}/metrics", timeout=5).read()
            time.sleep(0.2)
        run.terminate()
    assert run.returncode == 0
    assert_finished("run")
    assert b"distrl_" in served
    assert any(Path("run/recordings").rglob("*.tfrecord"))
    assert distrl.load_policy("run").act(np.zeros(4)) in (0, 1)


def the_tools_write_their_files() -> None:
    call("play", "--root_dir=run", "--episodes=1", "--video=play.mp4")
    call("plot", "run", "--out=curves.png")
    call("export", "--root_dir=run", "--out=policy.onnx")
    assert all(Path(name).stat().st_size > 1000 for name in ("play.mp4", "curves.png", "policy.onnx"))


def a_notebook_plays_the_policy() -> None:
    manager = KernelManager(transport="ipc", ip=str(Path("kernel").absolute()))
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(SECONDS)
        cell = "import distrl, IPython.display; IPython.display.display(distrl.load_policy('run').act([0.0] * 4))"
        reply = client.execute_interactive(cell, timeout=SECONDS)["content"]
        assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    for check in (
        every_bound_is_installed,
        the_extras_envs_step,
        a_team_trains,
        central_inference_trains,
        a_run_records_and_serves_metrics,
        the_tools_write_their_files,
        a_notebook_plays_the_policy,
    ):
        print(f"{time.strftime('%H:%M:%S')} {check.__name__}", flush=True)
        check()
