"""An objective that trains a model together with the smaller sizes inside it."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_sdk.training.network import Cut, Network
from edge_sdk.training.trainer import Objective
from fedfit_core.layout import Widths
from fedfit_core.methods.fedfit import FedfitSettings
from fedfit_core.model import Array


def nested_objective(
    network: Network,
    sizes: Sequence[Widths],
    logit_offset: Array,
    settings: FedfitSettings,
    rng: np.random.Generator,
) -> Objective:
    """Each step adds the loss of one of `sizes`, on the same weights.

    The smaller size learns partly from the labels and partly from the whole network's answers.
    Labels are smoothed towards the local prior. That bounds the logits: on a few easy images,
    momentum otherwise carries them into the hundreds, where no prior or personal head counts.
    """
    offset = torch.from_numpy(logit_offset)
    prior, smoothing = offset.softmax(0), settings.label_smoothing
    cuts = _in_random_turns([network.cut(widths) for widths in sizes], rng)

    def objective(network: Network, images: Tensor, labels: Tensor) -> Iterable[Tensor]:
        targets = (1 - smoothing) * functional.one_hot(labels, len(offset)) + smoothing * prior
        logits = network(images) + offset
        yield functional.cross_entropy(logits, targets)
        if sizes:
            targets = targets.lerp(logits.detach().softmax(1), settings.distillation)
            yield functional.cross_entropy(network(images, next(cuts)) + offset, targets)

    return objective


def _in_random_turns(cuts: list[Cut], rng: np.random.Generator) -> Iterator[Cut]:
    """Without replacement, so that every size is trained and a round's time is predictable."""
    while True:
        yield from (cuts[index] for index in rng.permutation(len(cuts)))
