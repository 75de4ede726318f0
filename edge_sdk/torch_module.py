"""Load an exported `.safetensors` model into torch."""

import os
from functools import partial
from typing import TYPE_CHECKING

from fedfit_core.support.errors import FormatError
from fedfit_core.support.extras import require_extra
from fedfit_core.support.files import expanded

if TYPE_CHECKING:
    from torch import nn


def load_module(path: str | os.PathLike[str]) -> "nn.Module":
    """A module of standard layers, in evaluation mode. This imports torch into the caller.

    It takes N x C x H x W floats in 0..1, less `mean` and divided by `std`, and returns a logit
    for each of `classes`. Those three are attributes of the module. For sound or motion, it takes
    what its attribute `front_end` makes of a batch of samples.
    """
    require_extra("train", "a torch module")
    from edge_sdk.engines.torch.network import front_end, standalone_module
    from fedfit_core.formats.model_file import model_from, read_weights

    tensors, description = read_weights(expanded(path))
    if description is None:
        raise FormatError(f"{path} holds only weights: it was not exported by fedfit")
    module = standalone_module(model_from(description.blueprint, tensors))
    image = description.blueprint.image
    vars(module).update(classes=description.classes, mean=image.mean, std=image.std)
    if image.has_front_end:
        vars(module)["front_end"] = partial(front_end, image)
    # Where timm keeps them, and `Admin.create` looks.
    vars(module)["pretrained_cfg"] = {"mean": image.mean, "std": image.std}
    return module
