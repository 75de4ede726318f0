"""Read a model's intermediate outputs, which is how a device adapts it without torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from fedfit_core.model.blueprint import Model
from fedfit_core.model.tensors import Array
from fedfit_export.graph import GraphBuilder
from fedfit_export.inputs.samples import Samples
from fedfit_export.metadata import INPUT
from fedfit_export.runtime import open_session

# A batch's activations stay near 1 MB, whatever the model and image size.
_VALUES_PER_BATCH = 250_000


class Batches(Protocol):
    def batches(self, size: int) -> Iterator[Samples]: ...


def batch_size(model: Model) -> int:
    return max(1, min(32, _VALUES_PER_BATCH // model.layout.activations()))


def open_intermediates(
    folded: Model, nodes: Sequence[str], threads: int
) -> Callable[[Samples], list[Array]]:
    """A function from a batch to the outputs of `nodes`."""
    session = open_session(GraphBuilder(folded).build(outputs=nodes), threads)
    # Copied, as results that a caller keeps would pin the runtime's memory around them.
    return lambda batch: [values.copy() for values in session.run(None, {INPUT: batch})]


def read_intermediates(
    folded: Model, nodes: Sequence[str], samples: Batches, threads: int
) -> Iterator[list[Array]]:
    return map(open_intermediates(folded, nodes, threads), samples.batches(batch_size(folded)))


def read_features(folded: Model, samples: Batches, threads: int) -> Array:
    """What the head reads, with a row for each image."""
    outputs = read_intermediates(folded, folded.blueprint.head.inputs, samples, threads)
    return np.concatenate([values for (values,) in outputs])
