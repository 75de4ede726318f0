"""A blueprint in torch: a network that can train any slice of itself, or a standalone module."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from edge_sdk.data.examples import Examples
from edge_sdk.engines.torch.transformer import TransformerModule
from fedfit_core.formats.model_file import torch_name
from fedfit_core.model import operations as ops
from fedfit_core.model.blueprint import ImageFormat, Model, Node
from fedfit_core.model.layers import (
    STANDARDISE_EPSILON,
    BatchNorm,
    Conv,
    GroupNorm,
    LayerNorm,
    Linear,
    PRelu,
)
from fedfit_core.model.operations import IMAGE
from fedfit_core.model.slicing import tensor_index
from fedfit_core.model.tensors import WEIGHT, Arrays, Shape, Widths
from fedfit_core.model.transformer import Transformer
from fedfit_export.inputs.signals.front_ends import open_front_end

SliceIndex = Mapping[str, Mapping[str, tuple[Any, ...]]]
"""For each node and role, the index of a slice's part of that tensor."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "elu": functional.elu,
    "mish": functional.mish,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
}

_BATCH_SIZE = 32
MOST_IMAGES = 512
"""Enough for a mean over a device's data, and bounded so that a round's time is."""


class Network(nn.Module):
    """Takes raw inputs as N x H x W x C, and returns logits."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.layout, self.head = model.layout, model.blueprint.head.name
        self.layers = {node.name: NodeModule(node) for node in model.blueprint.nodes}
        self._registered = nn.ModuleList(self.layers.values())
        for name, spec in self.layout.tensors.items():
            tensor = torch.tensor(model.weights[name])
            if tensor.ndim == 4:
                tensor = tensor.to(memory_format=torch.channels_last)
            if spec.kind == WEIGHT:
                self.layers[spec.node].register_parameter(
                    spec.role, nn.Parameter(tensor, requires_grad=not spec.frozen)
                )
            else:
                self.layers[spec.node].register_buffer(spec.role, tensor)
        image = self.image = model.blueprint.image
        self._mean = nn.Buffer(255 * torch.tensor(image.mean), persistent=False)
        self._scale = nn.Buffer(1 / (255 * torch.tensor(image.std)), persistent=False)
        self._last_reader = {
            source: node.name for node in model.blueprint.nodes for source in node.inputs
        }

    @property
    def processor(self) -> torch.device:
        return self._mean.device

    def slice_index(self, widths: Widths) -> SliceIndex:
        part: dict[str, dict[str, tuple[Any, ...]]] = {}
        for spec in self.layout.tensors.values():
            index = tensor_index(spec, widths, self.layout.widths)
            part.setdefault(spec.node, {})[spec.role] = index
        return part

    def forward(self, samples: Tensor, part: SliceIndex | None = None) -> Tensor:
        if self.image.has_front_end:
            output = front_end(self.image, samples)
        else:
            # N x H x W x C in memory is torch's channels-last, so the permute moves nothing.
            output = ((samples - self._mean) * self._scale).permute(0, 3, 1, 2)
        values = {IMAGE: output}
        for name, layer in self.layers.items():
            inputs = [values[source] for source in layer.node.inputs]
            output = values[name] = layer(inputs, part and part.get(name))
            for source in layer.node.inputs:
                if self._last_reader[source] == name:
                    values.pop(source, None)
        return output

    def arrays(self) -> Arrays:
        return {
            name: getattr(self.layers[spec.node], spec.role).numpy(force=True).copy(order="C")
            for name, spec in self.layout.tensors.items()
        }


class NodeModule(nn.Module):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node, self._weightless = node, weightless_layer(node)

    def forward(self, inputs: list[Tensor], part: Mapping[str, tuple[Any, ...]] | None) -> Any:
        def tensor(role: str) -> Any:
            whole = getattr(self, role, None)
            return whole[part[role]] if part and whole is not None else whole

        node, x = self.node, inputs[0]
        match node:
            case Conv():
                filters = tensor("weight")
                if node.standardised:
                    filters = _standardise(filters, tensor("gain"))
                stride = node.stride
                if node.kernel == (1, 1) and node.padding == (0, 0) and stride != (1, 1):
                    # oneDNN's own striding corrupts the heap here on a few channels (its #6035).
                    x, stride = x[:, :, :: stride[0], :: stride[1]], (1, 1)
                window = (stride, node.padding, node.dilation)
                groups = x.shape[1] // filters.shape[1]
                return functional.conv2d(x, filters, tensor("bias"), *window, groups)
            case Linear():
                return functional.linear(x, tensor("weight"), tensor("bias"))
            case BatchNorm():
                # The running statistics belong to the whole model, not to a slice of it.
                on_batch = self.training and node.collects_statistics
                skip = on_batch and part
                mean, variance = (None, None) if skip else (tensor("mean"), tensor("variance"))
                gain, bias = tensor("gain"), tensor("bias")
                return functional.batch_norm(
                    x, mean, variance, gain, bias, on_batch, node.momentum, node.epsilon
                )
            case GroupNorm():
                affine = (tensor("gain"), tensor("bias"), node.epsilon)
                # `functional` refuses a group of one value, which a narrow slice may have.
                # Its backward pass can crash the process on channels-last input.
                return torch.group_norm(x.contiguous(), node.groups_in(x.shape[1]), *affine)
            case LayerNorm():
                affine = (tensor("gain"), tensor("bias"), node.epsilon)
                return functional.layer_norm(x.movedim(1, -1), x.shape[1:2], *affine).movedim(-1, 1)
            case PRelu():
                return functional.prelu(x, tensor("slope"))
        if self._weightless:
            return self._weightless(x)
        function, arguments = call_of(node, inputs)
        return function(*arguments)


def front_end(image: ImageFormat, samples: Tensor) -> Tensor:
    """It has no weights, so it needs no gradient, and the exported file's own operations serve."""
    features = open_front_end(image)(samples.numpy(force=True).reshape(-1, *image.shape))
    return torch.from_numpy(features).to(samples.device)


def _standardise(filters: Tensor, gain: Tensor) -> Tensor:
    """(w - mean) / sqrt(fan_in * variance + epsilon) * gain, on layer_norm's fused kernel."""
    fan_in = math.prod(filters.shape[1:])
    rows = filters.permute(0, 2, 3, 1)
    rows = functional.layer_norm(rows, rows.shape[1:], eps=STANDARDISE_EPSILON / fan_in)
    return (rows * (gain / math.sqrt(fan_in)).view(-1, 1, 1, 1)).permute(0, 3, 1, 2)


def weightless_layer(node: Node) -> nn.Module | None:
    match node:
        case ops.Pad():
            return nn.ZeroPad2d(node.last_axis_first)
        case ops.MaxPool():
            return nn.MaxPool2d(node.kernel, node.stride, node.padding, ceil_mode=node.ceil_mode)
        case ops.AveragePool():
            return nn.AvgPool2d(node.kernel, node.stride, node.padding)
        case ops.Resize():
            return nn.Upsample(node.size, mode="bilinear")
        case ops.Dropout():
            return nn.Dropout(node.rate)
    return None


def call_of(node: Node, inputs: Sequence[Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A function and its arguments, for an operation that has no layer."""
    match node:
        case ops.Activation(function="leaky_relu"):
            return functional.leaky_relu, (*inputs, node.slope)
        case ops.Activation():
            return _ACTIVATIONS[node.function], (*inputs,)
        case ops.GlobalPool():
            return torch.mean, (*inputs, (2, 3), True)
        case ops.Flatten():
            return torch.flatten, (*inputs, 1)
        case ops.Unflatten():
            return operator.getitem, (*inputs, (..., None, None))
        case ops.Select():
            return operator.getitem, (*inputs, (slice(None), list(node.indices)))
        case ops.Concat():
            return torch.cat, (list(inputs), 1)
    return operator.add if isinstance(node, ops.Add) else operator.mul, (*inputs,)


def run_over(network: Network, examples: Examples) -> Iterator[Tensor]:
    """The logits of each batch. Hooks on the network's layers see the rest."""
    for batch in examples.batches(_BATCH_SIZE):
        with torch.no_grad():
            logits = network(torch.from_numpy(batch))
        yield logits


def accuracy(model: Model, examples: Examples) -> float:
    examples = examples.sample(MOST_IMAGES)
    logits = torch.cat(list(run_over(Network(model).eval(), examples)))
    return float(np.mean(logits.argmax(1).numpy() == examples.labels))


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
        case Transformer():
            return TransformerModule(node, source[0])
    return weightless_layer(node)
