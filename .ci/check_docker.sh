#!/usr/bin/env bash
# Runs docker-compose.yml on a real engine, and removes what it made. Skips where no engine answers.
#
# Usage: .ci/check_docker.sh [--full] [SCENARIO...]     --full adds the long scenarios
# Set DISTRL_BASE_IMAGE to an image that you have built on before, and its dependency layer is reused.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

if ! timeout 20 docker info &>/dev/null; then
  echo "Skipped: no Docker engine answers."
  exit 0
fi

install() {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1"
}

docker compose version &>/dev/null || command -v docker-compose >/dev/null || install docker-compose

export DISTRL_IMAGE=distrl-check-$$:latest
made=("$DISTRL_IMAGE")
scratch=$(mktemp -d)
remove_images() {
  # The stage that packages the source has no name. Only on a base made here is it known to be this script's.
  if [[ ${DISTRL_BASE_IMAGE:-} == "distrl-check-$$:base" ]]; then
    local base image
    base=$(docker images --quiet --no-trunc "$DISTRL_BASE_IMAGE")
    for image in $(docker images --quiet --filter dangling=true); do
      [[ $(docker history --quiet --no-trunc "$image" | tail -n 1) != "$base" ]] || made+=("$image")
    done
  fi
  docker rmi "${made[@]}" &>/dev/null || true
  rm -rf "$scratch"
}
trap remove_images EXIT

if [[ -z ${DISTRL_BASE_IMAGE:-} ]] && ! docker image inspect python:3.11-slim &>/dev/null; then
  if timeout 120 docker pull --quiet --platform linux/amd64 python:3.11-slim 2>/dev/null; then
    made+=(python:3.11-slim)
  else
    echo "python:3.11-slim can't be pulled, so debootstrap makes a base image."
    command -v debootstrap >/dev/null || install debootstrap
    # Where there is no registry, a package mirror is often within the host's reach only.
    export DISTRL_BASE_IMAGE=distrl-check-$$:base DISTRL_BUILD_NETWORK=host
    made+=("$DISTRL_BASE_IMAGE")
    tests/docker/make_base.sh "$DISTRL_BASE_IMAGE"
  fi
fi

# Scenarios of --full build these images.
export CHECK_SIMULATOR=distrl-check-$$:simulator CHECK_ENV_IMAGE=distrl-check-$$:env CHECK_FOLDER=$scratch
made+=("$CHECK_ENV_IMAGE-engine" "$CHECK_ENV_IMAGE" "$CHECK_SIMULATOR")
PATH=$PATH:$PWD/.uv/bin

python3 -m tests.docker.check "$@"
.ci/check_k8s.sh "$DISTRL_IMAGE" "$CHECK_ENV_IMAGE"
