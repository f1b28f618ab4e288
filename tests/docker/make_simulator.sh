#!/usr/bin/env bash
# Makes a user's image: an env that exists nowhere else, on Python 3.13 with packages that are not the newest.
# As in many real ones, that Python is not on PATH, and there is an entrypoint and a user.
#
# Usage: tests/docker/make_simulator.sh TAG BASE_IMAGE FOLDER     FOLDER/python is a conda prefix with that Python
set -euo pipefail

tag=$1 base=$2 folder=$3
# Some storage drivers walk every file at every step of a build.
rm -rf "$folder"/python/{include,man,share,lib/{tcl*,tk*,terminfo,python3.13/{idlelib,test,config-*}}}

cat >"$folder/simulator.py" <<'PYTHON'
import importlib.util
import sys

import gymnasium
import numpy


def make(distrl_role, distrl_index):
    versions = f"Python {sys.version_info.minor}, NumPy {numpy.__version__}"
    print(f"seat {distrl_role} {distrl_index}: {versions}, TensorFlow {importlib.util.find_spec('tensorflow')}")
    return gymnasium.make("CartPole-v1")
PYTHON

docker build --quiet --network "${DISTRL_BUILD_NETWORK:-default}" --tag "$tag" --file - "$folder" <<DOCKERFILE
FROM $base
COPY python /opt/simulator
COPY simulator.py /app/
RUN /opt/simulator/bin/python -m pip install --no-cache-dir --no-compile numpy==2.2.6 gymnasium==1.3.0
WORKDIR /app
USER 555
ENTRYPOINT ["false"]
DOCKERFILE
