"""From a served model and local images to the ONNX file that the app predicts with."""

from dataclasses import replace

import numpy as np

from edge_sdk.data.examples import UNLABELLED, Examples, LocalImages
from edge_sdk.methods import device_half
from edge_sdk.personal.candidates import Material, candidates
from edge_sdk.personal.plan import PersonalRequest, PersonalResult, ServingLimits, ServingPlan, Size
from edge_sdk.personal.pruning import with_local_statistics
from edge_sdk.personal.scoring import answers, score
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import ModelFacts
from fedfit_core.methods import method_named
from fedfit_core.model.layout import Model
from fedfit_core.support.errors import FormatError
from fedfit_export import ModelInfo, Predictor
from fedfit_export.graph import export_onnx
from fedfit_export.metadata import Provenance

_CALIBRATION_IMAGES = 256
_MOST_JUDGED = 2048
_ENOUGH_LABELS = 20


def personalise(request: PersonalRequest) -> PersonalResult:
    """Keep the best candidate on the hold-out, unless the current model does better there."""
    served, facts = device_half(request.spec).open_download(request.served)
    material, threads = _gather(request, served, facts), request.plan.limits.threads
    judges = material.hold_out
    scored = (
        (score(file, judges, threads), file)
        for file in candidates(request.spec, material, request.plan)
    )
    best_score, best = max(scored, key=lambda pair: (pair[0].accuracy, -pair[0].loss))
    replacement: bytes | None = best
    info, accuracy = Predictor(best).info, best_score.accuracy

    if request.current and (current := _still_allowed(request.current, request.plan, info)):
        current_accuracy = score(request.current, judges, threads).accuracy
        # A run without its images must not undo what an earlier one fitted to them.
        if current_accuracy > accuracy or current.personalised > info.personalised:
            replacement, info, accuracy = None, current, current_accuracy
    if not (len(judges) and request.images and _is_judged_by_labels(request.images)):
        return PersonalResult(replacement, info, facts)
    before = None
    if facts.trained and not request.fine_tuned:
        before = score(export_onnx(material.source, material.provenance), judges, threads).accuracy
    return PersonalResult(
        replacement, info, facts, len(judges), accuracy, before, best_score.accuracy
    )


def rehearse(spec: FederationSpec, rung: int, int8: bool) -> None:
    """Do on noise the most that personalising from this rung can involve."""
    half, widths = device_half(spec), spec.ladder[rung]
    noise = Examples.noise(64, spec.blueprint.image.shape, len(spec.classes))
    smaller = Size(widths=spec.ladder[min(rung + 1, len(spec.ladder) - 1)])
    plan = ServingPlan(
        limits=ServingLimits(threads=1, rung=rung),
        float32=smaller,
        int8=Size(widths=widths) if int8 else None,
    )
    served = wire.encode(half.served_stand_in(widths), ModelFacts(version=0, trained=True))
    images = LocalImages(noise, noise[:16])
    personalise(PersonalRequest(spec, served, None, images, plan, current=None))


def _still_allowed(current: bytes, plan: ServingPlan, rival: ModelInfo) -> ModelInfo | None:
    try:
        info = Predictor(current).info
    except FormatError:
        return None
    # A guess that happens to suit a small hold-out must not keep a trained model out.
    return info if plan.admits(info) and info.trained >= rival.trained else None


def _gather(request: PersonalRequest, served: wire.Payload, facts: ModelFacts) -> Material:
    spec, half = request.spec, device_half(request.spec)
    if request.fine_tuned:
        own: Model | None = half.model_from(wire.decode(request.fine_tuned)[0])
    else:
        own = half.own_model(served, wire.decode(request.memory)[0] if request.memory else None)
    source = own or half.shared_model(served)
    provenance = Provenance(
        classes=spec.classes,
        federation=spec.name,
        version=facts.version,
        trained=facts.trained or own is not None,
        personalised=request.fine_tuned is not None,
    )
    nothing = Examples.of(np.empty(0, np.uint8), np.empty(0, np.int64))
    images = request.images or LocalImages(nothing, nothing)
    labelled, hold_out = images.training.labelled(), images.hold_out.labelled()
    if not _is_judged_by_labels(images):
        hold_out = images.hold_out
    calibration = images.training.sample(_CALIBRATION_IMAGES)
    hold_out = hold_out.sample(_MOST_JUDGED)
    if not (own or method_named(spec.method).shares_statistics) and len(calibration):
        source = with_local_statistics(source, calibration, request.plan.limits.threads)
    if UNLABELLED in calibration.labels or UNLABELLED in hold_out.labels:
        teacher = Predictor(export_onnx(source, provenance))
        calibration, hold_out = _completed(calibration, teacher), _completed(hold_out, teacher)
    if not half.settings.personal_head:
        labelled = labelled[:0]
    # Fine-tuning has learnt the label mix already.
    offset = half.logit_offset(labelled[:0] if request.fine_tuned else labelled)
    return Material(source, provenance, labelled, offset, calibration, hold_out)


def _is_judged_by_labels(images: LocalImages) -> bool:
    """A handful of labels among many unlabelled images is too few to choose a model by."""
    return len(images.hold_out.labelled()) >= min(_ENOUGH_LABELS, len(images.hold_out))


def _completed(examples: Examples, teacher: Predictor) -> Examples:
    labels, missing = examples.labels.copy(), examples.labels == UNLABELLED
    labels[missing] = answers(teacher, examples[missing])
    return replace(examples, labels=labels)
