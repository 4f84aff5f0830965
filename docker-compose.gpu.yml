# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
# Needs the NVIDIA Container Toolkit. The _GPUS variables choose each service's cards, such as `0` and `1,2`.

x-build: &build
  args:
    TORCH_VERSION: ${TORCH_VERSION:-2.11.0}  # the one that has run on GPUs
    EXTRAS: gpu-jpeg

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  key:
    build: *build

  encoder:
    build: *build
    deploy: *gpus
    environment:
      CUDA_VISIBLE_DEVICES: ${ENCODER_GPUS:-0}

  prefill:
    build: *build
    deploy: *gpus
    shm_size: &shared 8g  # NCCL's buffers do not fit a container's 64 MB
    environment:
      CUDA_VISIBLE_DEVICES: ${PREFILL_GPUS:-1}  # not the language service's: each engine's cache fills its card
    depends_on:
      encoder:
        condition: service_healthy

  llm:
    build: *build
    deploy: *gpus
    shm_size: *shared
    environment:
      CUDA_VISIBLE_DEVICES: ${LLM_GPUS:-0}
    depends_on:
      # The KV cache takes what is left of a GPU, so towers that share one are loaded first.
      encoder:
        condition: service_healthy

  llm-2:
    build: *build
    deploy: *gpus
    shm_size: *shared
    environment:
      CUDA_VISIBLE_DEVICES: ${LLM_2_GPUS:-1}

  router:
    build:
      args:
        TORCH_VERSION: ${TORCH_VERSION:-2.11.0}  # so that it shares the other images' layers
