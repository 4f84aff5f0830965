# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
# Needs the NVIDIA Container Toolkit. ENCODER_GPUS, LLM_GPUS and PREFILL_GPUS choose cards, such as `0` and `1,2`.

x-build: &build
  args:
    APT_PACKAGES: gcc libc6-dev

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
    environment:
      CUDA_VISIBLE_DEVICES: ${PREFILL_GPUS:-1}  # not the language service's: each engine's cache fills its card
    depends_on:
      encoder:
        condition: service_healthy

  llm:
    build: *build
    deploy: *gpus
    environment:
      CUDA_VISIBLE_DEVICES: ${LLM_GPUS:-0}
    depends_on:
      # The KV cache takes what is left of a GPU, so towers that share one are loaded first.
      encoder:
        condition: service_healthy
