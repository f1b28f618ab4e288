import subprocess
import time

from distrl.monitoring import explain
from tests.cluster import SCRIPTS, SMALL_DQN, TIMEOUT, as_flags

# Three times what is promised, since tests share their cores.
EXIT_SECONDS = 30.0


def faulty_dqn(*bindings):
    return as_flags(*SMALL_DQN, "Experiment.env = 'tests.faults.envs:Faulty-v0'", *bindings)


def distrl_status(address, *flags, **options):
    command = [SCRIPTS / "distrl", "status", f"--server={address}", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False, **options)


def board_entry(cluster, process):
    """What the server knows of a role that is alive, or an empty dict."""
    status = cluster.status()
    roles = [role for kind in ("train", "collect", "eval") for role in explain.alive(status, kind)] if status else []
    return next((role for role in roles if role["pid"] == process.pid), {})


def seconds_to_exit(cluster, *processes):
    began = time.monotonic()
    cluster.wait(*processes)
    return time.monotonic() - began


def rises(rows):
    counts = [row["env_steps"] for row in rows]
    return counts == sorted(counts)
