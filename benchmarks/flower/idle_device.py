"""The SDK's side of the protocol with no training: URL JOIN_TOKEN."""

import secrets
import sys

from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import EnrolmentRequest, TaskRequest, UpdateReport

url, join_token = sys.argv[1:]
line = HttpTransport(HttpClient(url))
request = EnrolmentRequest(key=secrets.token_hex(16), name="idle")
token, wanted, early = line.enrol(join_token, request).device_token, TaskRequest(rung=0), None
while not (
    work := early or line.request_task(token, wanted, wire.MAX_BYTES)
).reply.progress.finished:
    early = None
    if task := work.reply.task:
        download = work.model or line.download_task_model(token, task.id, wire.MAX_BYTES)
        model, facts = wire.decode(download)
        for array in model.arrays.values():
            array *= 1e-3
        report = UpdateReport(images=10, steps=1, loss=0, seconds=0, base_version=facts["version"])
        update = wire.encode(model, report)
        early = line.upload_update(token, task.id, update, wanted, wire.MAX_BYTES).next
    if not early:
        line.await_version(token, work.reply.progress.version, 10)
