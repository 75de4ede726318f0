"""The ONNX engine beside torch: steps, memory and start-up, all in one run.

python -m benchmarks.engines [steps] [costs] [networks] [gpu]. `gpu` runs only if it is named.
"""

import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.engine_jobs import ENGINES, first_step, time_steps
from benchmarks.measuring import print_table, scaled
from edge_sdk import jobs
from edge_sdk.learning.fit import Engine
from edge_sdk.worker.process import ChildWorker
from fedfit.models.adapting import with_frozen
from fedfit_core.creation import NewFederation
from fedfit_core.methods.fedfit import FROM_SOLVED_HEAD
from fedfit_core.options import HALVING

THREADS = scaled((1, 2), (2,))


def spec_of(pixels, model="cnn", **fields):
    request = {"name": "b", "classes": tuple("0123456789"), "image_size": scaled(pixels, 8)}
    return NewFederation(**request, model=model, sizes=scaled(HALVING, ()), **fields).to_spec()


@contextmanager
def worker(threads):
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield (child := ChildWorker(threads, Path(folder) / "log"))
        finally:
            child.stop()


def pair(ours, theirs, digits=1):
    return f"{ours:.{digits}f} / {theirs:.{digits}f} = {ours / theirs:.2f}"


def steps():
    rows = []
    for threads in THREADS:
        with worker(threads) as child:
            for pixels, divisor in scaled(((32, 1), (32, 2), (32, 4), (96, 1)), ((8, 4),)):
                spec = spec_of(pixels)
                widths = {group: width // divisor for group, width in spec.layout.widths.items()}
                ms = child.run(time_steps, spec, widths, threads)
                pairs = (
                    pair(*(ms[f"{e} {kind}"] for e in ENGINES)) for kind in ("method", "plain")
                )
                speed_up = ms["masked"] / ms["onnx plain"]
                rows.append([threads, pixels, f"1/{divisor}", *pairs, f"{speed_up:.1f}x"])
    headings = ["Threads", "Pixels", "Width", "The default method", "Plain", "Against masked"]
    print_table("Milliseconds a step of 32 images: ONNX / torch", headings, rows)


def fresh_costs(spec, engine, threads):
    """Seconds from starting a worker to the end of its first step, and its peak in MiB."""
    seconds = []
    for _ in range(scaled(5, 1)):
        with worker(threads) as child:
            began = time.perf_counter()
            child.run(first_step, spec, engine, threads)
            seconds.append(time.perf_counter() - began)
    with worker(threads) as child:
        child.run(jobs.start_engine, engine)
        peak = child.run(jobs.measure_training, spec, 0, threads, engine).peak_bytes
    return statistics.median(seconds), peak / 2**20


def costs():
    rows = []
    for threads in THREADS:
        for pixels in scaled((32, 96), (8,)):
            found = (fresh_costs(spec_of(pixels), engine, threads) for engine in ENGINES)
            seconds, peaks = zip(*found, strict=True)
            rows.append([threads, pixels, pair(*seconds, 2), pair(*peaks, 0)])
    headings = ["Threads", "Pixels", "Seconds to the first step", "Peak MiB"]
    print_table("A fresh worker at full width: ONNX / torch", headings, rows)


def networks():
    """As they are fine-tuned: with fixed statistics, and 16 images a step."""
    rows, batch = [], {"batch_size": FROM_SOLVED_HEAD["batch_size"]}
    for model, pixels in (("resnet18", 96), ("mobilenet-v3-small", 192)):
        spec = spec_of(pixels, model, settings=batch | {"smaller_sizes": False})
        spec = spec.model_copy(
            update={"blueprint": with_frozen(spec.blueprint, (), fixed_statistics=True)}
        )
        found = []
        for engine in ENGINES:
            with worker(1) as child:
                child.run(jobs.start_engine, engine)
                cost = child.run(jobs.measure_training, spec, 0, 1, engine)
                found.append((1000 * cost.step_seconds, cost.peak_bytes / 2**20))
        rows.append([model, pixels, *(pair(*both, 0) for both in zip(*found, strict=True))])
    print_table("Other networks: ONNX / torch", ["", "Pixels", "Step, ms", "Peak MiB"], rows)


def gpu():
    rows = []
    for model, pixels in (("cnn", 32), ("cnn", 96), ("resnet18", 96)):
        seconds, spec = [], spec_of(pixels, model)
        for engine in (Engine.TORCH_GPU, *ENGINES):
            with worker(4) as child:
                child.run(jobs.start_engine, engine)
                # The first rehearsal waits for the GPU's kernels to load.
                costs = [child.run(jobs.measure_training, spec, 0, 4, engine) for _ in range(2)]
                seconds.append(costs[1].step_seconds)
        rows.append([model, pixels, *(f"{1000 * one:.1f}" for one in seconds)])
    print_table("Milliseconds a step, with 4 threads", ["", "Pixels", "GPU", *ENGINES], rows)


tables = {table.__name__: table for table in (steps, costs, networks, gpu)}
for name in sys.argv[1:] or ("steps", "costs", "networks"):
    tables[name]()
