#!/usr/bin/env bash
# Installs the lowest version of everything that setup.py names, on Python 3.10, and runs short jobs with it.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
cd "$root"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE DISTRL_ENGINE DISTRL_LIGHT
PATH=$PATH:$root/.uv/bin

say() { printf 'check_bounds: %s\n' "$*" >&2; }

if ! command -v uv >/dev/null; then
  python3 -m pip install --quiet --only-binary :all: --target "$scratch/uv" uv
  PATH=$PATH:$scratch/uv/bin
fi

if python=$(uv python find --no-project --system 3.10 2>/dev/null); then
  say "using $python"
elif command -v micromamba >/dev/null; then
  micromamba create --yes --quiet --prefix "$scratch/python" --channel conda-forge python=3.10
  python=$scratch/python/bin/python
else
  python=3.10 # uv fetches it.
fi

# All but dev, which has no bounds, gpu, whose 2 GB of CUDA libraries TensorFlow pins itself, and robotics, which would
# hide the bound of the mujoco extra.
extras=(atari box2d minari minigrid mujoco multiagent notebook onnx plot prometheus video)
uv venv --quiet --no-project --python "$python" "$scratch/venv"
install=(uv pip install --quiet --python "$scratch/venv/bin/python")
# Only what a requirements file names counts as direct.
"${install[@]}" --resolution lowest-direct --requirements setup.py "${extras[@]/#/--extra=}"
"${install[@]}" --no-deps --editable .
uv pip check --quiet --python "$scratch/venv/bin/python"

cd "$scratch"
PATH=$scratch/venv/bin:$PATH python "$root/tests/bounds/check.py" "${extras[@]}"
say "passed in $SECONDS s"
