"""Put a pre-trained model's channels in order of use, and work out each size's repair."""

from collections.abc import Sequence

import numpy as np

from edge_sdk.personal.pruning import Matrix, outgoing_gains, rank_channels, second_moments
from fedfit_core.creation import Start
from fedfit_core.model.folding import fold
from fedfit_core.model.layout import Model
from fedfit_core.model.repairs import repair_name
from fedfit_core.model.slicing import slice_model
from fedfit_core.model.tensors import Widths
from fedfit_core.model.topology import readers_of
from fedfit_export.taps import Images


def ranked_start(model: Model, ladder: Sequence[Widths], images: Images, threads: int) -> Start:
    """The full size computes exactly what it did: only its channels' order changes."""
    folded = fold(model)
    readers = readers_of(folded.blueprint)
    moments = dict(zip(readers, second_moments(folded, readers, images, threads), strict=True))
    order = {}
    for group, width in model.layout.widths.items():
        own = [reader for reader in readers if reader.group == group]
        gains = [_relative(outgoing_gains(folded, reader), moments[reader]) for reader in own]
        order[group] = rank_channels([moments[reader] for reader in own], gains, width)
    for reader in readers:
        moments[reader] = moments[reader][np.ix_(order[reader.group], order[reader.group])]
    repairs = {
        repair_name(rung): np.concatenate(
            [_stand_ins(moments[reader], widths[reader.group]).ravel() for reader in readers],
            dtype=np.float32,
        )
        for rung, widths in enumerate(ladder)
        if rung
    }
    return Start(slice_model(model, order).weights, repairs)


def _relative(gains: Matrix, moment: Matrix) -> Matrix:
    """Each reader of a group gets an equal say. A new head, all zeros, needs all alike."""
    gains = gains if gains.any() else np.ones_like(gains)
    return gains / float(moment.diagonal() @ gains)


def _stand_ins(moment: Matrix, kept: int) -> Matrix:
    return np.asarray(np.linalg.solve(moment[:kept, :kept], moment[:kept, kept:]), np.float64)
