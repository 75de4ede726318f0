"""The models that a device could serve within its plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.learning.features import Backbone, Joined
from edge_sdk.personal.head import HeadRecipe, with_personal_head
from edge_sdk.personal.plan import ServingPlan
from edge_sdk.personal.pruning import prune_with_repair
from edge_sdk.personal.scoring import Score, score
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_core.model.slicing import is_inside, overlap, slice_model
from fedfit_core.model.tensors import Array, Widths
from fedfit_export import Predictor
from fedfit_export.familiarity import Familiarity
from fedfit_export.graph import export_onnx
from fedfit_export.int8 import export_int8
from fedfit_export.metadata import Provenance

_MOST_INT8_LOSS = 0.01
# The share of an answer's probability that rounding may move, on average.
_MOST_INT8_MOVE = 0.04
# Brightness and contrast.
_UNLIKE, _UNLIKE_IMAGES = ((0.4, 1.0), (1.0, 0.4)), 48


@dataclass(frozen=True)
class Material:
    """What candidates are made from."""

    source: Model
    provenance: Provenance
    head: HeadRecipe | None
    calibration: Examples
    hold_out: Examples
    """In these last two, an image without a label carries the uncut model's answer."""
    features: Array | None = None
    familiarity: Familiarity | None = None
    backbone: Backbone | Joined | None = None
    """All three suit only the uncut model. The features are of the head's images."""
    chooses_by_labels: bool = True
    """A handful of labels among many unlabelled images is too few to choose a model by."""
    exported_classes: tuple[bool, ...] | None = None


class Candidate(NamedTuple):
    file: bytes
    score: Score
    """To choose by."""
    figure: Score | None
    """On labelled images alone."""
    is_whole: bool = False


class _Cut(NamedTuple):
    model: Model
    provenance: Provenance
    score: Score | None
    """Cross-validated, where there are labels to judge by."""
    is_whole: bool

    def exported(self, material: Material, threads: int, *, is_rounded: bool = False) -> Candidate:
        file = export_onnx(self.model, self.provenance)
        chosen_by = self.score if material.chooses_by_labels else None
        # The whole model in float has no rival, so it need not be run for a score.
        if self.is_whole and not is_rounded:
            chosen_by = chosen_by or Score(0, 0)
        by = chosen_by or score(file, material.hold_out, threads)
        return Candidate(file, by, self.score, self.is_whole)


def candidates(spec: FederationSpec, material: Material, plan: ServingPlan) -> Iterator[Candidate]:
    """The safest first: that one is taken when there is nothing to judge by."""
    full, threads = material.source.layout.widths, plan.limits.threads
    float_widths = full if material.source.blueprint.teacher else overlap(full, plan.float32.widths)
    for cut in _cuts(spec, material, float_widths, threads):
        yield cut.exported(material, threads)
    if plan.int8 and len(material.calibration):
        widths = overlap(full, plan.int8.widths)
        if spec.macs(widths) > spec.macs(float_widths):
            for cut in _cuts(spec, material, widths, threads):
                if quantised := _quantised(cut, material, plan):
                    yield quantised


def _cuts(spec: FederationSpec, material: Material, widths: Widths, threads: int) -> Iterator[_Cut]:
    def personalised(folded: Model, *, repaired: bool = False) -> _Cut:
        is_personal, judged = material.provenance.personalised, None
        is_whole = widths == source.layout.widths
        if material.head:
            features = material.features if is_whole else None
            folded, judged = with_personal_head(folded, material.head, threads, features)
            is_personal |= material.head.lean > 0
        facts = {"personalised": is_personal, "repaired": repaired}
        provenance = material.provenance.model_copy(update=facts)
        return _Cut(folded, provenance, judged if judged and judged.images else None, is_whole)

    source = material.source
    if widths == source.layout.widths:
        yield personalised(fold(source))
        return
    rung = next((rung for rung in spec.ladder if is_inside(rung, widths)), None)
    slices_work = not (spec.origin.repaired and len(material.calibration))
    if rung and slices_work:
        yield personalised(fold(slice_model(source, rung)))
    if len(material.calibration):
        cut = prune_with_repair(fold(source), widths, material.calibration, threads)
        yield personalised(cut, repaired=True)
    if rung != widths and slices_work:
        yield personalised(fold(slice_model(source, widths)))


def _quantised(cut: _Cut, material: Material, plan: ServingPlan) -> Candidate | None:
    """None if it loses more than a point against the same model in float, or is fragile."""
    limits, images = plan.limits, material.calibration
    quantised = export_int8(
        cut.model, cut.provenance, images, cpu_features=limits.cpu_features, threads=limits.threads
    )
    exact = cut.exported(material, limits.threads, is_rounded=True)
    if not _agrees_elsewhere(exact.file, quantised, images, limits.threads):
        return None
    # A small hold-out alone could miss a loss of a few points.
    for examples in (images, material.hold_out):
        before, after = (score(file, examples, limits.threads) for file in (exact.file, quantised))
        if before.accuracy - after.accuracy > _MOST_INT8_LOSS + 1e-9:
            return None
    # The head has seen these images, so they tell only what rounding changes.
    accuracy = min(1, max(0, exact.score.accuracy + after.accuracy - before.accuracy))
    loss = exact.score.loss + after.loss - before.loss
    rounded = exact.score._replace(accuracy=accuracy, loss=loss)
    figure = rounded if exact.figure and material.chooses_by_labels else exact.figure
    return Candidate(quantised, rounded, figure, cut.is_whole)


def _agrees_elsewhere(exact: bytes, quantised: bytes, images: Examples, threads: int) -> bool:
    """On inputs unlike those that it was calibrated on, as a camera gives at dusk or in fog."""
    models = [Predictor(file, threads=threads) for file in (exact, quantised)]
    for gain, contrast in _UNLIKE:
        moves = []
        for batch in images.sample(_UNLIKE_IMAGES).batches(1):
            middle = batch.mean(axis=(1, 2), keepdims=True)
            unlike = (gain * (middle + contrast * (batch - middle))).astype(batch.dtype)
            before, after = (model.probabilities(unlike) for model in models)
            moves.append(np.abs(before - after).sum() / 2)
        if np.mean(moves) > _MOST_INT8_MOVE:
            return False
    return True
