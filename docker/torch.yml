# Trains with torch. Every role but the server runs in an image that is built on the one with your env and your torch:
#   DISTRL_ENV_BASE_IMAGE=my-simulator docker compose -f docker-compose.yml -f docker/torch.yml up
# It takes the place of env.yml, and reads the same variables. An image without torch gets it from pip.

x-on-torch: &on-torch
  environment:
    DISTRL_BACKEND: torch
    DISTRL_UNUSED_ENV_IMAGE: ""

x-with-torch: &with-torch
  <<: *on-torch
  image: ${DISTRL_ENV_IMAGE:-distrl-torch:latest}
  platform: ${DISTRL_ENV_PLATFORM:-linux/amd64}

services:
  replay: *on-torch
  tensorboard: *on-torch

  train:
    <<: *with-torch
    build:
      context: .
      dockerfile: docker/env.Dockerfile
      network: ${DISTRL_BUILD_NETWORK:-default}
      args:
        BASE_IMAGE: ${DISTRL_ENV_BASE_IMAGE:-python:3.13-slim}
        PYTHON: ${DISTRL_ENV_PYTHON:-python3}
        EXTRAS: torch,${DISTRL_ENV_EXTRAS:-}

  # These depend on train so that the image is built before Compose looks for it.
  collect:
    <<: *with-torch
    depends_on: [replay, train]

  eval:
    <<: *with-torch
    depends_on: [replay, train]

  env:
    <<: *with-torch
