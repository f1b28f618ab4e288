"""Installs the peers into an environment of their own, once for each set of pins."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PREFIX = ROOT / ".peers" / "env"
# PyPI's torch brings gigabytes of CUDA with it.
CONDA = ("python=3.11", "pytorch-cpu=2.13.0", "numpy=2.4.6", "pip")
PIP = (
    "sbx-rl==0.28.0",
    "stable-baselines3==2.9.2",
    "jax==0.10.2",
    "jaxlib==0.10.2",
    "flax==0.12.8",
    "optax==0.2.9",
    "tfp-nightly==0.26.0.dev20261211",
    # The envs, as distrl has them.
    "gymnasium==1.3.0",
    "ale-py==0.12.1",
    "box2d==2.3.10",
    "opencv-python-headless==4.11.0.86",
    "pygame-ce==2.5.8",
    # What Sample Factory imports.
    "colorlog==6.12.0",
    "faster-fifo==1.5.2",
    "psutil==7.2.2",
    "signal-slot-mp==1.0.5",
    "tensorboardx==2.6.5",
    "threadpoolctl==3.8.0",
    "rsl-rl-lib==6.1.0",
    "tensordict==0.16.2",
    # What PufferLib's trainer imports.
    "nvidia-ml-py==13.620.70",
    "pyro-ppl==1.9.2",
    "rich-argparse==1.8.0",
)
# They ask for gymnasium 0.29, whose envs and Atari wrappers differ from everyone else's, but they train on 1.3.
PIP_WITHOUT_DEPENDENCIES = ("sample-factory==2.1.1", "pufferlib-core==3.0.23")
# The last JAX with XLA's older CPU runtime, which is quicker on small networks. A run opts in through PYTHONPATH.
OLDER_JAX = ("jax==0.6.2", "jaxlib==0.6.2", "flax==0.10.7", "optax==0.2.5", "chex==0.1.90", "toolz==1.2.0")
OLDER_JAX_PATH = PREFIX / "older-jax"
# What the authors' DreamerV3 imports, with the JAX that it pins.
DREAMER = ("jax==0.4.33", "numpy<2", "chex", "einops", "elements", "ninjax", "optax", "portal", "ruamel.yaml", "scope")
# Its MKL would clash with torch's. It compiles each configuration, with the C++ compiler that it finds.
RL_TOOLS = ("rltools[mkl]==2.2.1", "gymnasium==1.3.0", "numpy==2.4.6")


def venv_python(name: str, pins: tuple[str, ...]) -> str:
    folder = PREFIX.with_name(name)
    python, stamp = str(folder / "bin" / "python"), folder / "pins.txt"
    if not (stamp.exists() and stamp.read_text() == "\n".join(pins)):
        subprocess.run([sys.executable, "-m", "venv", "--clear", str(folder)], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *pins], check=True)
        stamp.write_text("\n".join(pins))
    return python


@functools.cache
def distrl_beside_peers() -> str:
    """Adds a light install of this checkout to the peers' environment, and returns its command."""
    install = [peers_python(), "-m", "pip", "install", "--quiet", "--no-cache-dir", "--editable", str(ROOT)]
    subprocess.run(install, check=True, env=os.environ | {"DISTRL_LIGHT": "1"})
    return str(PREFIX / "bin" / "distrl")


def peers_python() -> str:
    python, stamp = str(PREFIX / "bin" / "python"), PREFIX / "pins.txt"
    pins = "\n".join((*CONDA, *PIP, *PIP_WITHOUT_DEPENDENCIES, *OLDER_JAX))
    if stamp.exists() and stamp.read_text() == pins:
        return python
    if not (conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)):
        sys.exit(
            "The peers need conda-forge's pytorch-cpu, but micromamba, mamba and conda are not on PATH. Install one."
        )
    print(f"Installing the peers into {PREFIX}. This takes a few minutes, once.", flush=True)
    shutil.rmtree(PREFIX, ignore_errors=True)
    create = [conda, "create", "--yes", "--quiet", f"--prefix={PREFIX}", "--override-channels", "--channel=conda-forge"]
    install = [python, "-m", "pip", "install", "--quiet"]
    for command in (
        [*create, *CONDA],
        [*install, *PIP],
        [*install, "--no-deps", *PIP_WITHOUT_DEPENDENCIES],
        [*install, "--no-deps", f"--target={OLDER_JAX_PATH}", *OLDER_JAX],
    ):
        subprocess.run(command, check=True)
    stamp.write_text(pins)
    return python
