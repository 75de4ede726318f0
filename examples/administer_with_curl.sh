#!/bin/sh
# Run a federation over REST. It reads FEDFIT_URL and FEDFIT_ADMIN_TOKEN, and prints each answer.
set -eu

call() {
    method=$1 path=$2
    shift 2
    # The token goes through a pipe, as any user can list a process's arguments.
    printf 'Authorization: Bearer %s' "$FEDFIT_ADMIN_TOKEN" |
        curl --silent --show-error --fail-with-body --header @- --request "$method" \
            "${FEDFIT_URL:-http://127.0.0.1:8470}/v1/$path" "$@"
    echo
}

call POST federations --json '{"name": "birds", "classes": ["robin", "wren"], "rounds": 20}'
call POST tokens --json '{"role": "join", "federation": "birds", "max_uses": 5, "days": 7}'
call PATCH federations/birds --json '{"deadline_seconds": 60}'
call POST federations/birds/extend --json '{"rounds": 10}'
call PUT federations/birds/versions/0/pin
call GET 'federations/birds/devices?limit=50'
call GET federations/birds
call GET 'federations/birds/model.onnx?max_macs_fraction=0.25' --output birds.onnx
