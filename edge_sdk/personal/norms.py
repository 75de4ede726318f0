"""Collect batch-norm statistics on local images, for a model that arrives without any."""

import numpy as np

from edge_sdk.data.examples import Examples
from fedfit_core.blueprint import BatchNorm
from fedfit_core.folding import fold
from fedfit_core.model import Model
from fedfit_export.taps import read_taps


def with_local_statistics(model: Model, images: Examples, threads: int) -> Model:
    """Front to back, as each norm's input depends on the norms before it."""
    weights = dict(model.weights)
    for norm in (node for node in model.blueprint.nodes if isinstance(node, BatchNorm)):
        zeros = np.zeros_like(weights[f"{norm.name}.mean"])
        # Folding may merge the norm into its input, which a norm that does nothing leaves as it is.
        idle = {
            "gain": zeros + 1,
            "bias": zeros,
            "mean": zeros,
            "variance": zeros + (1 - norm.epsilon),
        }
        probe = weights | {f"{norm.name}.{role}": values for role, values in idle.items()}
        folded = fold(Model(model.blueprint, probe))
        tap = norm.name if norm.name in folded.layout.shapes else norm.inputs[0]
        count, sums, squares = 0, np.zeros(len(zeros)), np.zeros(len(zeros))
        for (values,) in read_taps(folded, [tap], images, threads):
            by_channel = values.swapaxes(0, 1).reshape(len(zeros), -1).astype(np.float64)
            count += by_channel.shape[1]
            sums += by_channel.sum(axis=1)
            squares += np.square(by_channel).sum(axis=1)
        mean = sums / count
        weights[f"{norm.name}.mean"] = mean.astype(np.float32)
        weights[f"{norm.name}.variance"] = (squares / count - mean**2).clip(0).astype(np.float32)
    return Model(model.blueprint, weights)
