"""Get the model that an admin chose, with its weights and at the federation's input size."""

import logging
from typing import TYPE_CHECKING, NamedTuple

from fedfit.models.adapting import (
    for_grey_images,
    image_format,
    thawed,
    with_classes,
    with_new_head,
)
from fedfit.models.choice import ModelChoice
from fedfit.models.published import Normalisation, Published, find_weights, normalisation_in
from fedfit_core.blueprint import Blueprint, ImageFormat
from fedfit_core.builtin_models import builtin_blueprint
from fedfit_core.classes import comparable
from fedfit_core.errors import InputError
from fedfit_core.extras import require_extra
from fedfit_core.federation import NewFederation
from fedfit_core.imagenet_models import timm_names
from fedfit_core.model import Arrays, Model
from fedfit_core.model_file import model_from

if TYPE_CHECKING:
    from torch import nn

_IMAGENET: Normalisation = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_TELLTALE_TENSORS = {
    "layer4.1.conv2.weight": "resnet18",
    "features.18.0.weight": "mobilenet-v2",
    "conv_stem.weight": "mobilenet-v2",
}

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    model: Model
    kept_head: bool


def load_model(
    request: NewFederation, choice: ModelChoice, module: "nn.Module | None"
) -> Loaded | None:
    """None for a built-in model without weights, which the coordinator makes by itself."""
    is_own = module is not None or ":" in (choice.model or "")
    if is_own:
        require_extra("train", "importing a torch model")
    published = find_weights(choice.weights) if choice.weights else None
    if is_own:
        return _from_module(request, choice, module, published)
    return _from_weights(request, choice, published) if published else None


def _from_module(
    request: NewFederation,
    choice: ModelChoice,
    module: "nn.Module | None",
    published: Published | None,
) -> Loaded:
    import copy

    from fedfit.models.factories import build_module, load_into
    from fedfit.models.tracing import import_module

    module = build_module(choice.model or "", request.seed) if module is None else module
    own = normalisation_in(getattr(module, "pretrained_cfg", None)) or normalisation_in(
        vars(module)
    )
    has_head = True
    if published:
        module = copy.deepcopy(module)
        has_head = load_into(module, published.tensors)
    known = (published and published.normalisation) or own
    model = import_module(module, _image(request, choice, known))
    outputs, count = model.blueprint.head.channels, len(request.classes)
    if has_head and outputs == count:
        return Loaded(model, kept_head=True)
    logger.warning("the model's head of %d outputs is replaced by a new one of %d", outputs, count)
    return Loaded(with_new_head(model, count), kept_head=False)


def _from_weights(request: NewFederation, choice: ModelChoice, published: Published) -> Loaded:
    tensors, description, normalisation = published
    image, count = _image(request, choice, normalisation), len(request.classes)
    kept_head = False
    if description and not choice.model:
        blueprint: Blueprint = with_classes(description.blueprint, count)
        classes = (list(map(comparable, each.classes)) for each in (description, request))
        kept_head = next(classes) == next(classes)
        blueprint = thawed(description.blueprint if kept_head else blueprint)
    else:
        name = choice.model or _recognise(tensors)
        blueprint = builtin_blueprint(
            name, classes=count, image_size=image.height, channels=image.channels
        )
        tensors = _in_torchvision_names(tensors) if "conv_stem.weight" in tensors else tensors
    blueprint = blueprint.model_copy(update={"image": image})
    try:
        model = model_from(blueprint, for_grey_images(blueprint, tensors), with_head=kept_head)
        _require_all_used(model, tensors)
    except InputError as error:
        raise InputError(
            f"{choice.weights} does not fit the model: {error}. "
            "For another network, add --model package.module:factory"
        ) from error
    return Loaded(model, kept_head)


def _require_all_used(model: Model, tensors: Arrays) -> None:
    """ResNet-34 has every tensor of ResNet-18, and would be wrecked by losing the rest."""
    layers = {spec.node for spec in model.layout.tensors.values()}
    for name, tensor in tensors.items():
        if tensor.ndim == 4 and name.rpartition(".")[0] not in layers:
            raise InputError(f"the model has no place for {name!r}")


def _recognise(tensors: Arrays) -> str:
    for tensor, model in _TELLTALE_TENSORS.items():
        if tensor in tensors:
            return model
    raise InputError("these weights are of no built-in model; say which with --model")


def _in_torchvision_names(tensors: Arrays) -> Arrays:
    names = timm_names()
    parts = {name: name.rpartition(".") for name in tensors}
    return {
        f"{names.get(layer, layer)}.{role}": tensors[n] for n, (layer, _, role) in parts.items()
    }


def _image(request: NewFederation, choice: ModelChoice, known: Normalisation | None) -> ImageFormat:
    if known is None and not (choice.mean and choice.std):
        logger.warning("assuming ImageNet's normalisation; --mean and --std set another")
    mean, std = known or _IMAGENET
    return image_format(
        request.image_size, request.channels, choice.mean or mean, choice.std or std
    )
