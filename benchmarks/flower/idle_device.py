"""The SDK's side of the protocol with no training: URL JOIN_TOKEN."""

import secrets
import sys
import time

from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport
from edge_sdk.run.tasks import Tasks
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import EnrolmentRequest, TaskRequest, UpdateReport

url, join_token = sys.argv[1:]
line = HttpTransport(HttpClient(url))
request = EnrolmentRequest(key=secrets.token_hex(16), name="idle")
token = line.enrol(join_token, request).device_token
tasks, wanted = Tasks(line, token, wire.MAX_BYTES, time.perf_counter), TaskRequest(rung=0)
while not (reply := tasks.request(wanted, needs_model=True)).progress.finished:
    if task := reply.task:
        model, facts = wire.decode(tasks.model(task.id)[0])
        for array in model.arrays.values():
            array *= 1e-3
        report = UpdateReport(images=10, steps=1, loss=0, seconds=0, base_version=facts["version"])
        tasks.upload(task.id, wire.encode(model, report), then=wanted)
    if not tasks.early_progress:
        line.await_version(token, reply.progress.version, 10)
