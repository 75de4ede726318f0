"""A head from sums: the linear discriminant that pooling every device's images would give.

Features are what the head reads. Their counts, sums and second moments add up across devices,
whatever the skew of the labels (Fanì et al., 2024).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_core.formats.wire import TensorForm
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.blueprint import Blueprint, layout_of
from fedfit_core.model.class_rows import ClassRows
from fedfit_core.model.tensors import Array, Arrays, Widths, axis_length, rung_tensor
from fedfit_core.support.errors import FormatError, InputError

SUMS = "sums"
"""The kind of tensor that holds a part of one rung's `FeatureStatistics`."""
FIT = "fit"
"""The kind of tensor that holds a part of a `HeadStatistics`."""
MOST_FEATURES = 2048
"""Their second moments then take 8 MiB."""

Matrix = NDArray[np.float64]

# The covariance is shrunk as if this many more images had shown features that vary alike and
# apart. From 300 to 1,500 did about equally well, on three kinds of images.
_PRIOR_IMAGES = 700
# Of the largest second moment, for float32's rounding.
_TOLERANCE = 1e-3
_CALIBRATION_CLASSES, _CALIBRATION_DRAWS = 48, 32
_LEAST_SPARE_IMAGES = 3


def feature_count(blueprint: Blueprint, widths: Widths | None = None) -> int:
    layout = layout_of(blueprint)
    return axis_length(layout.channels[blueprint.head.inputs[0]], widths or layout.widths)


def require_solvable(blueprint: Blueprint) -> None:
    if not blueprint.head.bias:
        raise InputError("its head has no bias")
    if (count := feature_count(blueprint)) > MOST_FEATURES:
        raise InputError(f"its head reads {count:,} features, more than {MOST_FEATURES:,}")


@dataclass
class FeatureStatistics:
    counts: Matrix
    sums: Matrix
    """Both for each class."""
    moments: Matrix
    """The sum of every image's features times themselves."""

    @classmethod
    def empty(cls, classes: int, features: int) -> "FeatureStatistics":
        return cls(np.zeros(classes), np.zeros((classes, features)), np.zeros((features,) * 2))

    @staticmethod
    def forms(rung: int, classes: int, features: int) -> dict[str, TensorForm]:
        shapes = ((classes,), (classes, features), (features * (features + 1) // 2,))
        return {
            name: TensorForm(SUMS, shape) for name, shape in zip(_names(rung), shapes, strict=True)
        }

    @classmethod
    def unpack(cls, arrays: Arrays, rung: int) -> "FeatureStatistics":
        counts, sums, triangle = (arrays[name].astype(np.float64) for name in _names(rung))
        moments = np.empty((sums.shape[1],) * 2)
        lower = np.tri(len(moments), dtype=bool)
        moments[lower] = moments.T[lower] = triangle
        return cls(counts, sums, moments)

    def pack(self, rung: int) -> Arrays:
        parts = (self.counts, self.sums, self.moments[np.tri(len(self.moments), dtype=bool)])
        return {
            name: part.astype(np.float32) for name, part in zip(_names(rung), parts, strict=True)
        }

    def add_images(self, features: Array, labels: NDArray[np.int64], weights: Matrix) -> None:
        weighted = features * weights[:, None]
        np.add.at(self.counts, labels, weights)
        np.add.at(self.sums, labels, weighted)
        self.moments += weighted.T @ features

    def add(self, other: "FeatureStatistics", weight: float = 1) -> None:
        self.counts += weight * other.counts
        self.sums += weight * other.sums
        self.moments += weight * other.moments

    def mapped(self, matrix: Matrix, shift: Matrix) -> "FeatureStatistics":
        """The sums of the same images, had their features been `features @ matrix + shift`."""
        sums, moments = self.sums @ matrix, matrix.T @ self.moments @ matrix
        across = np.outer(sums.sum(axis=0), shift)
        moments += across + across.T + self.images * np.outer(shift, shift)
        return FeatureStatistics(self.counts, sums + np.outer(self.counts, shift), moments)

    def carried(self, rows: ClassRows) -> "FeatureStatistics":
        """The moments cannot be split by class, so a dropped one takes its share of the scatter."""
        kept = FeatureStatistics(
            rows.with_zeros(self.counts), rows.with_zeros(self.sums), self.moments
        )
        if rows.is_dropped.any():
            kept.moments = kept.sums.T @ kept.means + self.scatter * kept.images / self.images
        return kept

    @property
    def images(self) -> float:
        return float(self.counts.sum())

    @property
    def means(self) -> Matrix:
        return self.sums / np.where(self.counts > 0, self.counts, 1)[:, None]

    @property
    def spread(self) -> float:
        """The root mean square distance of an image from its class's mean."""
        return float(
            np.sqrt(max(0, self.moments.trace() - (self.sums * self.means).sum()) / self.images)
        )

    @property
    def scatter(self) -> Matrix:
        """Of each image about its class's mean."""
        return self.moments - self.sums.T @ self.means

    @property
    def usual_likeness(self) -> float:
        """How a new image's features correlate with its class's mean. 0 if there is no telling."""
        taught = self.counts > 0
        if (spare_images := self.images - taught.sum()) < _LEAST_SPARE_IMAGES:
            return 0
        scatter = self.scatter
        variance = max(0, scatter.trace() - scatter.sum() / len(scatter)) / spare_images
        squares = self.means[taught].var(axis=1) * len(scatter) + 1e-12
        # A mean of few images is longer than the true one, by their noise.
        true = np.maximum(squares - variance / self.counts[taught], 0.05 * squares)
        return float(np.mean(true / np.sqrt(squares * (true + variance))))

    def check(self, most_images: int) -> None:
        """Raise `FormatError` unless some set of at most so many images could have these sums."""
        counts = self.counts
        if counts.min() < 0 or np.abs(counts - counts.round()).max() > _TOLERANCE:
            raise FormatError("its counts of images are not whole numbers from 0 up")
        if not 1 <= round(self.images) <= most_images:
            raise FormatError(f"it counts {self.images:.0f} images, and reports {most_images}")
        if self.sums[counts < 0.5].any():
            raise FormatError("it has sums for a class with no images")
        slack = _TOLERANCE * max(self.moments.diagonal().max(), 1e-9)
        try:
            np.linalg.cholesky(self.scatter + slack * np.eye(len(self.moments)))
        except np.linalg.LinAlgError:
            raise FormatError("no images could have these sums and second moments") from None


def _names(rung: int) -> list[str]:
    return [rung_tensor(rung, part) for part in ("counts", "sums", "moments")]


def summed_rungs(arrays: Arrays, rungs: int) -> list[int]:
    return [rung for rung in range(rungs) if _names(rung)[0] in arrays]


class HeadStatistics(NamedTuple):
    """What it takes to tell how a head would answer an image, had that not been in its sums."""

    means: Array
    counts: Array
    constants: Array
    """The scale of the logits, the images' mean leverage, and their `usual_likeness`."""

    @property
    def is_scarce(self) -> NDArray[np.bool_]:
        """As a class is that has just been added. That a device lacks it then says nothing."""
        taught = self.counts > 0
        return taught & (self.counts < np.median(self.counts[taught]) / 2)

    def left_out(self, weight: Array, features: Array, labels: NDArray[np.int64]) -> Matrix:
        """What leaving each image out would add to its logits.

        This is exact by the Sherman-Morrison formula, but for the image's leverage. That needs
        all the moments, so the mean stands in for it.
        """
        scale, leverage, _ = self.constants.tolist()
        residuals = features - self.means[labels]
        leverages = np.full(len(labels), leverage)
        along = residuals @ weight.T / scale
        return float(scale) * _left_out(along, leverages, labels, self.counts)


def _left_out(
    along: Matrix, leverages: Matrix, labels: NDArray[np.int64], counts: Array | Matrix
) -> Matrix:
    """`along` is each image's residual times each class's unscaled row."""
    own, size = (np.arange(len(labels)), labels), counts[labels]
    growth = size / np.maximum(size - 1, 1e-3)
    # An image lies the closer to its class's mean, the fewer others share in that.
    leverages = leverages / growth
    room = 1 - growth * leverages
    towards = leverages[:, None] + along[own][:, None] - along
    change = -np.square(towards) * (growth / room)[:, None] / 2
    change[own] = -(growth**2 * leverages / room - leverages) / 2
    return np.asarray(change, np.float64)


def solve_head(
    total: FeatureStatistics, counts: Matrix | None = None
) -> tuple[Matrix, Matrix, HeadStatistics]:
    """The weight and bias for classes that are equally likely. An untaught class's are zero.

    `counts` are each class's images, if some count for less than one in `total`.
    """
    counts = total.counts if counts is None else counts
    scatter, means, taught = total.scatter, total.means, total.counts > 0
    # One image of each class has no scatter, and then only the distance to it counts.
    floor = 1e-6 * total.moments.trace() + 1e-12
    spread = max(scatter.trace(), floor)
    ridge = _PRIOR_IMAGES * spread / (total.images * len(scatter))
    inverse = np.linalg.inv(scatter + ridge * np.eye(len(scatter)))
    # From the middle of the classes, or float32 would lose small differences of large logits.
    centre = means[taught].mean(axis=0)
    offsets = (means - centre) * taught[:, None]
    weight = offsets @ inverse
    spare_images = max(1, counts.sum() - taught.sum())
    leverage = float(np.clip((len(scatter) - ridge * inverse.trace()) / spare_images, 0, 0.95))
    # The mean of a few images is noisy, so it lies further from any new image than the true one.
    noise = leverage / (1 - leverage) * taught / counts.clip(1)
    bias = (noise - (weight * offsets).sum(axis=1)) / 2
    scale = _calibrated_scale(total, counts, weight, bias, offsets, leverage)
    bias -= weight @ centre
    constants = np.array([scale, leverage, total.usual_likeness])
    fit = HeadStatistics(*(part.astype(np.float32) for part in (means, counts, constants)))
    return scale * weight, scale * bias, fit


def _calibrated_scale(
    total: FeatureStatistics,
    counts: Matrix,
    weight: Matrix,
    bias: Matrix,
    offsets: Matrix,
    leverage: float,
) -> float:
    """The factor on the logits that best suits images that were left out.

    No image is at hand, so they are drawn from the normal distribution that the sums describe.
    """
    classes = np.argsort(-total.counts, kind="stable")[:_CALIBRATION_CLASSES]
    classes = classes[total.counts[classes] > 0]
    weight, offsets, rng = weight[classes], offsets[classes], np.random.default_rng(0)
    labels = np.repeat(np.arange(len(classes)), _CALIBRATION_DRAWS * max(1, 20 // len(classes)))
    variances, axes = np.linalg.eigh(weight @ total.scatter @ weight.T / total.images)
    # A symmetric root, as the signs of the axes are arbitrary.
    root = (axes * np.sqrt(variances.clip(0))) @ axes.T
    along = rng.standard_normal((len(labels), len(classes))) @ root
    logits = (offsets @ weight.T)[labels] + bias[classes] + along
    unit = max(float(logits.std(axis=1).mean()), 1e-30)
    left_out = _left_out(along, np.full(len(labels), leverage), labels, counts[classes])
    logits += left_out * (counts[classes][labels] > 1)[:, None]
    # So few images cannot show that the head is never wrong.
    doubt = max(0.01, 1 / (total.images + 2))
    targets = (1 - doubt) * np.eye(len(classes))[labels] + doubt / len(classes)

    def loss(scale: float) -> float:
        shifted = scale * (logits - logits.max(axis=1, keepdims=True))
        return float(np.log(np.exp(shifted).sum(axis=1)).sum() - (targets * shifted).sum())

    return float(min(np.geomspace(0.3, 30, 120) / max(unit, 1e-9), key=loss))


def sums_forms(spec: FederationSpec, widths: Widths) -> dict[str, TensorForm]:
    """A device sums at its own rung and at every smaller one."""
    forms: dict[str, TensorForm] = {}
    for rung in range(spec.rung_around(widths), len(spec.ladder)):
        features = feature_count(spec.blueprint, spec.ladder[rung])
        forms |= FeatureStatistics.forms(rung, len(spec.classes), features)
    return forms
