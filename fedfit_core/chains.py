"""Plain chains: models in which each group is one layer's channels, read by the next alone."""

from typing import NamedTuple

from fedfit_core import blueprint as ops
from fedfit_core.blueprint import Blueprint
from fedfit_core.errors import InputError
from fedfit_core.layout import layout_of


class Stage(NamedTuple):
    norm: str | None
    """The batch norm after the layer, if it has one."""
    end: str
    """The last node before the channels are averaged, flattened or read."""
    reader: str


def stages_of(blueprint: Blueprint) -> dict[str, Stage]:
    """By group, which is also its layer's name. Raises `InputError` for any other topology."""
    stages: dict[str, Stage] = {}
    layer, norm, end = None, None, ""
    for node in blueprint.nodes:
        if len(node.inputs) > 1 or (isinstance(node, ops.Conv) and node.groups > 1):
            raise InputError(
                f"it needs a plain chain of layers, and {node.name!r} couples channels"
            )
        if isinstance(node, ops.Conv | ops.Linear):
            if layer and layer in layout_of(blueprint).widths:
                stages[layer] = Stage(norm, end, node.name)
            layer, norm, end = node.name, None, node.name
        elif node.inputs[0] == end and not isinstance(node, ops.GlobalPool | ops.Flatten):
            norm, end = node.name if isinstance(node, ops.BatchNorm) else norm, node.name
    return stages
