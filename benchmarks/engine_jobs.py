"""What `engines.py` runs in a worker."""

import statistics

from benchmarks.measuring import scaled
from edge_sdk import jobs
from edge_sdk.learning.fit import Engine
from edge_sdk.methods import device_half

ENGINES = (Engine.ONNX, Engine.TORCH)


def time_steps(link, spec, widths, threads):
    """Median milliseconds, taken in turns. Each turn meets every smaller size equally often."""
    from fedfit.bench.jobs import trainers_for

    for engine in ENGINES:
        jobs.start_engine(link, engine)
    trainers = trainers_for(spec, widths, ENGINES, threads)
    steps = device_half(spec).steps_to_measure(widths)
    steps *= scaled(-(-16 // steps), 1) if spec.blueprint.image.height <= 32 else 1
    turns = [
        {name: 1000 * train(steps).seconds / steps for name, train in trainers.items()}
        for _ in range(scaled(8 if spec.blueprint.image.height <= 32 else 4, 2))
    ]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in trainers}


def first_step(link, spec, engine, threads):
    from fedfit.bench.jobs import trainers_for

    jobs.start_engine(link, engine)
    trainers_for(spec, spec.ladder[0], [engine], threads)[f"{engine} method"](1)
