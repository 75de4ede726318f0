"""Aggregate 100 updates of ResNet-18, beside a plain NumPy add of the same values.

python -m benchmarks.aggregation. It needs 5 GB of disk for the uncompressed updates.
"""

import tempfile
import time
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.measuring import interleaved, print_table, scaled
from fedfit_coordinator.learners import aggregate
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.store import federations, versions
from fedfit_coordinator.store.records import Update
from fedfit_core.creation import NewFederation
from fedfit_core.formats import wire
from fedfit_core.formats.encodings import EXACT
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.support.process import keep_freed_memory
from tests.support.harness import Harness

UPDATES = scaled(100, 2)
FEDERATION = {"model": scaled("resnet18", "cnn"), "image_size": 64}
SPEC = NewFederation(name="f", classes=("a", "b"), **FEDERATION).to_spec()
FLEETS = {"All at full size": [0], "Every rung in turn": range(len(SPEC.ladder))}
REPORT = UpdateReport(images=10, steps=1, loss=0, seconds=0)


def changes(rung):
    rng, widths = np.random.default_rng(rung), SPEC.ladder[rung]
    forms = wire.change_forms(SPEC.layout, widths).items()
    arrays = {name: 1e-3 * rng.standard_normal(form.shape, np.float32) for name, form in forms}
    return wire.Payload.of(SPEC.layout, widths, arrays)


def in_memory(payloads):
    """The plain add has a sum of its own for each size, so it neither weighs nor scatters."""
    half = server_half(SPEC)
    updates = [Update(payloads[index % len(payloads)], REPORT) for index in range(UPDATES)]
    state = half.aggregate(half.initial_state(), updates[:1])
    sums = [{name: array.copy() for name, array in one.arrays.items()} for one in payloads]

    def plain_add():
        for index, update in enumerate(updates):
            for name, array in update.payload.arrays.items():
                sums[index % len(sums)][name] += array

    return interleaved({"ours": lambda: half.aggregate(state, updates), "add": plain_add}, turns=5)


def from_sqlite(payloads, rungs, bits):
    """Seconds, and the peak in models, of a second round: by then there is a momentum."""
    with tempfile.TemporaryDirectory() as folder:
        run = Harness(str(Path(folder) / "db"))
        devices = run.create(UPDATES, **FEDERATION)
        run.train(devices[0], rung=0, value=1e-3)
        report = REPORT.model_copy(update={"base_version": 1})
        bodies = [wire.encode(payload, report, bits) for payload in payloads]
        tasks = [run.task(device, rungs[i % len(rungs)]) for i, device in enumerate(devices)]
        for index, (device, task) in enumerate(zip(devices, tasks, strict=True)):
            run.coordinator.uploads.accept(device, task.id, bodies[index % len(bodies)])
        (round_,) = run.coordinator.closing.due_rounds()
        with closing(run.database), run.database.read() as connection:
            federation = federations.get(connection, round_.federation_id)
            version = versions.get(connection, federation.id, 1)

            def next_state():
                base = versions.load(connection, version)
                return base, aggregate(connection, federation, round_, base).state

            began = time.perf_counter()
            next_state()
            seconds = time.perf_counter() - began
            tracemalloc.start()
            _base, state = next_state()
            aggregating = tracemalloc.get_traced_memory()[1]
            versions.EncodedState.of(SPEC.layout, state)
            publishing = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    model = 4 * SPEC.layout.parameters()
    return f"{seconds:.1f} s; {aggregating / model:.1f} models, {publishing / model:.1f} to store"


if __name__ == "__main__":
    keep_freed_memory()  # As the coordinator does.
    rows = []
    for label, rungs in FLEETS.items():
        payloads = [changes(rung) for rung in rungs]
        ours, add = in_memory(payloads).values()
        usual = SPEC.settings["upload_bits"]
        stored = [from_sqlite(payloads, rungs, bits) for bits in (EXACT, usual)]
        rows.append([label, f"{add:.2f} s", f"{ours:.2f} s ({ours / add:.1f}x)", *stored])
    headings = ["Updates", "NumPy add", "Aggregation", "From SQLite, float32", "Compressed"]
    print_table(f"{UPDATES} updates of ResNet-18", headings, rows)
