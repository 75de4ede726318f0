"""What to minimise and how, as plain data, so that any engine can run it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedfit_core.methods import TrainingSettings
from fedfit_core.model.tensors import Array, Widths

FAINT = 1e-6
"""A gradient below this is rounding noise, and is not scaled up to a full step."""
DAMPING = 0.01
"""Of the mean squared filter. Without it, one that only repeats the others would amplify noise."""
FILTERS_AT_ONCE = 128
"""Orthogonalising costs three times this many operations for each weight."""

_LONGEST_STRETCH = 5


@dataclass(frozen=True)
class Loss:
    """By default, the plain cross-entropy."""

    log_prior: Array | None = None
    """Added to the logits."""
    label_smoothing: float = 0
    """Towards that prior. It bounds the logits: on a few easy images, momentum otherwise carries
    them into the hundreds, where no prior or personal head counts."""
    smaller_sizes: Sequence[Widths] = ()
    """Each step adds the loss of one of these, on the same weights. They need a prior."""
    distillation: float = 0
    """The share that a smaller size learns from the whole model's answers, not from the labels."""
    present_classes: NDArray[np.bool_] | None = None
    """The other classes' logits are 0."""
    output_scales: Mapping[str, float] = field(default_factory=dict)
    """Factors on these layers' outputs, in training only."""

    def turns(self, seed: int) -> Iterator[int]:
        """Which smaller size each step takes. Without replacement, so that all are trained."""
        rng = np.random.default_rng([seed, 1])
        while self.smaller_sizes:
            yield from rng.permutation(len(self.smaller_sizes)).tolist()


@dataclass(frozen=True)
class Optimiser:
    """SGD with momentum, and two other kinds of step for the tensors that it serves badly.

    With a `filter_rate`, standardised filters take orthogonal steps.
    With a `body_rate`, the other layers below the head move in proportion to their own size.
    Published weights differ in scale by a factor of ten or more, and no one rate suits them all.
    With a `target_loss` too, each filter moves in proportion to its own size, by Polyak's rule.
    Steps are then short in a sensitive network, and none is taken on images that it knows.
    """

    learning_rate: float
    momentum: float
    weight_decay: float
    max_gradient_norm: float
    body_rate: float | None
    target_loss: float | None
    filter_rate: float

    def backbone_stretch(self, loss: float, slope: float) -> float:
        """The factor on `body_rate`. `slope` is how fast the loss falls as that rate grows."""
        if self.target_loss is None or not self.body_rate:
            return 1
        excess = max(0, loss - self.target_loss)
        return min(_LONGEST_STRETCH, excess / (self.body_rate * slope + 1e-12))

    @classmethod
    def of(cls, settings: TrainingSettings, filter_rate: float = 0) -> "Optimiser":
        shared = settings.model_dump(include=set(cls.__dataclass_fields__))
        return cls(**shared | {"filter_rate": filter_rate})
