"""Timings of training, run in the worker."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

from edge_sdk.data.examples import Examples
from edge_sdk.learning.fit import Engine, FitConfig, Metrics
from edge_sdk.methods import device_half
from edge_sdk.worker.link import Link, peak_resident_bytes
from fedfit.bench import PASSES
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Task
from fedfit_core.model.tensors import Widths

Trainer = Callable[[int], Metrics]


def time_training(
    link: Link, spec: FederationSpec, engines: Sequence[Engine], threads: int, seconds: float
) -> list[dict[str, float]]:
    """For each rung, the images a second of each of `trainers_for`."""
    half = device_half(spec)
    by_rung = [trainers_for(spec, widths, engines, threads) for widths in spec.ladder]
    trainers = [trainer for own in by_rung for trainer in own.values()]
    cycles = [half.steps_to_measure(widths) for widths in spec.ladder for _ in by_rung[0]]
    share = seconds / PASSES / len(trainers)
    link.progress("warming up")
    # Whole cycles, as the method's steps differ in cost within one.
    steps = [
        cycle * max(1, round(share / trainer(cycle).seconds))
        for trainer, cycle in zip(trainers, cycles, strict=True)
    ]
    passes = []
    for turn in range(PASSES):
        link.progress(f"timing training, pass {turn + 1} of {PASSES}")
        passes.append([n / trainer(n).seconds for trainer, n in zip(trainers, steps, strict=True)])
    rates = (statistics.median(rate) for rate in zip(*passes, strict=True))
    return [{name: half.settings.batch_size * next(rates) for name in own} for own in by_rung]


def masked_peak_bytes(link: Link, spec: FederationSpec) -> int:
    trainers_for(spec, spec.ladder[-1], [Engine.TORCH], 1)["masked"](4)
    return peak_resident_bytes()


def trainers_for(
    spec: FederationSpec, widths: Widths, engines: Sequence[Engine], threads: int
) -> dict[str, Trainer]:
    """`ENGINE plain` and `ENGINE method` for each engine, and `masked` with torch."""
    half = device_half(spec)
    offer = half.stand_in(widths)
    noise = Examples.noise(half.settings.batch_size, spec.blueprint.image, len(spec.classes))
    task = Task(id=0, round=1, last_round=None, rung=0, seed=0, seconds_left=0)
    work = partial(FitConfig, task, offer, None, noise, link=Link(), threads=threads)

    def plain(engine: Engine, steps: int) -> Metrics:
        return half.fit_plainly(half.model_from(offer), work(steps, engine=engine))[1]

    def with_method(engine: Engine, steps: int) -> Metrics:
        return half.train(work(steps, engine=engine)).metrics

    trainers: dict[str, Trainer] = {}
    for engine in engines:
        trainers[f"{engine} plain"] = partial(plain, engine)
        trainers[f"{engine} method"] = partial(with_method, engine)
    if Engine.TORCH in engines:
        from edge_sdk.engines.torch.trainer import fit
        from fedfit.bench.masked import masked_network

        trainers["masked"] = lambda steps: fit(
            masked_network(spec, widths), work(steps), half.settings
        )
    return trainers
