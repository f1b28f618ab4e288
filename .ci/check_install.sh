#!/usr/bin/env bash
# Checks that distrl works without its checkout: installed from a wheel, and from a git URL (which sees HEAD only).
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
"$root/launch/bootstrap.sh" dev
python=$root/.venv/bin/python

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
PATH=$PATH:$root/.uv/bin

say() { printf 'check_install: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }

install_into() {
  local venv=$1
  shift
  if command -v uv >/dev/null && "$python" -m venv --without-pip "$venv" &&
    uv pip install --quiet --python "$venv/bin/python" "$@"; then
    return
  fi
  "$python" -m venv --clear "$venv"
  "$venv/bin/python" -m pip install --quiet "$@"
}

check_help() {
  local venv=$1 name
  # A stand-in that ends the process is noticed even if the import is guarded or its output hidden.
  mkdir -p tripwire
  echo 'import os; os._exit(97)' >tripwire/tensorflow.py
  for name in distrl distrl-replay distrl-train distrl-collect distrl-eval; do
    local status=0
    PYTHONPATH=$scratch/tripwire timeout 60 "$venv/bin/$name" --help >help.txt || status=$?
    ((status != 97)) || die "$name --help imports TensorFlow."
    ((status == 0)) || die "$name --help exited with $status."
    [[ -s help.txt ]] || die "$name --help printed nothing."
  done
}

check_preset() {
  local venv=$1
  timeout --kill-after=30 300 "$venv/bin/distrl" run --gin_file=ppo_cartpole.gin --steps=2000 --root_dir="$venv-run" ||
    die "distrl run exited with $?."
  "$python" -c 'import json, sys; sys.exit(json.load(sys.stdin)["status"] != "finished")' <"$venv-run/summary.json" ||
    die "the run did not finish: $(<"$venv-run/summary.json")"
}

check() {
  local venv=$scratch/$1
  shift
  install_into "$venv" "$@"
  check_help "$venv"
  check_preset "$venv"
  rm -rf "$venv"
}

say "from a wheel, at the tested versions"
# With neither --sdist nor --wheel, the wheel is built from the sdist, so both are checked.
"$python" -m build --outdir dist "$root" &>build.log || die "the build failed: $(<build.log)"
check wheel --constraint "$root/constraints.txt" dist/*.whl

say "from a git URL, at the newest versions that setup.py allows"
url=$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")
check git "git+$url"

say "passed"
