"""Taps: the head also reads the means of earlier layers' channels.

Those keep the colours and textures that a network's last layer has learnt to ignore.
"""

import numpy as np

from fedfit_core.methods.statistics import MOST_FEATURES, feature_count
from fedfit_core.model import operations as ops
from fedfit_core.model.blueprint import Blueprint, Model, Node
from fedfit_core.model.operations import TAPS
from fedfit_core.model.tensors import Shape


def with_taps(model: Model) -> Model:
    """The earliest that there is room for. The model answers as before."""
    blueprint, shapes, head = model.blueprint, model.layout.shapes, model.blueprint.head
    room, sources, added = MOST_FEATURES - feature_count(blueprint), [*head.inputs], list[Node]()
    for node in () if TAPS in shapes else _tappable(model):
        if (room := room - shapes[node.name][0]) < 0:
            break
        pool = node
        if not isinstance(node, ops.GlobalPool):
            added.append(
                pool := ops.GlobalPool(name=f"{TAPS}.{len(sources)}.pool", inputs=(node.name,))
            )
        added.append(ops.Flatten(name=f"{TAPS}.{len(sources)}", inputs=(pool.name,)))
        sources.append(added[-1].name)
    if not added:
        return model
    joined = ops.Concat(name=TAPS, inputs=tuple(sources))
    nodes = (*blueprint.nodes[:-1], *added, joined, head.model_copy(update={"inputs": (TAPS,)}))
    tapped, weight = (
        Blueprint(image=blueprint.image, nodes=nodes),
        model.weights[f"{head.name}.weight"],
    )
    wider = np.pad(weight, ((0, 0), (0, feature_count(tapped) - weight.shape[1])))
    return Model(tapped, model.weights | {f"{head.name}.weight": wider})


def _tappable(model: Model) -> list[Node]:
    """Squeeze-and-excite takes such means already. Otherwise, the last activation at each size."""
    nodes, shapes = model.blueprint.nodes, model.layout.shapes
    pools: list[Node] = [node for node in nodes if isinstance(node, ops.GlobalPool)]
    last: dict[Shape, Node] = {
        shapes[node.name][1:]: node
        for node in nodes
        if isinstance(node, ops.Activation) and shapes[node.name][1:] not in ((), (1, 1))
    }
    return pools[:-1] or list(last.values())[:-1]
