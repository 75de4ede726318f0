"""Timings of prediction, run in the worker."""

import numpy as np

from edge_sdk.personal.plan import ServingLimits
from edge_sdk.personal.search import sample_file
from edge_sdk.worker.link import Link
from fedfit.bench import PASSES
from fedfit.bench.results import Serving
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.blueprint import Model, initial_model
from fedfit_core.model.folding import fold
from fedfit_core.model.slicing import tensor_index
from fedfit_export.graph import export_onnx
from fedfit_export.metadata import Provenance
from fedfit_export.predictor import Predictor, time_predictions


def time_serving(
    link: Link, spec: FederationSpec, limits: ServingLimits, seconds: float
) -> list[Serving]:
    """Float and int8 for each rung in turn, and last the masked full model."""
    files = [
        sample_file(spec, widths, limits, int8) for widths in spec.ladder for int8 in (False, True)
    ]
    files.append(export_onnx(_masked(spec), Provenance(classes=spec.classes)))
    predictors = [Predictor(file, threads=limits.threads) for file in files]
    timings = []
    for turn in range(PASSES):
        link.progress(f"timing predictions, pass {turn + 1} of {PASSES}")
        timings.append([time_predictions(p, seconds / PASSES / len(files)) for p in predictors])
    results = []
    for file, *passes in zip(files, *timings, strict=True):
        p50, p99 = np.percentile(np.concatenate(passes), [50, 99])
        results.append(Serving(p50_ms=p50, p99_ms=p99, file_bytes=len(file)))
    return results


def _masked(spec: FederationSpec) -> Model:
    model = fold(initial_model(spec.blueprint, seed=0))
    weights = {name: np.zeros_like(array) for name, array in model.weights.items()}
    for name, tensor in model.layout.tensors.items():
        index = tensor_index(tensor, spec.ladder[-1], model.layout.widths)
        weights[name][index] = model.weights[name][index]
    return Model(model.blueprint, weights)
