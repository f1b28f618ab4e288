"""Scenarios for launch/split.py, from a light install on Python 3.13."""

import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from tests.docker.cluster import Cluster, check_is_refused, check_key_is_hidden, docker, inspect, wait
from tests.docker.env_image import FOLDER, users_python

# The containers can read this file, but could not import it.
HOST_ENV = """
import sys

import gymnasium

assert sys.version_info[:2] == (3, 13)


def make():
    return gymnasium.make("CartPole-v1")
"""
OWN_ADDRESSES = """
import psutil, socket

found = [one for card in psutil.net_if_addrs().values() for one in card if one.family == socket.AF_INET]
print(*(one.address for one in found if not one.address.startswith("127.")))
"""


@functools.cache
def light_python(checkout: Path) -> Path:
    python = FOLDER / "light" / "bin" / "python"
    if not python.exists():
        subprocess.run([users_python(), "-m", "venv", FOLDER / "light"], check=True)
        pip = ["uv", "pip"] if shutil.which("uv") else [python, "-m", "pip"]
        variables = os.environ | {"VIRTUAL_ENV": str(FOLDER / "light")}
        subprocess.run([*pip, "install", "--quiet", checkout], env=variables, check=True)
    return python


class Split:
    """One start of the script, in a folder with an awkward name."""

    def __init__(self, checkout: Path, name: str, *flags: str) -> None:
        self.folder = checkout / "my $project é"
        self.folder.mkdir(exist_ok=True)
        (self.folder / "host_env.py").write_text(HOST_ENV)
        self.root, self._output = self.folder / "runs" / name, self.folder / f"{name}.txt"
        command = [light_python(checkout), checkout / "launch/split.py", f"--root_dir=runs/{name}", *flags]
        with self._output.open("w") as output:
            streams = {"stdout": output, "stderr": output}
            self.process = subprocess.Popen(command, cwd=self.folder, start_new_session=True, **streams)

    def output(self) -> str:
        return self._output.read_text()

    def containers(self) -> dict[str, str]:
        """By role."""
        found = docker("ps", "-a", "--format={{.Names}}", f"--filter=volume={self.root}").split()
        return {name.split("-", 3)[3]: name for name in found}

    def trains(self, when: str) -> None:
        known = len(self.output())

        def advanced() -> bool:
            assert self.process.poll() is None, "It has ended."
            return bool(re.search(r" [1-9][\d,]* updates/s", self.output()[known:]))

        wait(f"it trains {when}", advanced)

    def ends_with(self, code: int, words: str) -> None:
        assert self.process.wait(300) == code
        assert words in self.output()
        assert not self.containers()

    def summary(self) -> dict:
        return json.loads((self.root / "summary.json").read_text())


@contextlib.contextmanager
def started(cluster: Cluster, name: str, *flags: str) -> Iterator[Split]:
    split = Split(cluster.checkout, name, *flags)
    try:
        yield split
    except Exception:
        print(split.output())
        raise
    finally:
        split.process.terminate()
        split.process.wait()


def answers(address: str, port: int) -> bool:
    with socket.socket() as connection:
        connection.settimeout(2)
        return connection.connect_ex((address, port)) == 0


def split_trains_on_loopback_and_saves(cluster: Cluster) -> None:
    python = light_python(cluster.checkout)
    began = time.monotonic()
    with started(cluster, "wrong", "--gin_file=ppo.gin", "--env=CartPol-v1") as split:
        split.ends_with(2, "Did you mean 'CartPole-v1'")
        assert not split.root.exists()
    print(f"  a wrong env exits 2 ({time.monotonic() - began:.0f} s)")

    with started(cluster, "dqn", "--gin_file=dqn.gin", "--env=host_env:make", "--steps=1e8") as split:
        split.trains("from the host's env")
        server, learner = (inspect(split.containers()[role]) for role in ("replay", "train"))
        ((published,),) = server["NetworkSettings"]["Ports"].values()
        assert (published["HostIp"], bool(learner["HostConfig"]["PortBindings"])) == ("127.0.0.1", False)
        others = subprocess.check_output([python, "-c", OWN_ADDRESSES], text=True).split()
        assert others
        assert [one for one in ["127.0.0.1", *others] if answers(one, int(published["HostPort"]))] == ["127.0.0.1"]
        held = re.search(r"127\.0\.0\.1:\d+", split.output())[0]
        probe = [python.with_name("distrl"), "status", f"--server={held}", "--probe=collect-0"]
        subprocess.run(probe, check=True, stdout=subprocess.DEVNULL)  # The owner needs no key.
        for address in (held, f"127.0.0.1:{published['HostPort']}"):
            check_is_refused("host", address)
        docker("kill", server["Id"])
        wait("the server is restarted", lambda: "replay was ended by SIGKILL; restart 1" in split.output())
        wait("the collector is back", lambda: subprocess.run(probe, check=False, capture_output=True).returncode == 0)
        split.trains("through the server's new port")
        key = dict(entry.split("=", 1) for entry in server["Config"]["Env"])["DISTRL_KEY"]
        check_key_is_hidden(key, [server["Id"], learner["Id"]], split.folder)
        os.killpg(split.process.pid, signal.SIGINT)  # As a terminal does.
        split.ends_with(130, "split.py --root_dir=runs/dqn")
    assert not set(server["NetworkSettings"]["Networks"]) & set(docker("network", "ls", "--format={{.Name}}").split())
    summary = split.summary()
    assert (summary["status"], summary["train_steps"] > 0) == ("interrupted", True), summary
    assert (split.root / f"train/checkpoints/main/{summary['env_steps']:012}.npz").exists()
    assert any((split.root / "replay/snapshots").iterdir())
    assert (split.root / "eval/metrics.jsonl").exists()
    assert {path.stat().st_uid for path in split.root.rglob("*")} == {os.getuid()}


def split_resumes_after_kills(cluster: Cluster) -> None:
    flags = ["--gin_file=ppo.gin", "--env=host_env:make", "--num_collectors=2"]
    flags += ["--gin_bindings=Experiment.save_period=2000", "--gin_bindings=Runtime.heartbeat_timeout=15"]
    with started(cluster, "killed", *flags, "--steps=1e8") as split:
        split.trains("at first")
        docker("kill", split.containers()["replay"])
        wait("the server is restarted", lambda: "replay was ended by SIGKILL; restart 1" in split.output())
        docker("pause", split.containers()["train"])
        wait("a frozen learner is restarted", lambda: "train was ended by SIGKILL; restart 1" in split.output())
        split.trains("again")
        split.process.kill()
        split.process.wait()
        assert set(split.containers()) == {"replay", "train"}
    saved = max(int(path.stem) for path in split.root.glob("train/checkpoints/main/0*.npz"))
    (FOLDER / "own.key").write_text(secrets.token_hex(16))
    with started(cluster, "killed", *flags, f"--steps={saved + 20_000}", f"--key_file={FOLDER}/own.key") as split:
        split.ends_with(0, "Resuming the run")
        assert (split.summary()["status"], split.summary()["return_mean"] is None) == ("finished", False)
    play = [light_python(cluster.checkout).with_name("distrl"), "play", f"--root_dir={split.root}", "--json"]
    assert json.loads(subprocess.check_output(play, cwd=split.folder))["episodes"] == 10


def split_keeps_exit_codes(cluster: Cluster) -> None:
    bindings = ["Experiment.max_loss=1e-9", "Experiment.max_loss_patience=1"]
    bindings += ["PBT.size=2", "PBT.initial=None", "PBT.replaced_share=0"]
    flags = ["--gin_file=pbt_cartpole.gin", "--num_learners=2"]
    with started(cluster, "diverging", *flags, *(f"--gin_bindings={one}" for one in bindings)) as split:
        split.ends_with(3, "diverged")
        assert split.summary()["status"] == "diverged"
    flags = ["--gin_file=dqn_cartpole.gin", "--gin_bindings=Experiment.prefill='absent'"]
    with started(cluster, "refused", *flags, "--gin_bindings=Experiment.num_eval_envs=0") as split:
        split.ends_with(2, "distrl: replay: ")
        assert "absent" in split.output()
