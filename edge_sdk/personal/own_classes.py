"""Under differential privacy, add the classes that a device has and the shared head lacks."""

import numpy as np

from edge_sdk.data.examples import Examples
from fedfit_core.messages.batches import LEAST_SAMPLES
from fedfit_core.methods.directions import class_weights
from fedfit_core.model.tensors import Array


def with_own_classes(
    weight: Array, bias: Array, projection: Array, examples: Examples, features: Array
) -> tuple[Array, Array, Array]:
    """The head, and how each sample's logits would change if it had been left out."""
    weight, bias, codes = weight.copy(), bias.copy(), features @ projection
    codes /= np.linalg.norm(codes, axis=1, keepdims=True).clip(1e-30)
    left_out = np.zeros((len(examples), len(bias)), np.float32)
    for label in np.flatnonzero(~weight.any(axis=1)):
        # The row goes into exported files, so it must not describe one sample.
        if len(set(examples.groups[own := examples.labels == label])) >= LEAST_SAMPLES:
            total = (parts := codes[own] * examples[own].group_weights()[:, None]).sum(axis=0)
            weight[label], bias[label] = class_weights(total[None], projection)[0], 0
            changes = class_weights(total - parts, projection) - weight[label]
            left_out[own, label] = (changes * features[own]).sum(axis=1)
    return weight, bias, left_out
