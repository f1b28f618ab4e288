#!/usr/bin/env bash
# Sets up .venv with the dev extra if need be, then runs pytest from the checkout's root with the given arguments.
# With none, it leaves out the tests marked `slow`, so as to stay under 8 minutes on two slow cores.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
launch/bootstrap.sh dev

export PATH=$PWD/.venv/bin:$PATH
(($#)) || set -- -m 'not slow'
# Many tests spend their time waiting on processes, and those of one file share runs.
exec pytest --numprocesses=2 --dist=loadfile "$@"
