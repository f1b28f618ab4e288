#!/usr/bin/env bash
# Sets up .venv with the dev extra if need be, then runs pytest from the checkout's root with the given arguments.
# With none, it leaves out the tests marked `slow`, so as to stay under 8 minutes on two cores.
# `fast` runs only the files in tests/fast.txt, in under a minute.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
launch/bootstrap.sh dev

export PATH=$PWD/.venv/bin:$PATH
(($#)) || set -- -m 'not slow'
[[ $1 != fast ]] || set -- -m 'not slow' @tests/fast.txt "${@:2}"
# Many tests spend their time waiting on processes, and those of one file share runs.
exec pytest --numprocesses=2 --dist=loadfile "$@"
