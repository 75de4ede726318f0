"""Fit the projections of a head under differential privacy, on public samples."""

from edge_sdk.data.examples import Examples
from fedfit.models.calibration import topped_up
from fedfit_core.creation import NewFederation, Start
from fedfit_core.methods.directions import direction_count, fit_projections
from fedfit_core.methods.statistics import feature_count
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_core.model.repairs import repair_name, repaired_slice
from fedfit_core.model.slicing import slice_weights
from fedfit_export.graph import read_features

_VIEWS = 500


def with_projections(
    request: NewFederation, start: Start, samples: Examples, threads: int, *, from_photos: bool
) -> tuple[NewFederation, Start]:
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
