"""A model as an ordinary torch module, which runs without fedfit."""

import torch
from torch import fx, nn

from edge_sdk.engines.torch.network import call_of, weightless_layer
from fedfit_core.formats.model_file import torch_name
from fedfit_core.model.blueprint import Model, Node
from fedfit_core.model.layers import BatchNorm, Conv, GroupNorm, LayerNorm, Linear, PRelu
from fedfit_core.model.operations import IMAGE
from fedfit_core.model.tensors import Shape


def standalone_module(model: Model) -> fx.GraphModule:
    """From normalised N x C x H x W floats to logits. Its filters must not be standardised."""
    graph, layers = fx.Graph(), dict[str, nn.Module]()
    values = {IMAGE: graph.placeholder("images")}
    for node in model.blueprint.nodes:
        inputs = tuple(values[name] for name in node.inputs)
        if layer := _layer(node, model.layout.shapes[node.inputs[0]]):
            layers[node.name] = layer
            values[node.name] = _call_layer(graph, node, inputs[0])
        else:
            values[node.name] = graph.call_function(*call_of(node, inputs))
    graph.output(values[model.blueprint.head.name])
    module = fx.GraphModule(layers, graph, "Model")
    tensors = model.layout.tensors.values()
    module.load_state_dict(
        {torch_name(one): torch.tensor(model.weights[one.name]) for one in tensors}
    )
    return module.eval()


def _call_layer(graph: fx.Graph, node: Node, source: fx.Node) -> fx.Node:
    if not isinstance(node, LayerNorm):
        return graph.call_module(node.name, (source,))
    channels_last = graph.call_function(torch.movedim, (source, 1, -1))
    return graph.call_function(
        torch.movedim, (graph.call_module(node.name, (channels_last,)), -1, 1)
    )


def _layer(node: Node, source: Shape) -> nn.Module | None:
    match node:
        case Conv():
            window = (node.kernel, node.stride, node.padding, node.dilation)
            return nn.Conv2d(source[0], node.channels, *window, node.groups, node.bias)
        case Linear():
            return nn.Linear(source[0], node.channels, node.bias)
        case BatchNorm():
            norm = nn.BatchNorm2d if len(source) == 3 else nn.BatchNorm1d
            return norm(source[0], node.epsilon, node.momentum)
        case GroupNorm():
            return nn.GroupNorm(node.groups_in(source[0]), source[0], node.epsilon)
        case LayerNorm():
            return nn.LayerNorm(source[0], node.epsilon)
        case PRelu():
            return nn.PReLU(source[0])
    return weightless_layer(node)
