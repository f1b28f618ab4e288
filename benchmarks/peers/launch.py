"""Each peer's best settings, and how to run it once."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers.install import OLDER_JAX_PATH, RL_TOOLS, ROOT, peers_python, venv_python
from benchmarks.peers.workloads import Job
from distrl.system.libraries import XLA_FLAGS
from distrl.system.machine import cpu_has_bfloat16

MODULES = {
    "sbx": "baselines",
    "sb3": "baselines",
    "sample-factory": "factory",
    "tf-agents": "stock",
    "rltools": "rl_tools",
    "rsl-rl": "rsl",
    "pufferlib": "puffer",
}

# Handing each small call to another thread costs more than it hides: 21k against 33k steps/s on `ppo`.
_JAX = {"environment": {"JAX_CPU_ENABLE_ASYNC_DISPATCH": "false"}}
# About a tenth quicker on `ppo` and `dqn`, but a quarter slower on SAC.
_OLDER_JAX = {
    "older_jax": True,
    "environment": _JAX["environment"] | {"XLA_FLAGS": "--xla_cpu_use_thunk_runtime=false"},
}
# The flags that distrl gives XLA, up to its tile size. A tenth quicker on `dqn`, and no quicker on `ppo`.
_SHARED_FLAGS = XLA_FLAGS.partition(",xla_llvm_ir_gemm_tile_size")[0]
_XLA_AS_IN_DISTRL = {
    "environment": _JAX["environment"] | {"XLA_FLAGS": f"{_OLDER_JAX['environment']['XLA_FLAGS']} {_SHARED_FLAGS}"}
}
# How distrl's roles set glibc's allocator. It makes RSL-RL a quarter quicker, and PufferLib two fifths.
_KEEPS_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(256 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}
_SMALL_TORCH, _LARGE_TORCH = ({"fused_adam": True, "threads": threads} for threads in (1, 2))
_SMALL_MKL, _LARGE_MKL = ({"environment": {"MKL_NUM_THREADS": threads}} for threads in "12")
# Two asynchronous workers made 15.6k steps/s on `ppo`, against 16.7k. They also hold the learner to one thread.
_SERIAL = {"serial_mode": True, "async_rl": False, "num_workers": 1, "worker_num_splits": 1, "batched_sampling": True}
# By workload and peer, for two cores. `train_freq` is the steps of each env between runs of updates.
SETTINGS: dict[str, dict[str, dict]] = {
    "ppo": {
        "sbx": _OLDER_JAX,
        "sb3": _SMALL_TORCH,
        "sample-factory": _SERIAL | {"environment": {"OMP_NUM_THREADS": "1"}},
        "tf-agents": {"intra_op_threads": 1, "inter_op_threads": 2},
    },
    "dqn": {
        # 256 updates in a call. 512, as in distrl's preset, is slower.
        "sbx": _OLDER_JAX | _XLA_AS_IN_DISTRL | {"train_freq": 64},
        "sb3": _SMALL_TORCH | {"train_freq": 16},
        "tf-agents": {"intra_op_threads": 1, "inter_op_threads": 2, "train_freq": 16},
    },
    "sac": {
        "sbx": _JAX | {"train_freq": 2},
        "sb3": _LARGE_TORCH | {"train_freq": 1},
        "tf-agents": {"intra_op_threads": 1, "inter_op_threads": 2, "train_freq": 2},
        "rltools": _LARGE_MKL,
    },
    "sac_small": {
        "sbx": _JAX | {"train_freq": 2},
        "sb3": _SMALL_TORCH | {"train_freq": 1},
        "rltools": _SMALL_MKL,
    },
    "pong": {
        "sbx": _JAX,
        "sb3": _LARGE_TORCH | {"channels_last": True, "subprocesses": True},
        "sample-factory": _SERIAL,
    },
    # Both are slower with torch.compile. distrl's layers of 64 stay in float32, so `cartpoles` has that on both sides.
    "robots": {"rsl-rl": {"threads": 2, "mixed": cpu_has_bfloat16()}},
    "cartpoles": {"pufferlib": {"threads": 2}},
    "lunarlander": {"sbx": _OLDER_JAX, "sb3": _SMALL_TORCH},
    "pendulum": {"sbx": _JAX | {"train_freq": 32}, "sb3": _SMALL_TORCH | {"train_freq": 32}, "rltools": _SMALL_MKL},
    "sleepy": {"sb3": {}},
}
# Where distrl has mixed precision by default, so has Stable-Baselines3. The other peers here have none on a CPU.
for _name in ("sac", "pong"):
    SETTINGS[f"{_name}_float32"] = SETTINGS[_name]
    SETTINGS[_name] = SETTINGS[_name] | {"sb3": SETTINGS[_name]["sb3"] | {"autocast": cpu_has_bfloat16()}}
_GRACE_SECONDS = 180


def _python(peer: str) -> str:
    if peer == "rltools":
        return venv_python(peer, RL_TOOLS)
    return sys.executable if peer == "tf-agents" else peers_python()


def run_peer(peer: str, workload: str, seed: int, seconds: float, settings: dict) -> dict:
    """Returns what `Job.report` wrote."""
    if peer == "rltools" and seconds:
        run_peer(peer, workload, seed, 0, settings)  # It compiles, which is not held against it.
    python = _python(peer)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | _KEEPS_MEMORY | settings.get("environment", {})
    if settings.get("older_jax"):
        environment["PYTHONPATH"] = str(OLDER_JAX_PATH)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        job = json.dumps(dataclasses.asdict(Job(peer, workload, seed, seconds, settings, time.time(), folder)))
        command = [python, "-m", f"benchmarks.peers.{MODULES[peer]}", job]
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds + _GRACE_SECONDS)
        finally:
            # A worker that outlived its trainer would slow the next run.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if not (result := Path(folder) / "result.json").exists():
            output.seek(0)
            raise RuntimeError(f"{peer} on {workload} ended with {process.returncode}:\n{output.read()[-3000:]}")
        return json.loads(result.read_text()) | {"settings": settings}
