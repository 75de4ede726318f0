"""From a `torch.nn.Module` to a blueprint and weights, checked against its outputs."""

import copy
import logging
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from edge_sdk.engines.torch.network import Network, front_end
from fedfit.models.drafting import Call, Draft, Flow
from fedfit.models.translating import translate
from fedfit_core.model.blueprint import ImageFormat, Model
from fedfit_core.model.layers import Conv, Linear
from fedfit_core.support.errors import InputError

# No layer has this many rows or columns by chance, so a reshape that mixes images shows.
_BATCH = 3
_TOLERANCE = 1e-3
_WITH_WEIGHTS = (
    "conv1d",
    "conv2d",
    "linear",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "prelu",
)
_ENDINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "sigmoid": lambda logits, _: logits.sigmoid(),
}


@torch.no_grad()
def import_module(module: nn.Module, image: ImageFormat) -> Model:
    """The module takes normalised N x C x H x W floats, or N x C x time. It is left as it was."""
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.integers(0, 256, (_BATCH, *image.shape), np.uint8))
    if image.has_front_end:
        images = front_end(image, pixels := pixels / 128 - 1)
        images = images if isinstance(first_convolution(module), nn.Conv2d) else images.squeeze(2)
        given = f"{' x '.join(map(str, images.shape[1:]))} values (--channels, --seconds, --rate)"
    else:
        images = (pixels / 255 - torch.tensor(image.mean)) / torch.tensor(image.std)
        images = images.permute(0, 3, 1, 2).contiguous()
        given = f"images of {image.height} x {image.width} pixels and {image.channels} channels"
        is_for_signals = isinstance(first_convolution(module), nn.Conv1d)
        given += " (--input)" if is_for_signals else " (--image-size, --channels)"
    module = own_copy(module)
    with _blaming(f"the model does not run on {given}"):
        outputs = _leaves(module(images.clone()))
    if len(outputs) != 1 or not isinstance(outputs[0], Tensor):
        raise InputError("the model must return one tensor, with a score for each class")
    with _blaming("torch.export cannot trace the model"):
        program = torch.export.export(module, (images,), strict=False)
    model, ending = _Translation(program, image).run()
    actual = Network(model).eval()(pixels)
    _require_agreement(
        ending(actual, 1) if ending else actual, outputs[0].reshape(len(outputs[0]), -1)
    )
    return model


def first_convolution(module: nn.Module) -> nn.Conv1d | nn.Conv2d | None:
    return next((one for one in module.modules() if isinstance(one, nn.Conv1d | nn.Conv2d)), None)


def own_copy(module: nn.Module) -> nn.Module:
    """On the CPU, in evaluation mode, and without the wrappers that spread it over GPUs."""
    # Torch will not copy a result that a module has kept, such as a masked weight.
    kept = (value for one in module.modules() for value in vars(one).values())
    results = {
        id(one): one.detach().clone() for one in kept if isinstance(one, Tensor) and not one.is_leaf
    }
    with _blaming("the module cannot be copied"):
        copied = copy.deepcopy(module, results)
    with _blaming("the module cannot be put on the CPU, in float32 and in evaluation mode"):
        return _unwrapped(copied).cpu().float().eval()


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    if isinstance(compiled := getattr(module, "_orig_mod", None), nn.Module):
        return _unwrapped(compiled)
    for name, child in list(module.named_children()):
        module.add_module(name, _unwrapped(child))
    return module


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """The user's code may raise anything, and torch would log pages about it."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")[:300]
        raise InputError(f"{subject}: {type(error).__name__}: {cause}") from error
    finally:
        logging.disable(before)


def _require_agreement(actual: Tensor, expected: Tensor) -> None:
    if not expected.isfinite().all():
        raise InputError("the model's own outputs are not finite")
    gap = (actual - expected).abs().max() if actual.shape == expected.shape else torch.inf
    if not gap <= _TOLERANCE * expected.abs().max():
        raise InputError(
            f"the imported model's outputs differ from the module's by up to {gap:.3g}. "
            "Is it random in evaluation mode, or does it change a view in place?"
        )


class _Translation:
    def __init__(self, program: ExportedProgram, image: ImageFormat) -> None:
        self._draft, self._graph = Draft(image), program.graph
        self._stored = {**program.state_dict, **program.constants}
        inputs = program.graph_signature.input_specs
        self._paths = {spec.arg.name: spec.target for spec in inputs if spec.target}
        self._values: dict[fx.Node, Any] = {}

    def run(self) -> tuple[Model, Callable[[Tensor, int], Tensor] | None]:
        """The model, and the softmax or sigmoid that was taken off its end."""
        last = self._graph.output_node().all_input_nodes[-1]
        while _operation_of(last) == "squeeze":
            last = last.all_input_nodes[0]
        if ending := _ENDINGS.get(_operation_of(last)):
            last = last.all_input_nodes[0]
        needed = {last}
        for node in reversed(self._graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        for node in (node for node in self._graph.nodes if node in needed):
            try:
                self._values[node] = self._value_of(node)
            except InputError as error:
                raise InputError(
                    f"cannot import {_operation_of(node)!r} {_place_of(node)}: {error}"
                ) from error
        self._end_in_a_head(self._values[last])
        return self._draft.model(), ending

    def _value_of(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            path = self._paths.get(node.name)
            return self._stored[path] if path else self._draft.input
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        target: Any = node.target
        if target is operator.getitem and isinstance(args[0], Flow) and args[1] == 0:
            return args[0]
        if not hasattr(target, "_schema") and target is not operator.getitem:
            raise InputError("a blueprint has no branches, loops or changes of mode")
        # This also picks one part of a split.
        if not any(isinstance(self._values[source], Flow) for source in node.all_input_nodes):
            return target(*args, **kwargs)
        if target is operator.getitem:
            raise InputError("it uses a pooling's indices")
        others = target._schema.arguments[1:]
        arguments = {other.name: other.default_value for other in others} | dict(kwargs)
        arguments |= zip(["input", *(other.name for other in others)], args, strict=False)
        result = _leaves(node.meta["val"])[0]
        shape = tuple(result.shape) if isinstance(result, Tensor) else ()
        arguments["rank"] = getattr(node.all_input_nodes[0].meta.get("val"), "ndim", 0)
        flow = translate(
            Call(self._draft, _operation_of(node), self._name_of(node), arguments, shape)
        )
        if shape[:1] != (_BATCH,) or result.dtype != torch.float32:
            raise InputError("it mixes the images of a batch, or leaves float32")
        return flow

    def _name_of(self, node: fx.Node) -> str:
        """A layer keeps its name in the state dict, so that its weights can go back there."""
        operation = _operation_of(node)
        paths = (self._paths.get(source.name) for source in node.all_input_nodes)
        path = next(filter(None, paths), None)
        if path and operation in _WITH_WEIGHTS:
            name = path.rpartition(".")[0] or path
            # One PReLU often serves a whole block. Each use gets slopes of its own.
            if name in self._draft.nodes and operation != "prelu":
                raise InputError("its weights are used twice, and could not shrink for both uses")
            return str(name)
        path, kind = _module_of(node)
        return path if kind.startswith("torch.nn.") and path else f"{path}.{operation}"

    def _end_in_a_head(self, flow: Flow) -> None:
        """A model such as SqueezeNet scores with a convolution. A unit matrix becomes its head."""
        nodes = self._draft.nodes
        if (
            not isinstance(flow, Flow)
            or flow.node not in nodes
            or max(flow.shape[1:], default=1) > 1
        ):
            raise InputError("the model must end in one score for each class")
        if isinstance(nodes[flow.node], Linear):
            return
        scorer = next((n for n in reversed(nodes.values()) if isinstance(n, Conv | Linear)), None)
        if scorer:
            nodes[scorer.name] = scorer.model_copy(update={"prunable": False})
        if len(flow.shape) > 1:
            flow = self._draft.add("flatten", "scores", flow)
        count = flow.shape[0]
        tensors: dict[str, Tensor | None] = {"weight": torch.eye(count), "bias": torch.zeros(count)}
        self._draft.add("linear", "head", flow, channels=count, tensors=tensors)


def _operation_of(node: fx.Node) -> str:
    """Without the overload, and the same for an in-place form."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0].removesuffix("_")


def _module_of(node: fx.Node) -> tuple[str, str]:
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    return path, kind


def _place_of(node: fx.Node) -> str:
    path, kind = _module_of(node)
    place = f"in {path} ({kind.rpartition('.')[2]})" if path else "in the model's own forward"
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])]
    return f"{place}, at {own[-1][0]}:{own[-1][1]}" if own else place


def _leaves(value: object) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in _leaves(part)]
    return [value]
