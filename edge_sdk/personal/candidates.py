"""The models that a device could serve within its plan."""

from collections.abc import Iterator
from dataclasses import dataclass

from edge_sdk.data.examples import Examples
from edge_sdk.personal.head import with_personal_head
from edge_sdk.personal.plan import ServingPlan
from edge_sdk.personal.pruning import prune_with_repair
from edge_sdk.personal.scoring import score
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.folding import fold
from fedfit_core.model.ladder import is_inside, overlap
from fedfit_core.model.layout import Model
from fedfit_core.model.slicing import slice_model
from fedfit_core.model.tensors import Array, Widths
from fedfit_export.graph import export_onnx
from fedfit_export.int8 import export_int8
from fedfit_export.metadata import Provenance

_MOST_INT8_LOSS = 0.01


@dataclass(frozen=True)
class Material:
    """What candidates are made from."""

    source: Model
    provenance: Provenance
    labelled: Examples
    """Fits the head."""
    logit_offset: Array
    calibration: Examples
    hold_out: Examples
    """In these last two, an image without a label carries the uncut model's answer."""


def candidates(spec: FederationSpec, material: Material, plan: ServingPlan) -> Iterator[bytes]:
    """ONNX files, the safest first: that one is taken when there is nothing to judge by."""
    full = material.source.layout.widths
    float_widths = overlap(full, plan.float32.widths)
    for model, provenance in _cuts(spec, material, float_widths, plan.limits.threads):
        yield export_onnx(model, provenance)
    if plan.int8 and len(material.calibration):
        widths = overlap(full, plan.int8.widths)
        if spec.layout.macs(widths) > spec.layout.macs(float_widths):
            for model, provenance in _cuts(spec, material, widths, plan.limits.threads):
                if quantised := _quantised(model, provenance, material, plan):
                    yield quantised


def _cuts(
    spec: FederationSpec, material: Material, widths: Widths, threads: int
) -> Iterator[tuple[Model, Provenance]]:
    def personalised(folded: Model, *, repaired: bool = False) -> tuple[Model, Provenance]:
        if len(material.labelled):
            folded = with_personal_head(folded, material.labelled, material.logit_offset, threads)
        is_personal = material.provenance.personalised or len(material.labelled) > 0
        facts = {"personalised": is_personal, "repaired": repaired}
        return folded, material.provenance.model_copy(update=facts)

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


def _quantised(
    model: Model, provenance: Provenance, material: Material, plan: ServingPlan
) -> bytes | None:
    """None if it loses more than a point against the same model in float."""
    limits, images = plan.limits, material.calibration
    quantised = export_int8(
        model, provenance, images, cpu_features=limits.cpu_features, threads=limits.threads
    )
    exact = export_onnx(model, provenance)
    # A small hold-out alone could miss a loss of a few points.
    for examples in (material.hold_out, images):
        before, after = (score(file, examples, limits.threads) for file in (exact, quantised))
        if before.accuracy - after.accuracy > _MOST_INT8_LOSS + 1e-9:
            return None
    return quantised
