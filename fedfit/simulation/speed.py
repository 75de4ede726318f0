"""A simulated device's speed, and a clock that its arithmetic advances, so that times repeat."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge_sdk import jobs
from edge_sdk.learning.fit import Engine
from edge_sdk.worker.link import Link
from fedfit.bench.results import merge
from fedfit.simulation.scenario import Tier
from fedfit_core.model.layers import Layer
from fedfit_core.support.errors import InputError

PASSES_A_STEP = 3
"""Training costs the forward pass, and as much again for each of two gradients."""


@dataclass(frozen=True)
class Speed:
    """The seconds that training takes on one image, at a few model sizes from small to large."""

    macs: tuple[float, ...]
    seconds: tuple[float, ...]

    def seconds_an_image(self, macs: float) -> float:
        """Linear between the sizes, flat below them, and in proportion above."""
        return float(np.interp(macs, self.macs, self.seconds)) * max(1, macs / self.macs[-1])


def speed_of(tier: Tier) -> Speed:
    if tier.bench is None:
        return Speed((1,), (PASSES_A_STEP / (tier.speed * 1e9),))
    devices = merge([Path(tier.bench)]).devices
    chosen = [device for device in devices if tier.bench_device in (None, device.name)]
    if len(chosen) != 1:
        names = ", ".join(repr(device.name) for device in devices)
        raise InputError(f"bench_device must name one of the devices in {tier.bench}: {names}")
    timed = sorted(
        (size.macs, 1 / size.images_per_second)
        for size in chosen[0].sizes
        if size.images_per_second > 0 and size.macs > 0
    )
    if not timed:
        raise InputError(f"{tier.bench} has no training times")
    return Speed(*zip(*timed, strict=True))


class Metered(NamedTuple):
    value: Any
    simulated_seconds: float
    cpu_seconds: float


def run_metered(
    link: Link, speed: Speed, engine: Engine, job: Callable[..., Any], *args: Any
) -> Metered:
    jobs.start_engine(link, engine)
    meter, began = _Meter(speed), time.process_time()
    with nullcontext() if engine == Engine.ONNX else meter.watching_torch():
        value = job(meter, *args)
    return Metered(value, meter.now(), time.process_time() - began)


class _Meter(Link):
    """Counts the convolutions and dense layers that really run, whatever the method."""

    def __init__(self, speed: Speed) -> None:
        self._speed = speed
        self._seconds, self._forward_macs, self._all_macs = 0.0, 0, 0

    def now(self) -> float:
        return self._seconds

    def spend(self, images: int, macs: int, passes: float = 1) -> None:
        self._seconds += images * self._speed.seconds_an_image(macs) * passes / PASSES_A_STEP

    def watching_torch(self) -> AbstractContextManager[object]:
        from torch.nn.modules.module import register_module_forward_hook

        from edge_sdk.engines.torch.network import Network

        return register_module_forward_hook(partial(self._observe, Network))

    def _observe(
        self, network_type: type, module: Any, arguments: tuple[Any, ...], output: Any
    ) -> None:
        node = getattr(module, "node", None)
        if isinstance(node, Layer):
            # A slice's input is narrower than the weight, but a convolution group keeps its size.
            inputs = module.weight if node.couples_channels else arguments[0][0]
            fan_in = inputs.shape[1] * math.prod(getattr(node, "kernel", ()))
            learns = output.requires_grad and next(module.parameters()).requires_grad
            self._forward_macs += output.numel() * fan_in
            self._all_macs += output.numel() * fan_in * (1 + output.requires_grad + learns)
        elif isinstance(module, network_type):
            step = len(output) * self._speed.seconds_an_image(self._forward_macs / len(output))
            self._seconds += step * self._all_macs / (PASSES_A_STEP * self._forward_macs)
            self._forward_macs = self._all_macs = 0
