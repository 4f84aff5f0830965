# `docker compose up` serves the API at http://127.0.0.1:8000/v1. Any EPD_ setting goes in a `.env` file beside this one.

x-image: &image
  build:
    context: .
    args: [BASE_IMAGE, PIP_EXTRA_INDEX_URL]

x-stage: &stage
  <<: *image
  init: true
  restart: unless-stopped
  stop_grace_period: 35s
  env_file:
    - path: .env
      required: false
  environment:
    EPD_MODEL:
    HF_TOKEN:
    EPD_SHARED_KEY_FILE: /run/epd/key
    # The stages share this machine's cores, so an idle OpenMP thread must give its core up soon.
    GOMP_SPINCOUNT: "10000"
  volumes:
    - cache:/cache
    - key:/run/epd:ro
  healthcheck:
    test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
    interval: 5s
    timeout: 5s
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

  llm:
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

volumes:
  cache:
  key:
