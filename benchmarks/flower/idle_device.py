"""The SDK's side of the protocol with no training: URL JOIN_TOKEN."""

import secrets
import sys

from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import EnrolmentRequest, TaskRequest, UpdateReport

url, join_token = sys.argv[1:]
line = HttpTransport(HttpClient(url))
request = EnrolmentRequest(protocols=(1,), key=secrets.token_hex(16), name="idle")
token = line.enrol(join_token, request).device_token
while not (reply := line.request_task(token, TaskRequest(rung=0))).progress.finished:
    if task := reply.task:
        model, facts = wire.decode(line.download_task_model(token, task.id, wire.MAX_BYTES))
        for array in model.arrays.values():
            array *= 1e-3
        report = UpdateReport(images=10, steps=1, loss=0, seconds=0, base_version=facts["version"])
        line.upload_update(token, task.id, wire.encode(model, report))
    line.await_version(token, reply.progress.version, 10)
