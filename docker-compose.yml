# `docker compose up` serves the API at http://127.0.0.1:8000/v1. Any EPD_ setting goes in a `.env` file beside this one.

x-image: &image
  build:
    context: .
    args: &arguments
      BASE_IMAGE:
      APT_PACKAGES:
      PIP_EXTRA_INDEX_URL:
      TORCH_VERSION:

x-stage: &stage
  <<: *image
  init: true
  restart: unless-stopped  # a stage that finds its own work stuck exits
  stop_grace_period: ${EPD_DRAIN_TIMEOUT:-25}s10s  # the sum of the two
  env_file:
    - path: .env
      required: false
  environment:
    EPD_MODEL:
    EPD_DRAIN_TIMEOUT:
    HF_TOKEN:
    EPD_SHARED_KEY_FILE: /run/epd/key
    # The stages share this machine's cores, so an idle OpenMP thread must give its core up soon.
    GOMP_SPINCOUNT: "10000"
  volumes:
    - cache:/cache
    - key:/run/epd:ro
  healthcheck:
    # Docker restarts only a container that exits, so this ends a stage that is frozen whole.
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, psutil
        stage = http.client.HTTPConnection("127.0.0.1", 8000, timeout=60)
        stage.request("GET", "/ready")
        try:
            exit(stage.getresponse().status != 200)
        except TimeoutError:
            for process in psutil.Process(1).children():
                process.kill()
            raise
    interval: 5s
    timeout: 90s
    start_period: 1h  # the first start downloads the model

services:
  # Writes the shared key on the first start, and exits.
  key:
    <<: *image
    network_mode: none
    entrypoint: [sh, -c, "umask 077; test -s /run/epd/key || python -c 'import secrets; print(secrets.token_hex())' > /run/epd/key"]
    volumes:
      - key:/run/epd

  encoder:
    <<: *stage
    command: [encoder, --bind=tcp://0.0.0.0:5555, --metrics-port=8000]
    depends_on:
      key:
        condition: service_completed_successfully

  # `docker compose --profile prefill up` moves long prompts out of the language service.
  prefill:
    <<: *stage
    profiles: [prefill]
    command: [prefill, --bind=tcp://0.0.0.0:5600, --metrics-port=8000, --encoder=tcp://encoder.:5555]
    shm_size: 2g
    depends_on:
      key:
        condition: service_completed_successfully
      encoder:
        condition: service_started

  llm: &llm
    <<: *stage
    # A name resolves to every replica, or to none. Its dot keeps the host's search domains out of that.
    command: [llm, --host=0.0.0.0, --port=8000, --encoder=tcp://encoder.:5555, --prefill=tcp://prefill.:5600]
    shm_size: 2g  # ranks talk through shared memory
    ports:
      - 127.0.0.1:${EPD_PORT:-8000}:8000
    depends_on:
      key:
        condition: service_completed_successfully
      # These make the language service drain and stop before its workers do.
      encoder:
        condition: service_started
      prefill:
        condition: service_started
        required: false

  # `docker compose --profile router up` serves two replicas at http://127.0.0.1:30000/v1.
  llm-2:
    <<: *llm
    profiles: [router]
    ports: []

  router:
    profiles: [router]
    build:
      context: .
      args: {<<: *arguments, EXTRAS: router}
    init: true
    restart: unless-stopped
    stop_grace_period: ${EPD_DRAIN_TIMEOUT:-25}s10s
    entrypoint: [vllm-router]
    # consistent_hash follows the x-session-id header, and sends all chats without one to a single replica.
    # A request is tried five times, so a dead replica must be dropped in fewer.
    command: >-
      --host=0.0.0.0 --port=8000 --policy=${ROUTER_POLICY:-consistent_hash}
      --cb-failure-threshold=3 --cb-timeout-duration-secs=10
      --health-check-endpoint=/ready --health-check-interval-secs=5 --worker-startup-check-interval=1
      --worker-urls http://llm:8000 http://llm-2:8000
    ports:
      - 127.0.0.1:${ROUTER_PORT:-30000}:8000
    depends_on:
      llm:
        condition: service_healthy
      llm-2:
        condition: service_healthy

volumes:
  cache:
  key:
