"""Timings of training, run in the worker."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.utils import prune

from edge_sdk.data.examples import Examples
from edge_sdk.engines.torch.network import Network
from edge_sdk.engines.torch.trainer import fit
from edge_sdk.learning.assignment import Assignment, Effort
from edge_sdk.methods import device_half
from edge_sdk.resources.kernel import peak_resident_bytes
from edge_sdk.worker.link import Link
from fedfit.bench import PASSES
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Task
from fedfit_core.model.layout import initial_model
from fedfit_core.model.slicing import tensor_index
from fedfit_core.model.tensors import Widths

Trainer = Callable[[int], Effort]


def time_training(link: Link, spec: FederationSpec, seconds: float) -> list[list[float]]:
    """For each rung, images a second: physically pruned, masked, and with the method."""
    half = device_half(spec)
    trainers = [trainer for widths in spec.ladder for trainer in _trainers(spec, widths)]
    cycles = [half.steps_to_measure(widths) for widths in spec.ladder for _ in range(3)]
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
    rates = [
        half.settings.batch_size * statistics.median(rate) for rate in zip(*passes, strict=True)
    ]
    return [rates[start : start + 3] for start in range(0, len(rates), 3)]


def masked_peak_bytes(spec: FederationSpec) -> int:
    _trainers(spec, spec.ladder[-1])[1](4)
    return peak_resident_bytes()


def masked_network(spec: FederationSpec, widths: Widths) -> Network:
    network = Network(initial_model(spec.blueprint, seed=0))
    for tensor in spec.layout.tensors.values():
        if tensor.role == "weight":
            layer = network.layers[tensor.node]
            mask = torch.zeros_like(layer.get_parameter("weight"))
            mask[tensor_index(tensor, widths, spec.layout.widths)] = 1
            prune.custom_from_mask(layer, "weight", mask)  # type: ignore[no-untyped-call]
    return network


def _trainers(spec: FederationSpec, widths: Widths) -> tuple[Trainer, Trainer, Trainer]:
    half = device_half(spec)
    offer = half.stand_in(widths)
    noise = Examples.noise(half.settings.batch_size, spec.blueprint.image.shape, len(spec.classes))
    task = Task(id=0, round=1, last_round=None, rung=0, seed=0, seconds_left=0)
    work = partial(Assignment, task, offer, None, noise, link=Link())
    return (
        lambda steps: fit(Network(half.model_from(offer)), work(steps), half.settings),
        lambda steps: fit(masked_network(spec, widths), work(steps), half.settings),
        lambda steps: half.train(work(steps)).effort,
    )
