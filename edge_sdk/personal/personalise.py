"""From a served model and local images to the ONNX file that the app predicts with."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from edge_sdk.data.examples import UNLABELLED, Examples, LocalSamples
from edge_sdk.learners.standing import is_counted_in
from edge_sdk.learning.features import Backbone
from edge_sdk.methods import device_half
from edge_sdk.personal.candidates import Material, candidates
from edge_sdk.personal.head import HeadRecipe, most_images
from edge_sdk.personal.plan import (
    PersonalRequest,
    PersonalResult,
    Served,
    ServingLimits,
    ServingPlan,
    Size,
)
from edge_sdk.personal.pruning import with_local_statistics
from edge_sdk.personal.scoring import Score, is_surely_better, score_logits
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import ModelFacts
from fedfit_core.methods import method_named, settings_of
from fedfit_core.methods.statistics import feature_count
from fedfit_core.model.blueprint import Model
from fedfit_core.model.class_rows import head_tensors
from fedfit_core.model.folding import fold
from fedfit_core.model.tensors import Array
from fedfit_core.support.errors import FormatError
from fedfit_export import ModelInfo, Predictor
from fedfit_export.corrections import MOST_CHECKED, with_corrections
from fedfit_export.familiarity import Familiarity, with_familiarity
from fedfit_export.graph import read_features
from fedfit_export.metadata import Provenance

_CALIBRATION_IMAGES = 256
_MOST_JUDGED = 2048
_ENOUGH_LABELS = 20
_LABELLED_AT_ONCE = 256


def personalise(request: PersonalRequest) -> PersonalResult:
    """Take the best candidate, unless the current model is better beyond doubt."""
    served, facts = device_half(request.spec).open_download(*request.served)
    material, shared_score = _gather(request, served, facts)
    best = max(
        candidates(request.spec, material, request.plan),
        key=lambda candidate: (candidate.score.accuracy, -candidate.score.loss),
    )
    info = Predictor(best.file).info
    file = with_familiarity(best.file, material.familiarity if best.is_whole else None)
    is_exact = best.is_whole and info.precision != "int8"
    corrected = _corrected(file, request, material.backbone if is_exact else None)
    result = PersonalResult(corrected, info, facts)
    if shared_score.images:
        before = shared_score.accuracy if facts.trained and not request.fine_tuned else None
        accuracy = best.score.accuracy
        result = PersonalResult(
            result.replacement, info, facts, best.score.images, accuracy, before, accuracy
        )
    if (kept := _better_current(request, material, best.file, info)) is None:
        return result
    # Its head has seen these images, so it has no fair figure on them.
    return replace(result, replacement=None, info=kept, hold_out_accuracy=None)


def _corrected(file: bytes, request: PersonalRequest, backbone: Backbone | None = None) -> bytes:
    if not (request.images and request.images.corrections):
        return file
    latest, limits = request.images.corrections[-MOST_CHECKED:], request.plan.limits
    pairs = zip((batch[0] for batch in latest.batches(1)), latest.labels.tolist(), strict=True)
    known = backbone.features(latest) if backbone else ()
    return with_corrections(
        file, pairs, known_features=known, most_bytes=limits.file_bytes, threads=limits.threads
    )


def _better_current(
    request: PersonalRequest, material: Material, rival: bytes, rival_info: ModelInfo
) -> ModelInfo | None:
    if not (
        request.current and (info := _still_allowed(request.current, request.plan, rival_info))
    ):
        return None
    # A run without its images must not undo what an earlier one fitted to them.
    if info.personalised > rival_info.personalised and not material.head:
        return info
    # An older head from sums can win on this device's images just by knowing fewer classes.
    if settings_of(request.spec).has_frozen_backbone:
        return None
    threads = request.plan.limits.threads
    if not is_surely_better(request.current, rival, material.hold_out, threads):
        return None
    return info if _corrected(request.current, request) == request.current else None


def rehearse(spec: FederationSpec, rung: int, int8: bool) -> None:
    """Do on noise the most that personalising from this rung can involve."""
    half, widths = device_half(spec), spec.ladder[rung]
    noise = Examples.noise(64, spec.blueprint.image, len(spec.classes))
    smaller = Size(widths=spec.ladder[min(rung + 1, len(spec.ladder) - 1)])
    plan = ServingPlan(
        limits=ServingLimits(threads=1, rung=rung),
        float32=smaller,
        int8=Size(widths=widths) if int8 else None,
    )
    served = wire.encode(half.served_stand_in(widths), ModelFacts(version=0, trained=True))
    images = LocalSamples(noise, noise[:16])
    personalise(PersonalRequest(spec, Served(served), None, images, plan, current=None))


def _still_allowed(current: bytes, plan: ServingPlan, rival: ModelInfo) -> ModelInfo | None:
    try:
        info = Predictor(current).info
    except FormatError:
        return None
    # A guess that happens to suit a small hold-out must not keep a trained model out.
    return info if plan.admits(info) and info.trained >= rival.trained else None


def _gather(
    request: PersonalRequest, served: wire.Payload, facts: ModelFacts
) -> tuple[Material, Score]:
    """What candidates are made from, and the score of their source where labels can judge it."""
    spec, half, method = request.spec, device_half(request.spec), method_named(request.spec.method)
    memory, threads = (
        wire.decode(request.memory)[0] if request.memory else None,
        request.plan.limits.threads,
    )
    if request.fine_tuned:
        own: Model | None = half.model_from(wire.decode(request.fine_tuned)[0])
    else:
        own = half.own_model(served, memory)
    source = own or half.shared_model(served)
    provenance = Provenance(
        classes=spec.classes,
        roster=spec.roster,
        federation=spec.name,
        version=facts.version,
        trained=facts.trained or own is not None,
        personalised=request.fine_tuned is not None,
    )
    nothing = Examples.of(np.empty(0, np.uint8), np.empty(0, np.int64))
    images = request.images or LocalSamples(nothing, nothing)
    hold_out = images.hold_out.labelled() if _is_judged_by_labels(images) else images.hold_out
    calibration, hold_out = (
        images.training.sample(_CALIBRATION_IMAGES),
        hold_out.sample(_MOST_JUDGED),
    )
    if not (own or method.shares_statistics) and len(calibration):
        source = with_local_statistics(source, calibration, threads)
    folded = fold(source)
    backbone = None
    if facts.backbones and own is None:
        backbone = Backbone(lambda: folded, facts.backbones[0], request.features, threads)
    read = backbone.features if backbone else partial(read_features, folded, threads=threads)
    calibration, hold_out = (
        _completed(calibration, folded, read),
        _completed(hold_out, folded, read),
    )
    fit = half.head_statistics_in(served)
    familiarity = Familiarity.of(fit, source.layout.macs() / spec.layout.macs())
    material = Material(
        source, provenance, None, calibration, hold_out, None, familiarity, backbone
    )
    if not images.labelled():
        return material, Score(0, 0)

    has_stepped = request.has_trained or request.fine_tuned is not None
    has_seen = has_stepped and not half.settings.has_frozen_backbone
    examples, judged = _for_the_head(images, source, has_seen)
    features, (weight, bias) = read(examples), _head_of(folded)
    left_out = np.zeros((len(examples), len(bias)), np.float32)
    if fit and is_counted_in(facts.version, memory):
        # Without its only image, a class is unknown.
        judged &= (has_others := fit.counts[examples.labels] > 1.5)
        left_out[has_others] = fit.left_out(
            weight, features[has_others], examples.labels[has_others]
        )
    fitted = _teaches_the_head(examples, images.corrections)
    # Fine-tuning has learnt the label mix already.
    offset = half.logit_offset(examples[:0] if request.fine_tuned else examples[fitted])
    if fit:
        offset[fit.is_scarce] = offset.max()
    recipe = HeadRecipe(
        examples,
        offset,
        judged,
        left_out,
        fitted=fitted,
        lean=request.lean if half.settings.personal_head else 0,
        taught=fit.counts > 0 if fit else method.shares_model and facts.trained,
        home_advantage=half.home_advantage() if has_seen else 0,
    )
    logits = (features @ weight.T + bias + left_out)[judged]
    return replace(material, head=recipe, features=features), score_logits(logits, examples[judged])


def _for_the_head(
    images: LocalSamples, source: Model, has_seen_training: bool
) -> tuple[Examples, NDArray[np.bool_]]:
    """As many labelled images as a head is fitted on, and which of them can judge it."""
    most = most_images(feature_count(source.blueprint), source.blueprint.head.channels)
    held_out = images.hold_out.labelled().sample(most // 2)
    training = images.training.labelled().sample(most - len(held_out))
    judged = np.repeat([not has_seen_training, True], [len(training), len(held_out)])
    return training + held_out, judged & _is_judged_by_labels(images)


def _teaches_the_head(examples: Examples, corrections: Examples | None) -> NDArray[np.bool_]:
    """A few corrections are a class's hardest cases, and alone they would mislead a head."""
    is_correction = np.isin(examples.rows, corrections.rows if corrections else ())
    counts, usual = (np.bincount(one) for one in (examples.labels, examples.labels[~is_correction]))
    if not usual.any():
        return np.ones(len(examples), bool)
    is_enough = counts[examples.labels] >= usual[usual > 0].mean() / 2
    return np.asarray(np.isin(examples.labels, np.flatnonzero(usual)) | is_enough)


def _is_judged_by_labels(images: LocalSamples) -> bool:
    """A handful of labels among many unlabelled images is too few to choose a model by."""
    return len(images.hold_out.labelled()) >= min(_ENOUGH_LABELS, len(images.hold_out))


def _head_of(folded: Model) -> list[Array]:
    return [folded.weights[name] for name in head_tensors(folded.blueprint)]


def _completed(examples: Examples, folded: Model, read: Callable[[Examples], Array]) -> Examples:
    """A sample without a label gets the model's answer."""
    labels, (weight, bias) = examples.labels.copy(), _head_of(folded)
    missing = np.flatnonzero(labels == UNLABELLED)
    for start in range(0, len(missing), _LABELLED_AT_ONCE):
        part = missing[start : start + _LABELLED_AT_ONCE]
        labels[part] = (read(examples[part]) @ weight.T + bias).argmax(axis=1)
    return replace(examples, labels=labels)
