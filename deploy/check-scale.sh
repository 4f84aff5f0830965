#!/usr/bin/env bash
# Scales a Compose stack of its own from 1 encoder to 3 to 0 under load. Passes if no request fails, every encoder
# and then the fallback takes work, and the language service is never restarted.
set -euo pipefail
cd "$(dirname "$0")/.."
export COMPOSE_PROJECT_NAME=epd-scale COMPOSE_FILE=docker-compose.yml:deploy/compose.scale.yml EPD_PORT=0
UNITS=100 # that each place must encode before the next step

finish() {
    [ "$?" = 0 ] || docker compose --profile load logs --tail 40
    docker compose --profile load down --volumes
}
trap finish EXIT

fail() { echo "FAILED: $*" >&2; exit 1; }
container() { docker compose --profile load ps --all --quiet "$1"; }
started() { docker inspect --format '{{.Id}} {{.State.StartedAt}}' "$(container llm)"; }

metric() { # CONTAINER SAMPLE
    docker exec "$1" python -c "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/metrics'); print(c.getresponse().read().decode())" |
        awk -v name="$2" '$1 == name { value = $2 } END { printf "%d\n", value }'
}

await() { # CONTAINER SAMPLE COMPARISON NUMBER
    local value deadline=$((SECONDS + 300))
    until value="$(metric "$1" "$2")" && test "$value" "$3" "$4"; do
        [ "$SECONDS" -lt "$deadline" ] || fail "$2 is $value, not $3 $4"
        [ "$(docker inspect --format '{{.State.Running}}' "$load")" = true ] || fail "the load ended early"
        sleep 2
    done
    echo "$SECONDS s: $(docker inspect --format '{{.Name}}' "$1") $2 $value"
}

docker compose --profile load build
SECONDS=0
docker compose up --wait --scale encoder=1
docker compose up --detach load
llm="$(container llm)" load="$(container load)" first_start="$(started)"

for count in 1 3 0; do
    docker compose up --detach --scale "encoder=$count"
    await "$llm" epd_pool_encoders -eq "$count"
    for encoder in $(container encoder); do
        await "$encoder" 'epd_encoder_units_total{outcome="encoded"}' -ge "$UNITS"
    done
done
fallback='epd_request_units_total{origin="local"}'
await "$llm" "$fallback" -ge $(($(metric "$llm" "$fallback") + UNITS))

docker kill --signal INT "$load" > /dev/null
status="$(docker wait "$load")"
docker logs "$load"
[ "$status" = 0 ] || fail "a request failed"
[ "$(started)" = "$first_start" ] || fail "the language service was restarted"
echo "No request failed, and the language service was not restarted."
