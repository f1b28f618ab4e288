#!/usr/bin/env bash
# Checks the light install where users have it: on Python 3.13, beside torch, NumPy 2, IPython and the newest gymnasium.
# It is installed from a wheel, and from a git URL (which sees HEAD only). Arguments go to pytest.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
"$root/launch/bootstrap.sh" dev
tools=$root/.venv/bin

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH DISTRL_ENGINE

say() { printf 'check_light: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }

command -v micromamba >/dev/null || die "this needs micromamba, for conda-forge's Python 3.13 and pytorch-cpu."
micromamba create --quiet --yes --prefix "$scratch/user" --channel conda-forge python=3.13 pip pytorch-cpu 'numpy>=2' ipython
python=$scratch/user/bin/python
"$tools/python" -m build --outdir dist "$root" &>build.log || die "the build failed: $(<build.log)"

say "its size, alone"
"$python" -m venv alone
alone/bin/pip install --quiet dist/*.whl
megabytes=$(du --summarize --block-size=MB alone | grep -o '^[0-9]*')
say "$megabytes MB"
((megabytes < 250)) || die "the light install must stay under 250 MB."

# The engine is built once, by the first test. uv keeps the cache that it has.
export UV_CACHE_DIR=${UV_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uv}
export XDG_CACHE_HOME=$scratch/cache LIGHT_PYTHON=$python

check() {
  "$python" -m pip install --quiet "$1"
  shift
  "$python" -m pip check
  (cd "$root" && "$tools/pytest" --quiet --timeout=900 tests/light/check.py "$@")
  "$python" -m pip uninstall --quiet --yes distrl
}

say "from a wheel"
check "$(echo dist/*.whl)[sweep]" "$@"
say "from a git URL"
check "git+$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")" -k torch
say "passed"
