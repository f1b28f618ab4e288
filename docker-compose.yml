# `docker compose up` trains PPO on CartPole into runs/, with TensorBoard on http://localhost:6006.
# docs/docker.md explains the DISTRL_* variables.

x-service: &service
  image: ${DISTRL_IMAGE:-distrl:latest}
  pull_policy: never
  # Reverb has no build for ARM.
  platform: linux/amd64
  environment: &environment
    DISTRL_GIN: ${DISTRL_GIN:-ppo_cartpole.gin}
    DISTRL_BINDINGS: ${DISTRL_BINDINGS:-}
    DISTRL_NAME: ${DISTRL_NAME:-}
    DISTRL_LEARNERS: ${DISTRL_LEARNERS:-1}
    DISTRL_WORKERS: ${DISTRL_WORKERS:-1}
    DISTRL_SHARDS: ${DISTRL_SHARDS:-1}
    DISTRL_COLLECTORS: ${DISTRL_COLLECTORS:-2}
    DISTRL_ENV_HOSTS: ${DISTRL_ENV_HOSTS:-0}
    DISTRL_USER: ${DISTRL_USER:-}
    # Unless you give a key, the first container to start makes one in this file, which only root can read.
    DISTRL_KEY: ${DISTRL_KEY:-}
    DISTRL_KEY_FILE: /distrl-key/key
    # Only docker/env.yml and torch.yml use these, and they empty this, so that they are never ignored in silence.
    DISTRL_UNUSED_ENV_IMAGE: ${DISTRL_ENV_IMAGE:-}${DISTRL_ENV_BASE_IMAGE:-}
  volumes:
    # Compose takes a bare name for a named volume, and no spelling makes it a folder in 1.29. These two are here only
    # so that its error gives the way out: 1.29 quotes the target, and later versions the source.
    - ${DISTRL_RUNS:-./runs}/start DISTRL_RUNS with ./../:/start DISTRL_RUNS with ./ to name a folder:ro
    - ${DISTRL_CODE:-.}/start DISTRL_CODE with ./../:/start DISTRL_CODE with ./ to name a folder:ro
    - ${DISTRL_RUNS:-./runs}:/runs
    - ${DISTRL_CODE:-.}:/work:ro
    - key:/distrl-key
  # distrl-service restarts a role after any crash, but not after exit 2 or 3. Docker's policies can't tell them apart.
  restart: "no"
  # distrl-service is root only to read the key and to hand the results folder to the host's user, who runs the roles.
  user: "0:0"
  cap_drop: [ALL]
  cap_add: [CHOWN, DAC_OVERRIDE, SETGID, SETUID]
  security_opt: ["no-new-privileges:true"]
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"]
  stop_grace_period: 2m

x-health: &health
  interval: 15s
  timeout: 15s
  retries: 3
  start_period: 2m

services:
  replay:
    <<: *service
    command: [distrl-service, replay]
    healthcheck:
      <<: *health
      test: [CMD, distrl-service, --probe, replay]
    build:
      context: .
      dockerfile: docker/Dockerfile
      network: ${DISTRL_BUILD_NETWORK:-default}
      args:
        BASE_IMAGE: ${DISTRL_BASE_IMAGE:-python:3.11-slim}
        EXTRAS: ${DISTRL_EXTRAS:-}

  # Roles may start in any order. depends_on makes the server stop last, so that it takes their last steps.
  train:
    <<: *service
    command: [distrl-service, train]
    healthcheck:
      <<: *health
      test: [CMD, distrl-service, --probe, train]
    depends_on: [replay]

  collect:
    <<: *service
    command: [distrl-service, collect]
    healthcheck:
      <<: *health
      test: [CMD, distrl-service, --probe, collect]
    depends_on: [replay]
    deploy:
      replicas: ${DISTRL_COLLECTORS:-2}

  # For central inference. These never talk to the server, so the collector's health stands for theirs.
  env:
    <<: *service
    command: [distrl-service, env]
    healthcheck:
      disable: true
    depends_on: [collect]
    deploy:
      replicas: ${DISTRL_ENV_HOSTS:-0}

  eval:
    <<: *service
    command: [distrl-service, eval]
    healthcheck:
      <<: *health
      test: [CMD, distrl-service, --probe, eval]
    depends_on: [replay]

  tensorboard:
    <<: *service
    command: [distrl-service, tensorboard]
    environment:
      <<: *environment
      DISTRL_KEY: ""
      DISTRL_KEY_FILE: ""
    healthcheck:
      <<: *health
      test: [CMD, distrl-service, --probe, tensorboard]
    depends_on: [replay]
    ports: ["127.0.0.1:${DISTRL_TENSORBOARD_PORT:-6006}:6006"]

volumes:
  key:
