"""How long a tier's devices take over a pass through a network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedfit.bench.results import merge
from fedfit.simulation.scenario import Tier
from fedfit_core.errors import InputError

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
        (size.macs, 1 / size.training.images_per_second)
        for size in chosen[0].sizes
        if size.training and size.training.images_per_second > 0 and size.macs > 0
    )
    if not timed:
        raise InputError(f"{tier.bench} has no training times, as its device had no torch")
    return Speed(*zip(*timed, strict=True))
