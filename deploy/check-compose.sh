#!/usr/bin/env bash
# Brings the Compose stack up, has a remote encoder answer an image request, and takes the stack down.
# Arguments go to `docker compose up`, such as `--scale encoder=2`. The model cache volume is kept.
# With COMPOSE_PROFILES=prefill, a prefill worker must compute the prompt too.
set -euo pipefail
cd "$(dirname "$0")/.."

# A project and a port of its own leave a running deployment alone.
export COMPOSE_PROJECT_NAME=epd-check EPD_PORT=0

finish() {
    [ "$?" = 0 ] || docker compose logs --tail 100
    docker compose down
}
trap finish EXIT

docker compose up --build --wait "$@"
encoders="$(docker compose ps --quiet encoder | wc -l)"
prefillers="$(docker compose ps --quiet prefill | wc -l)"
python3 deploy/check_answer.py "http://$(docker compose port llm 8000)" "$encoders" "$prefillers"
