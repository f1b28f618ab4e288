# Build from the repository root: docker build -f docker/Dockerfile -t distrl .

# Any Linux x86-64 image with Python 3.10 or 3.11, its venv module and its shared library, which Reverb links to.
# Or an image that was built on this one: its packages stay, and its distrl is replaced.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
USER 0:0
# HOME is /tmp because the user may have any uid, and the root filesystem may be read-only.
ENV PATH=/opt/distrl/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN if [ -d /opt/distrl ]; then pip uninstall --yes distrl; else python3 -m venv /opt/distrl; fi \
 && install -d -m 1777 /work
WORKDIR /work

FROM base AS package
COPY constraints.txt /source/
COPY distrl/engine/pins.txt /source/distrl/engine/
RUN pip install --constraint /source/constraints.txt --upgrade packaging setuptools wheel
COPY . /source/
# Names from extras_require in setup.py, separated by commas.
ARG EXTRAS=
RUN pip install --no-build-isolation --no-deps --no-warn-script-location --root /staged /source \
 && chmod -R a+rX /staged \
 && python /source/docker/requirements.py /staged/opt/distrl/lib/*/site-packages/*.dist-info "$EXTRAS" >/source/requirements.txt

# The cache goes by the content of these two files, so no other change to the source installs TensorFlow again.
FROM base AS dependencies
COPY --from=package /source/constraints.txt /source/requirements.txt /opt/distrl/
COPY distrl/engine/pins.txt /opt/distrl/distrl/engine/
# Without bytecode, roles take twice as long to start. Some packages ship files that don't compile and are never imported.
RUN pip install --no-compile --constraint /opt/distrl/constraints.txt --requirement /opt/distrl/requirements.txt \
 && rm -rf /opt/distrl/lib/*/site-packages/tensorflow/include \
 && (python -W ignore -m compileall -qq -j 0 /opt/distrl/lib || true)

FROM dependencies
COPY --from=package /staged/opt/distrl /opt/distrl
# GKE mounts the NVIDIA driver there, and leaves it to the image to look.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
USER 1000:1000
CMD ["distrl", "--help"]
