#!/usr/bin/env bash
# Sets up .venv if need be, then trains on this machine. Arguments go to `distrl run`.
#
#   launch/local.sh                               PPO on CartPole, into runs/ppo_cartpole
#   launch/local.sh --gin_file=sac_pendulum.gin   another preset, into runs/sac_pendulum
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
"$root/launch/bootstrap.sh"

# --gin_file accumulates, so the default must be left out rather than overridden.
preset=(--gin_file=ppo_cartpole.gin)
for argument in "$@"; do
  [[ $argument =~ ^--?gin_file(=|$) ]] && preset=()
done

export PATH=$root/.venv/bin:$PATH
exec distrl run "${preset[@]}" "$@"
