"""The personal head: a penalised logistic correction to the last layer, on frozen features."""

import numpy as np

from edge_sdk.data.examples import Examples, Indices
from fedfit_core.model.layout import Model
from fedfit_core.model.tensors import Array
from fedfit_export.taps import read_taps

# In units of images: with many fewer than this, the shared head hardly moves.
PENALTY = 30.0
_ITERATIONS = 100
_MOST_IMAGES = 4096

# Keeps the fit near 10 MB, however wide the head is.
_MOST_VALUES = 1_000_000


def with_personal_head(folded: Model, examples: Examples, offset: Array, threads: int) -> Model:
    head = folded.blueprint.head
    weight = folded.weights[f"{head.name}.weight"].copy()
    bias = folded.weights[f"{head.name}.bias"] + offset
    values_an_image = weight.shape[1] + 2 * len(np.unique(examples.labels))
    examples = examples.sample(min(_MOST_IMAGES, max(256, _MOST_VALUES // values_an_image)))
    # Only the classes seen here are corrected, and only against each other. The others keep
    # the shared model's rows, and so stay predictable.
    seen, labels = np.unique(examples.labels, return_inverse=True)
    if len(seen) > 1:
        taps = read_taps(folded, head.inputs, examples, threads)
        features = np.concatenate([values[0] for values in taps])
        logits = features @ weight[seen].T + bias[seen]
        weight_change, bias_change = fit_correction(features, logits, labels)
        weight[seen] += weight_change
        bias[seen] += bias_change
    changed = {f"{head.name}.weight": weight, f"{head.name}.bias": bias}
    return Model(folded.blueprint, folded.weights | changed)


def fit_correction(features: Array, logits: Array, labels: Indices) -> tuple[Array, Array]:
    """Minimise the cross-entropy of `logits` + features @ W.T + b, plus an L2 penalty."""
    centre = features.mean(axis=0)
    scale = max(float((features - centre).std()), 1e-6)
    inputs = np.column_stack([(features - centre) / scale, np.ones(len(features), np.float32)])
    if inputs.shape[1] > len(inputs):
        # The optimum lies in the span of the images, which is then the smaller space.
        basis = np.linalg.qr(inputs.T).Q
        solution = basis @ _descend(inputs @ basis, logits, labels)
    else:
        solution = _descend(inputs, logits, labels)
    weight = np.asarray(solution[:-1].T / scale, np.float32)
    return weight, solution[-1] - weight @ centre


def _descend(inputs: Array, logits: Array, labels: Indices) -> Array:
    """Half of X'X bounds the Hessian (Böhning, 1992), so one inverse serves every step."""
    curvature = inputs.T @ inputs / 2 + PENALTY * np.eye(inputs.shape[1])
    step = np.linalg.inv(curvature).astype(np.float32)
    solution = lookahead = np.zeros((inputs.shape[1], logits.shape[1]), np.float32)
    for iteration in range(_ITERATIONS):
        errors = _softmax(logits + inputs @ lookahead)
        errors[np.arange(len(labels)), labels] -= 1
        improved = lookahead - step @ (inputs.T @ errors + PENALTY * lookahead)
        lookahead = improved + iteration / (iteration + 3) * (improved - solution)
        solution = improved
    return solution


def _softmax(logits: Array) -> Array:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))
