"""Record what this release stores and sends: `python -m tests.release.record ARCHIVE.zip`.

Record a new archive for a new format. An old one stands for users' files, and never changes.
"""

import base64
import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from edge_sdk import Device
from edge_sdk.connection.http import HttpClient
from tests.support.images import patterns
from tests.support.server import RunningCoordinator

FEDERATION = {
    "name": "recorded",
    "classes": ["rows", "columns", "checks"],
    "join_token_days": 0,
    "sizes": [0.25],
    "blueprint": {
        "image": {"height": 16, "width": 16, "channels": 3, "mean": [0.5] * 3, "std": [0.25] * 3},
        "nodes": [
            {"op": "conv", "name": "conv", "inputs": ["image"], "channels": 16, "kernel": [3, 3]}
            | {"standardised": True},
            {"op": "activation", "name": "relu", "inputs": ["conv"]},
            {"op": "global_pool", "name": "average", "inputs": ["relu"]},
            {"op": "flatten", "name": "features", "inputs": ["average"]},
            {"op": "linear", "name": "head", "inputs": ["features"], "channels": 3},
        ],
    },
}
PHOTO = patterns(1, seed=9).pixels()[0]


def recording(exchange):
    send = HttpClient._exchange

    def send_and_record(client, request, limit):
        response, content = send(client, request, limit)
        asked = {
            "method": request.method,
            "path": request.url.raw_path.decode(),
            "headers": {k: v for k, v in request.headers.items() if k != "host"},
            "body": base64.b64encode(request.content).decode(),
        }
        answer = {"status": response.status_code, "answer": base64.b64encode(content).decode()}
        exchange.append(asked | answer)
        return response, content

    return patch.object(HttpClient, "_exchange", send_and_record)


def record(work, out):
    exchange, examples = [], patterns(24)
    with RunningCoordinator(work) as server:
        token = server.create(**FEDERATION)["join_token"]
        with (
            recording(exchange),
            Device(server.url, token=token, state_dir=out / "state", name="recorded") as device,
        ):
            for pixels, label in zip(examples.pixels(), examples.labels.tolist(), strict=True):
                device.add(pixels, label)
            device.train(rounds=2)
            device.export(out / "model.onnx"), device.export(out / "model.safetensors")
            probabilities = device.predict(PHOTO).probabilities
        shared = server.request("GET", "/v1/federations/recorded/model.onnx").content
    with closing(sqlite3.connect(server.database)) as database:
        database.execute("VACUUM INTO ?", [str(out / "coordinator.db")])
    # Caches, which describe the recording machine.
    shutil.rmtree(out / "state/image-cache")
    for name in ("measurements.json", "worker.log"):
        (out / "state" / name).unlink()
    (out / "shared.onnx").write_bytes(shared)
    facts = {"federation": FEDERATION, "join_token": token, "exchange": exchange}
    facts |= {"photo": PHOTO.tolist(), "probabilities": probabilities}
    (out / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as out:
        record(Path(work), Path(out))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", out)
