"""From an admin's choice of model to the request, and the weights, that create a federation."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from edge_sdk.data.examples import Examples
from fedfit.models.adapting import with_frozen
from fedfit.models.calibration import MOST_SAMPLES, topped_up, unlabelled
from fedfit.models.choice import ModelChoice
from fedfit.models.loading import load_model
from fedfit.models.taps import with_taps
from fedfit_core.creation import NewFederation, Start
from fedfit_core.messages.federation import Origin
from fedfit_core.methods import method_named
from fedfit_core.methods.directions import direction_count, fit_projections
from fedfit_core.methods.statistics import feature_count
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_core.model.repairs import repair_name, repaired_slice
from fedfit_core.model.slicing import slice_weights
from fedfit_core.support.errors import InputError
from fedfit_export.inputs import Modality, modality_of

if TYPE_CHECKING:
    from torch import nn


_SMALLEST_USEFUL_SIDE = 64
_VIEWS = 500

logger = logging.getLogger(__name__)


def prepare(
    request: NewFederation,
    choice: ModelChoice,
    *,
    module: "nn.Module | None" = None,
    calibration: Callable[[Modality], Examples] | None = None,
    threads: int = 1,
) -> tuple[NewFederation, Start | None]:
    loaded = load_model(request, choice, module)
    if loaded is None:
        _refuse_idle_options(choice, calibration)
        if method_named(request.method).has_frozen_backbone:
            remedy = "--weights" if request.input_format().has_front_end else "--preset photos"
            logger.warning("this method never trains the backbone, which is random: add %s", remedy)
        return request.model_copy(update={"model": choice.model}), None
    model, pretrained = loaded.model, choice.pretrained
    if pretrained is None:
        pretrained = bool(
            loaded.has_given_weights or calibration or choice.freeze or _has_seen_images(model)
        )
    for name, array in model.weights.items():
        if not np.isfinite(array).all():
            raise InputError(f"the model's tensor {name!r} holds NaN or infinity")
    is_frozen = method_named(request.method).has_frozen_backbone
    # Under epsilon the features are cut down to a few dozen numbers anyway.
    if pretrained and is_frozen and not (request.epsilon or model.blueprint.image.has_front_end):
        model = with_taps(model)
    usual = "fixed" if pretrained and method_named(request.method).can_freeze else "shared"
    is_fixed = (choice.batch_norm or usual) == "fixed"
    blueprint = with_frozen(model.blueprint, choice.freeze, fixed_statistics=is_fixed)
    # A standardised filter is rescaled in each slice, which would undo a repair.
    repaired = pretrained and not model.layout.standardised_layers
    modality, reads_pixels = modality_of(blueprint.image), not blueprint.image.has_front_end
    stand_ins = modality.stand_ins(MOST_SAMPLES)
    if not (calibration or stand_ins):
        repaired = False
        if request.epsilon:
            raise InputError("epsilon needs public recordings to calibrate on (--calibration)")
    origin = Origin(
        given=True,
        pretrained=pretrained,
        trained=pretrained and loaded.kept_head,
        repaired=repaired,
    )
    request = request.model_copy(update={"model": None, "blueprint": blueprint, "origin": origin})
    even_ladder = request.to_spec().ladder
    if reads_pixels:
        _advise(request, max(blueprint.image.shape[:2]), has_calibration=calibration is not None)
    if request.epsilon and calibration:
        logger.warning("the calibration images are not protected: use public ones, not devices'")
    elif request.epsilon:
        logger.warning("public photos (--calibration) also make the noise cost far less accuracy")
    start = Start(model.weights)
    if not (repaired or request.epsilon):
        return request, start
    from fedfit.models.ranking import rank_and_search

    images = calibration(modality) if calibration else unlabelled(stand_ins or ())
    if repaired:
        shares = (
            request.sizes if method_named(request.method).keeps_rungs and reads_pixels else None
        )
        ranked, ladder = rank_and_search(model, shares, images, threads, are_real=bool(calibration))
        start = ranked.start([rung.widths for rung in ladder] or even_ladder)
        request = request.model_copy(update={"ladder": tuple(ladder) or None})
    if request.epsilon:
        return _with_projections(request, start, images, threads, from_photos=bool(calibration))
    return request, start


def _refuse_idle_options(choice: ModelChoice, calibration: object) -> None:
    given = choice.model_dump(exclude={"model"}) | {"calibration": calibration}
    if idle := [name for name, value in given.items() if value]:
        raise InputError(f"{idle[0]} needs weights, or a model of your own")


def _has_seen_images(model: Model) -> bool:
    return any(model.weights[f"{norm.name}.mean"].any() for norm in model.blueprint.norms)


def _advise(request: NewFederation, side: int, *, has_calibration: bool) -> None:
    if not request.origin.pretrained:
        logger.warning(
            "the model is taken to be untrained. If it is trained, give calibration images "
            "(--calibration), or its smaller sizes will start badly"
        )
    elif request.origin.repaired and not has_calibration:
        logger.warning(
            "no calibration images: channels are ranked on synthetic ones. A hundred photos like "
            "the devices' (--calibration) start the smaller sizes better"
        )
    if request.origin.pretrained and not request.origin.trained and side < _SMALLEST_USEFUL_SIDE:
        logger.warning("pre-trained networks do poorly on images this small; try --image-size 96")


def _with_projections(
    request: NewFederation, start: Start, samples: Examples, threads: int, *, from_photos: bool
) -> tuple[NewFederation, Start]:
    """Those of a head under differential privacy, fitted on public samples."""
    from fedfit_export.graph import read_features

    features = feature_count(request.to_spec().blueprint)
    usual = direction_count(len(request.classes), features, from_photos=from_photos)
    request = request.model_copy(update={"directions": request.directions or usual})
    spec = request.to_spec()
    views = topped_up(samples, spec.blueprint.image, _VIEWS) if from_photos else samples
    by_rung = []
    for rung, widths in enumerate(spec.ladder):
        if (repair := start.repairs.get(repair_name(rung))) is None:
            weights = slice_weights(spec.layout, start.weights, widths)
        else:
            weights = repaired_slice(spec.blueprint, start.weights, widths, repair)
        by_rung.append(
            read_features(fold(Model(spec.blueprint_at(widths), weights)), views, threads)
        )
    projections = fit_projections(spec, by_rung, from_photos=from_photos)
    return request, Start(start.weights, start.repairs | projections)
