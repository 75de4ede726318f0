"""A small app that embeds the SDK: it predicts, trains while holding its model, and predicts."""

import json
import statistics
import sys
import time
from dataclasses import asdict

import numpy as np

from edge_sdk import Budget, Device

job = json.loads(sys.argv[1])
reports = []
with Device(
    job["url"],
    token=job["token"],
    state_dir=job["state"],
    budget=Budget(threads=1, **job["budget"]),
    engine=job["engine"],
    on_round=reports.append,
) as device:
    model = device.train(job["data"], rounds=0).model
    image = np.zeros(model.image_shape, np.uint8)
    device.predict(image)
    if job["rounds"] or job["again"]:
        model = device.train(job["data"], rounds=job["rounds"]).model
    marks = [time.perf_counter()]
    for _ in range(2000):
        device.predict(image)
        marks.append(time.perf_counter())

latency_ms = 1000 * statistics.median(np.diff(marks))
rounds = [asdict(report) for report in reports]
print(json.dumps({"model": model.model_dump(), "rounds": rounds, "latency_ms": latency_ms}))
