# Gives the learner this host's GPUs, through the NVIDIA Container Toolkit:
#   DISTRL_EXTRAS=gpu docker compose -f docker-compose.yml -f docker/gpu.yml up --build
#   docker compose -f docker-compose.yml -f docker/torch.yml -f docker/gpu.yml up

services:
  train:
    environment:
      DISTRL_GPUS: ${DISTRL_GPUS:-1}
      CUDA_CACHE_PATH: /runs/.cuda-cache
    # NCCL outgrows a container's own 64 MB. Only what is used takes memory.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
