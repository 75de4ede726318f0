"""The head under differential privacy: noisy sums of directions, one for each class.

A public projection reduces an image's features to a few numbers, as noise costs less in few
dimensions. Every size has its own projection into the same space, so all their sums add up.
The teacher has directions of its own beside those, as no CNN can stand in for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedfit_core.formats.wire import TensorForm
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods.batches import SUMS
from fedfit_core.methods.statistics import Matrix, feature_lift, features_at
from fedfit_core.model.tensors import Array, Arrays, rung_tensor
from fedfit_core.options import MOST_DIRECTIONS

PROJECTION = "projection"
CLASS_SUMS = "class_sums"
NOISE = "noise"
"""Their noise's variance, in `NOISE_PARTS` of what one release needs."""
NOISE_PARTS = 1000
COUNT_SHARE = 0.25
"""With this much, a dozen images show that a class has been taught at all."""


class _Recipe(NamedTuple):
    directions: int
    whitening: float
    """From 0, which keeps each direction's spread, to 1, which evens them out."""
    ridge: float
    """How far a smaller size's projection stays with the full one's, for the channels it has."""


# Made-up images say less about which directions matter, and about how the sizes differ.
_FROM_PHOTOS, _FROM_MADE_UP = _Recipe(40, 0.3, 0.3), _Recipe(96, 0.7, 10)
# A smaller size's features are somewhat shorter, as they are fewer.
_SMALLER_SIZES_GAIN = 1.5
_TEACHERS_DIRECTIONS = 96
# Of an image of usual length that points exactly along its class.
_FULL_LOGIT = 12
# Of an image's squared length. The rest is for the CNN, whose sizes thus get more noise.
_TEACHERS_SHARE = 1 / 3


def direction_count(classes: int, features: int, *, from_photos: bool, has_teacher: bool) -> int:
    usual = max((_FROM_PHOTOS if from_photos else _FROM_MADE_UP).directions, 2 * classes)
    return min(usual + has_teacher * _TEACHERS_DIRECTIONS, features, MOST_DIRECTIONS)


def noisy_forms(spec: FederationSpec) -> dict[str, TensorForm]:
    shape = (len(spec.classes), spec.privacy.directions + bool(spec.privacy.count_share))
    return {CLASS_SUMS: TensorForm(SUMS, shape), NOISE: TensorForm(SUMS, (1,))}


def class_weights(sums: Matrix | Array, projection: Array) -> Array:
    """The head's row for each sum of directions. A CNN has no part in the teacher's."""
    sums = sums * projection.any(axis=0)
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    return np.asarray(_FULL_LOGIT * sums / lengths.clip(1e-9) @ projection.T, np.float32)


def projection_name(rung: int) -> str:
    return rung_tensor(rung, PROJECTION)


def projection_shape(spec: FederationSpec, rung: int) -> tuple[int, int]:
    return features_at(spec, spec.ladder[rung]), spec.privacy.directions


def fit_projections(
    spec: FederationSpec, features: Sequence[Array], *, from_photos: bool
) -> Arrays:
    """From each rung's features of public images. A projection's usual length is 1.

    The CNN's rungs need the same images. For the teacher's, a few will do.
    """
    first, recipe = spec.full_rung, _FROM_PHOTOS if from_photos else _FROM_MADE_UP
    spare = min(_TEACHERS_DIRECTIONS, spec.privacy.directions // 2) if first else 0
    found = _cnn_projections(spec, features[first:], recipe, spec.privacy.directions - spare)
    projections = [np.pad(one, ((0, 0), (0, spare))) for one in found]
    if spec.teacher:
        # Random directions of the class token did as well as fitted ones.
        width, rng = spec.teacher.architecture.width, np.random.default_rng(spec.seed)
        axes = np.zeros((2 * width, spec.privacy.directions))
        axes[:width, axes.shape[1] - spare :] = rng.standard_normal((width, spare))
        own = _TEACHERS_SHARE**0.5 * _of_usual_length(axes, features[0][:, : 2 * width])
        cnn = feature_lift(spec, spec.ladder[0])[2 * width :] @ projections[0]
        projections[:0] = [np.vstack([own, (1 - _TEACHERS_SHARE) ** 0.5 * cnn])] * first
    return {projection_name(rung): one for rung, one in enumerate(projections)}


def _cnn_projections(
    spec: FederationSpec, features: Sequence[Array], recipe: _Recipe, count: int
) -> list[Array]:
    cleaners = [_without_common_part(one.mean(axis=0)) for one in features]
    full, *smaller = (one @ cleaner for one, cleaner in zip(features, cleaners, strict=True))
    _, spreads, axes = np.linalg.svd(full, full_matrices=len(full) < count)
    spreads = np.pad(spreads, (0, count))[:count].clip(1e-3 * spreads[0] + 1e-12)
    projections = [cleaners[0] @ axes[:count].T * spreads**-recipe.whitening]
    codes = full @ projections[0]
    pruned = spec.ladder[spec.full_rung + 1 :]
    for own, cleaner, widths in zip(smaller, cleaners[1:], pruned, strict=True):
        gram, kept = own.T @ own, feature_lift(spec, widths)
        ridge = recipe.ridge * gram.trace() / len(gram) + 1e-12
        prior = _SMALLER_SIZES_GAIN * cleaner @ kept @ projections[0]
        projections.append(
            np.linalg.solve(gram + ridge * np.eye(len(gram)), own.T @ codes + ridge * prior)
        )
    return list(map(_of_usual_length, projections, features))


def blind_projection(spec: FederationSpec, rung: int) -> Array:
    """For a model that came with none: random directions."""
    features, count = projection_shape(spec, spec.full_rung)
    axes = np.linalg.qr(np.random.default_rng(spec.seed).standard_normal((features, count))).Q
    own = feature_lift(spec, spec.ladder[rung]) @ axes
    return np.asarray(own - own.mean(axis=0), np.float32)


def _without_common_part(mean: Array) -> Matrix:
    """Removes the mean's direction and an even level, however much of them an image has.

    Subtracting the mean would leave a long common part in images unlike the public ones.
    """
    common = np.linalg.qr(np.stack([mean, np.ones_like(mean)], axis=1).astype(np.float64)).Q
    return np.asarray(np.eye(len(mean)) - common @ common.T)


def _of_usual_length(projection: Matrix, features: Array) -> Array:
    length = np.linalg.norm(features @ projection, axis=1).mean()
    return np.asarray(projection / max(length, 1e-6), np.float32)
