#!/usr/bin/env bash
# Runs the tests that need torch, with the given arguments for pytest. They have a light install, as users of torch do,
# in .torch-env, which this makes if need be. Their engine is .venv.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
launch/bootstrap.sh dev

prefix=$PWD/.torch-env
fingerprint=$({ pwd; cat setup.py tests/run_torch.sh; } | sha256sum)
if [[ $(cat "$prefix/.installed" 2>/dev/null) != "$fingerprint" ]]; then
  command -v micromamba >/dev/null || { echo "This needs micromamba, for conda-forge's CPU build of torch." >&2; exit 1; }
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge python=3.13 pip pytorch-cpu 'numpy>=2'
  "$prefix/bin/python" -m pip install --quiet --editable '.[torch,onnx,multiagent,tables]' pytest pytest-timeout pytest-xdist
  echo "$fingerprint" >"$prefix/.installed"
fi

export PATH=$prefix/bin:$PATH DISTRL_ENGINE=$PWD/.venv
(($#)) || set -- tests/with_torch --numprocesses=2 --dist=loadfile
exec pytest "$@"
