"""The models that a device could serve within its plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from edge_sdk.data.examples import Examples
from edge_sdk.learning.features import Backbone
from edge_sdk.personal.head import HeadRecipe, with_personal_head
from edge_sdk.personal.plan import ServingPlan
from edge_sdk.personal.pruning import prune_with_repair
from edge_sdk.personal.scoring import Score, score
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_core.model.slicing import is_inside, overlap, slice_model
from fedfit_core.model.tensors import Array, Widths
from fedfit_export.familiarity import Familiarity
from fedfit_export.graph import export_onnx
from fedfit_export.int8 import export_int8
from fedfit_export.metadata import Provenance

_MOST_INT8_LOSS = 0.01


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
    backbone: Backbone | None = None
    """All three suit only the uncut model. The features are of the head's images."""


class Candidate(NamedTuple):
    file: bytes
    score: Score
    is_whole: bool = False


class _Cut(NamedTuple):
    model: Model
    provenance: Provenance
    score: Score | None
    """Cross-validated, where there are labels to judge by."""
    is_whole: bool

    def exported(self, material: Material, threads: int) -> Candidate:
        file = export_onnx(self.model, self.provenance)
        return Candidate(file, self.score or score(file, material.hold_out, threads), self.is_whole)


def candidates(spec: FederationSpec, material: Material, plan: ServingPlan) -> Iterator[Candidate]:
    """The safest first: that one is taken when there is nothing to judge by."""
    full, threads = material.source.layout.widths, plan.limits.threads
    float_widths = overlap(full, plan.float32.widths)
    for cut in _cuts(spec, material, float_widths, threads):
        # The whole model in float has no rival, so it need not be run for a score.
        unrivalled = cut._replace(score=cut.score or Score(0, 0)) if cut.is_whole else cut
        yield unrivalled.exported(material, threads)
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
    """None if it loses more than a point against the same model in float."""
    limits, images = plan.limits, material.calibration
    quantised = export_int8(
        cut.model, cut.provenance, images, cpu_features=limits.cpu_features, threads=limits.threads
    )
    exact = cut.exported(material, limits.threads)
    # A small hold-out alone could miss a loss of a few points.
    for examples in (images, material.hold_out):
        before, after = (score(file, examples, limits.threads) for file in (exact.file, quantised))
        if before.accuracy - after.accuracy > _MOST_INT8_LOSS + 1e-9:
            return None
    # The head has seen these images, so they tell only what rounding changes.
    accuracy = min(1, max(0, exact.score.accuracy + after.accuracy - before.accuracy))
    loss = exact.score.loss + after.loss - before.loss
    return Candidate(quantised, exact.score._replace(accuracy=accuracy, loss=loss), cut.is_whole)
