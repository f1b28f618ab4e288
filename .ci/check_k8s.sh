#!/usr/bin/env bash
# Usage: check_k8s.sh [IMAGE [ENV_IMAGE]]
# Checks `distrl k8s` against a real control plane on loopback. Given an image that the Docker engine has, as the
# argument or as DISTRL_IMAGE, it also runs the pods' containers to a finished training. ENV_IMAGE is one that
# check_docker.sh has built on its simulator, whose env is then the one that trains.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

say() { printf 'check_k8s: %s\n' "$*" >&2; }

tools=${XDG_CACHE_HOME:-$HOME/.cache}/distrl/kubernetes
if [[ ! -e $tools/installed ]]; then
  if ! command -v micromamba >/dev/null; then
    say "skipped, because micromamba is needed to install the control plane."
    exit 0
  fi
  rm -rf "$tools"
  micromamba create --yes --quiet --prefix "$tools" --channel conda-forge kubernetes-server kubernetes-client etcd
  touch "$tools/installed"
fi

image=${1:-${DISTRL_IMAGE:-}}
if [[ -z $image ]]; then
  say "no image was named, so no container will run."
elif ! docker image inspect "$image" &>/dev/null; then
  say "no Docker engine has $image, so no container will run."
  image=
fi

env_image=${2:-}
[[ -n $image ]] && docker image inspect "$env_image" &>/dev/null || env_image=

[[ -x .venv/bin/distrl ]] || launch/bootstrap.sh dev
PATH=$PWD/.venv/bin:$PATH:$tools/bin
KUBERNETES_TOOLS=$tools/bin exec python -m tests.kubernetes.check ${image:+"$image"} ${env_image:+"$env_image"}
