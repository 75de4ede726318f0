"""Simulated devices that mean harm."""

import zlib
from dataclasses import replace

import numpy as np

from fedfit.simulation.scenario import Attack
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import UpdateReport

_CLAIMED_IMAGES = 10_000_000
_USUAL_SIZES = {"huge": 1e4, "noise": 10, "sign-flip": 4}


def is_attacker(attack: Attack | None, number: int) -> bool:
    """Evenly spread over the devices, and so over the tiers."""
    return attack is not None and int((number + 1) * attack.share + 1e-9) > int(
        number * attack.share + 1e-9
    )


def spoiled(attack: Attack, update: bytes) -> bytes:
    """It also claims as many images as it may."""
    payload, facts = wire.decode(update)
    rng, arrays = np.random.default_rng(zlib.crc32(update)), {}
    factor = attack.size or _USUAL_SIZES[attack.kind]
    factor *= -1 if attack.kind == "sign-flip" else 1
    for name, array in sorted(payload.arrays.items()):
        if attack.kind == "noise":
            array = array.std() * rng.standard_normal(array.shape, np.float32)
        arrays[name] = array * np.float32(factor)
    report = UpdateReport.model_validate(facts | {"images": _CLAIMED_IMAGES})
    return wire.encode(replace(payload, arrays=arrays), report)
