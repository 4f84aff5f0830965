#!/usr/bin/env bash
# Brings the Compose stack up, has a remote encoder answer an image request, and takes the stack down. On the way it
# checks that the image has what a GPU needs, and that a frozen encoder is restarted.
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

docker compose exec -T llm sh -ec '
    include="$(python -c "import sysconfig; print(sysconfig.get_path(\"include\"))")"
    echo "#include <Python.h>" | gcc -x c -shared -fPIC -I "$include" -o /tmp/stub.so -
    python -c "import ctypes; ctypes.CDLL(\"libibverbs.so.1\")"'
echo "The image builds a stub as Triton does, and has the RDMA library."

encoder="$(docker compose ps --quiet encoder | head -n 1)"
docker exec "$encoder" python -c "import psutil; psutil.Process(1).children()[0].suspend()"
SECONDS=0
until [ "$(docker inspect --format '{{.RestartCount}}' "$encoder")" -gt 0 ]; do
    [ "$SECONDS" -lt 180 ] || { echo "The frozen encoder was not restarted." >&2; exit 1; }
    sleep 2
done
echo "The frozen encoder was restarted after $SECONDS s."
