"""Shrink an update for its upload. What that leaves out is added to the device's next one."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedfit_core.formats import wire
from fedfit_core.formats.encodings import EXACT, is_rounded
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.slicing import same_channels
from fedfit_core.model.tensors import WEIGHT, Array

_FEEDBACK_BITS = 8
_MOST_TRIES = 8


class Compressed(NamedTuple):
    upload: bytes
    error_feedback: bytes | None
    """What the coordinator has not been told, to pass in next time."""


def compress(
    update: wire.Payload,
    report: UpdateReport,
    settings: TrainingSettings,
    error_feedback: bytes | None,
    most_bytes: float = math.inf,
) -> Compressed:
    bits = settings.upload_bits
    if bits == EXACT:
        return Compressed(wire.encode(update, report), None)
    owed = {
        name: array
        for name, array in update.arrays.items()
        if update.kinds[name] == WEIGHT and name not in update.masks and is_rounded(array, bits)
    }
    if error_feedback and same_channels(
        (left := wire.decode(error_feedback)[0]).selection, update.selection
    ):
        owed = {name: array + left.arrays.get(name, 0) for name, array in owed.items()}
    chosen = {name: _largest(array, settings.upload_fraction) for name, array in owed.items()}
    payload = replace(update, arrays=update.arrays | chosen)
    # The size depends a little on the values, and a budget has to hold for all of them.
    for attempt in range(_MOST_TRIES):
        if len(upload := wire.encode(payload, report, bits - attempt / 4)) <= most_bytes:
            break
    sent = wire.decode(upload)[0].arrays
    missing = {name: array - sent[name] for name, array in owed.items()}
    left = wire.Payload(update.selection).with_extras(missing, WEIGHT)
    return Compressed(upload, wire.encode(left, bits=_FEEDBACK_BITS))


def _largest(array: Array, share: float) -> Array:
    """Zero but for that share of the values."""
    if not (dropped := array.size - math.ceil(share * array.size)):
        return array
    sizes = np.abs(array)
    return np.where(sizes >= np.partition(sizes, dropped, axis=None)[dropped], array, 0)
