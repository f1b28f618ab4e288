#!/usr/bin/env bash
# Makes .venv in the checkout and installs distrl in it, editable, at the versions in constraints.txt.
# Does nothing when that is already done.
#
# Usage: launch/bootstrap.sh [EXTRA...]     for example: launch/bootstrap.sh dev gpu
set -euo pipefail

say() { printf 'bootstrap: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }

if [[ $(uname -sm) != "Linux x86_64" ]]; then
  die "Reverb runs only on Linux x86-64, and this is $(uname -sm). Use Docker, from the checkout:
  docker compose up
Or, to keep your env on this machine: pip install . && python launch/split.py --gin_file=ppo_cartpole.gin"
fi

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
venv=$PWD/.venv
state=$venv/.bootstrap
extras=$(IFS=,; echo "$*")
# The path counts because a venv's scripts and an editable install both record it.
fingerprint=$({ pwd; cat setup.py constraints.txt distrl/engine/pins.txt; } | sha256sum)

holds_fingerprint() { [[ -f $1 && $(<"$1") == "$fingerprint" ]]; }

is_current() {
  [[ -x $venv/bin/python && -x $venv/bin/distrl ]] || return 1
  for part in base "$@"; do
    holds_fingerprint "$state/installed-$part" || return 1
  done
}

# Runs the interpreter, because a pyenv shim can exist and still fail.
is_supported() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 10), (3, 11)])' 2>/dev/null; }

find_python() {
  for candidate in python3.11 python3.10 python3 python "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[10]*/bin/python; do
    if is_supported "$candidate"; then
      "$candidate" -c 'import sys; print(sys.executable)'
      return
    fi
  done
  return 1
}

# Some systems ship Python with pip but no venv, and some the other way round.
install_uv() {
  say "installing uv in $PWD/.uv"
  for candidate in "$@" python3 python; do
    rm -rf .uv
    if "$candidate" -m pip install --quiet --only-binary :all: --target .uv uv ||
      { "$candidate" -m venv .uv && .uv/bin/python -m pip install --quiet --only-binary :all: uv; }; then
      return
    fi
  done &>/dev/null
  return 1
}

has_uv() { uv --version &>/dev/null; }

make_venv() {
  say "making $venv from ${python:-a Python that uv provides}"
  rm -rf "$venv"
  # --seed adds pip, for the fallback below and for users who add their own envs.
  if has_uv && uv venv --quiet --no-project --seed --python "${python:->=3.10,<3.12}" "$venv"; then
    return
  fi
  [[ -n $python ]] || die "Reverb needs Python 3.10 or 3.11. Neither is on PATH, and uv could not provide one.
Install either of them, or uv, and run this again."
  "$python" -m venv --clear "$venv" ||
    die "$python could not make a venv. Install uv, or Python's venv module (python3-venv on Debian and Ubuntu)."
}

install_project() {
  local arguments=(--constraint constraints.txt --editable ".${extras:+[$extras]}" "$@")
  say "installing distrl${extras:+[$extras]}"
  # uv is several times faster, but ignores pip's settings for mirrors and certificates.
  if has_uv && uv pip install --quiet --python "$venv/bin/python" "${arguments[@]}"; then
    return
  fi
  say "using pip, which takes a few minutes"
  "$venv/bin/python" -m pip --version &>/dev/null || "$venv/bin/python" -m ensurepip >&2
  "$venv/bin/python" -m pip install --quiet "${arguments[@]}" >&2 || die "the install failed; pip's reason is above."
}

# uv compiles nothing, and where Python may not cache bytecode TensorFlow then takes twice as long to import.
compile_dependencies() {
  say "byte-compiling dependencies"
  # Some packages ship files that don't compile and are never imported.
  "$venv/bin/python" -W ignore -m compileall -qq -j 0 "$venv/lib" distrl || true
}

is_current "$@" && exit 0

# Scripts started together must not install over each other.
if command -v flock >/dev/null; then
  exec 9<.
  flock 9
  is_current "$@" && exit 0
fi

python=$(find_python) || python=
PATH=$PATH:$PWD/.uv/bin
has_uv || install_uv ${python:+"$python"} || say "could not install uv"

repair=()
if [[ -s $state/location && $(<"$state/location") != "$PWD" ]]; then
  make_venv
elif [[ -f $venv/pyvenv.cfg ]] && is_supported "$venv/bin/python"; then
  # After an interrupted install, packages can look installed and not work.
  [[ ! -e $state/unfinished ]] || repair=(--force-reinstall)
elif [[ -f $venv/pyvenv.cfg && ! -d $state ]] && version=$("$venv/bin/python" --version 2>&1); then
  die "$venv holds $version, but Reverb needs 3.10 or 3.11. Move or delete it, and run this again."
else
  make_venv
fi

mkdir -p "$state"
pwd >"$state/location"
: >"$state/unfinished"
install_project "${repair[@]}"
rm "$state/unfinished"
compile_dependencies
for part in base "$@"; do
  echo "$fingerprint" >"$state/installed-$part"
done
