# Adds distrl's collector, eval and learner on torch to an image that has your env. Build from the repository root:
#   docker build -f docker/env.Dockerfile --build-arg BASE_IMAGE=my-simulator -t distrl-env .

# Any Linux image with sh, and Python 3.10 or later.
ARG BASE_IMAGE=python:3.13-slim
FROM ${BASE_IMAGE}
USER 0:0

# PYTHON is the one that has your env. EXTRAS are names from extras_require in setup.py, separated by commas.
# ENGINE=1 adds the engine, for a policy that acts with TensorFlow.
ARG PYTHON=python3 EXTRAS= ENGINE=
COPY . /opt/distrl/source/
RUN "$PYTHON" /opt/distrl/source/docker/install_light.py "$EXTRAS" "$ENGINE"

# HOME is /tmp because the user may have any uid, and the root filesystem may be read-only.
ENV PATH=$PATH:/opt/distrl/bin HOME=/tmp PYTHONUNBUFFERED=1 DISTRL_ENGINE=${ENGINE:+/opt/distrl/engine}
# torch asks for the user's name, which such a uid lacks. GKE leaves it to the image to look for the NVIDIA driver.
ENV USER=${USER:-distrl} LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
WORKDIR /work
USER 1000:1000
RUN distrl --version || { echo "Roles don't run as root. Let every user read and run $PYTHON and its packages."; exit 1; }
# Kubernetes would skip the base's entrypoint, so compose does too.
ENTRYPOINT []
CMD ["distrl", "--help"]
