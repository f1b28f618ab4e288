# Runs collectors and eval in an image of their own, which is built on the one that has your env:
#   DISTRL_ENV_BASE_IMAGE=my-simulator docker compose -f docker-compose.yml -f docker/env.yml up
# It is a second file because Compose 1.29 can't default one variable to another.

x-in-use: &in-use
  environment:
    DISTRL_UNUSED_ENV_IMAGE: ""

x-with-env: &with-env
  <<: *in-use
  image: ${DISTRL_ENV_IMAGE:-distrl-env:latest}
  platform: ${DISTRL_ENV_PLATFORM:-linux/amd64}

services:
  replay: *in-use
  train: *in-use
  tensorboard: *in-use

  collect:
    <<: *with-env
    build:
      context: .
      dockerfile: docker/env.Dockerfile
      network: ${DISTRL_BUILD_NETWORK:-default}
      args:
        BASE_IMAGE: ${DISTRL_ENV_BASE_IMAGE:-python:3.13-slim}
        PYTHON: ${DISTRL_ENV_PYTHON:-python3}
        EXTRAS: ${DISTRL_ENV_EXTRAS:-}
        ENGINE: ${DISTRL_ENV_ENGINE:-}

  eval:
    <<: *with-env
    # So that the image is built before Compose looks for it.
    depends_on: [replay, collect]

  env:
    <<: *with-env
