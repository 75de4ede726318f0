"""Do budgets hold? Seven each for memory, round time and latency, in real training and serving.

Every size's true cost is measured first, apart from the SDK's own sizing. The budgets are then
spread evenly, in logarithms, from just above the smallest size's cost to just below the largest's.
Run it on a quiet Linux machine: python -m benchmarks.budgets [memory] [round] [latency]
"""

import sys

import numpy as np

from benchmarks.harness import (
    MIB,
    coordinator_and_folder,
    federation_request,
    run_app,
    write_images,
)
from benchmarks.measuring import scaled
from edge_sdk import jobs
from edge_sdk.data.sources import Source
from edge_sdk.methods import device_half
from edge_sdk.personal.plan import ServingLimits
from edge_sdk.personal.search import sample_file
from edge_sdk.resources import read_profile
from edge_sdk.worker.process import ChildWorker
from fedfit.terminal import format_widths
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import ModelFacts, Task
from fedfit_export.predictor import Predictor, time_predictions

ROUNDS, BUDGETS = scaled((3, 7), (1, 1))


def true_training_costs(spec, data, folder):
    """For each rung, in a fresh worker that does nothing else: median seconds, and peak MiB."""
    worker, costs = ChildWorker(1, folder / "worker.log"), []
    images = worker.run(jobs.load_samples, spec, folder / spec.name, [Source.of(str(data), None)])
    for rung, widths in enumerate(spec.ladder):
        worker.stop()
        worker.run(jobs.start_engine, jobs.Engine.ONNX)
        offer = wire.encode(device_half(spec).stand_in(widths), ModelFacts(version=0, trained=True))
        task = Task(id=0, round=1, last_round=None, rung=rung, seed=0, seconds_left=0)
        job = (jobs.train, jobs.RoundRequest(spec, task, offer, images))
        rounds = [worker.run(*job) for _ in range(ROUNDS)]
        costs.append((np.median([r.metrics.seconds for r in rounds]), rounds[-1].peak_bytes / MIB))
    worker.stop()
    return zip(*costs, strict=True)


def memory_cases(coordinator, folder):
    # At 32 pixels, every size is within a few percent of torch's own memory.
    request, data = federation_request("memory", 96), write_images(folder / "memory.npz", 512)
    federation = coordinator.admin.create(**request.model_dump(exclude_unset=True))
    _, peaks = true_training_costs(request.to_spec(), data, folder)
    app = run_app(federation, folder / "memory-app", data, 0, {})["app_mib"]
    for budget in np.geomspace(
        scaled(1.12, 2) * (app + peaks[-1]), 0.98 * (app + peaks[0]), BUDGETS
    ).round():
        run = run_app(federation, folder / f"memory{budget}", data, ROUNDS, {"memory_mb": budget})
        last = run["rounds"][-1]
        next_up = run["app_mib"] + peaks[last["rung"] - 1] if last["rung"] else None
        yield f"{budget:.0f} MiB", budget, last["widths"], run["together_mib"], next_up


def round_cases(coordinator, folder):
    request, data = federation_request("round", 32), write_images(folder / "round.npz", 3000)
    federation, spec = (
        coordinator.admin.create(**request.model_dump(exclude_unset=True)),
        request.to_spec(),
    )
    seconds, _ = true_training_costs(spec, data, folder)
    for budget in np.geomspace(scaled(1.5, 100) * seconds[-1], 0.95 * seconds[0], BUDGETS).round(2):
        run = run_app(
            federation, folder / f"round{budget}", data, ROUNDS, {"round_seconds": budget}
        )
        last = run["rounds"][-1]
        steps = device_half(spec).settings.steps_for(last["images"])
        used = max(r["training_seconds"] for r in run["rounds"])
        done = min(r["steps"] for r in run["rounds"]) / steps
        next_up = seconds[last["rung"] - 1] if last["rung"] else None
        label = f"{budget:.2f} s" + (f", a round cut to {done:.0%}" if done < 1 else "")
        yield label, budget, last["widths"], used, next_up


def latency_cases(coordinator, folder):
    request, data = federation_request("latency", 64), write_images(folder / "latency.npz", 1000)
    federation, spec = (
        coordinator.admin.create(**request.model_dump(exclude_unset=True)),
        request.to_spec(),
    )
    run_app(federation, folder / "latency-trainer", data, scaled(8, 1), {})
    files = [sample_file(spec, w, ServingLimits(threads=1, rung=0), False) for w in spec.ladder]
    latencies = [np.median(time_predictions(Predictor(file), 0.5)) for file in files]
    for budget in np.geomspace(
        scaled(1.3, 100) * latencies[-1], 0.95 * latencies[0], BUDGETS
    ).round(3):
        run = run_app(federation, folder / f"latency{budget}", data, 0, {"latency_ms": budget})
        model = run["model"]
        larger = [w for w in spec.ladder if spec.layout.macs(w) > model["macs"]]
        next_up = None
        if larger:
            limits = ServingLimits(threads=1, rung=0, cpu_features=read_profile().cpu_features)
            file = sample_file(spec, larger[-1], limits, model["precision"] == "int8")
            next_up = np.median(time_predictions(Predictor(file), 0.5))
        label = f"{budget:.3f} ms" + (", int8" if model["precision"] == "int8" else "")
        yield label, budget, model["widths"], run["latency_ms"], next_up


CASES = {"memory": memory_cases, "round": round_cases, "latency": latency_cases}

if __name__ == "__main__":
    held = tight = total = 0
    print("| Budget | Widths | Used | The next rung up |\n|---|---|---|---|")
    with coordinator_and_folder() as (coordinator, folder):
        for name in sys.argv[1:] or CASES:
            for label, budget, widths, used, next_up in CASES[name](coordinator, folder):
                above = "none: full size" if next_up is None else f"{next_up / budget:.0%}"
                print(
                    f"| {label} | {format_widths(widths)} | {used / budget:.0%} | {above} |",
                    flush=True,
                )
                total += 1
                held += used <= budget
                tight += next_up is None or next_up > 0.8 * budget
    print(f"\n{held} of {total} held. In {tight}, no larger rung would have stayed within 80%.")
