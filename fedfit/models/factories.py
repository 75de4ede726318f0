"""Build a user's module or one of timm's, and load weights into it."""

import importlib
import os
import sys
from contextlib import redirect_stdout
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from fedfit.models.adapting import for_grey_images, require_all_used
from fedfit.models.weights import without_wrappers
from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import InputError
from fedfit_core.support.extras import install_command, require_extra
from fedfit_core.support.files import expanded


def build_module(reference: str, seed: int) -> nn.Module:
    """This runs the user's code, on the admin's machine only."""
    place, _, attribute = reference.strip().rpartition(":")
    torch.manual_seed(seed)
    try:
        # Whatever it prints must stay out of a command's JSON.
        with redirect_stdout(sys.stderr):
            found: object = _import(place)
            for name in attribute.removesuffix("()").split("."):
                found = getattr(found, name)
            module = found() if callable(found) and not isinstance(found, nn.Module) else found
    except Exception as error:
        raise InputError(f"cannot build {reference}: {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} gave a {type(module).__name__}, not a torch.nn.Module")
    return module


def build_timm_module(name: str, classes: int, channels: int, seed: int) -> nn.Module:
    """With random weights. Its `pretrained_cfg` names the published ones."""
    require_extra("timm", f"the model timm/{name}")
    try:
        timm = import_timm()
    except Exception as error:  # A torchvision from another build than torch's fails in many ways.
        raise InputError(
            f"timm cannot be imported ({type(error).__name__}: {error}). "
            f"torchvision must be of the same build as torch: {install_command('timm')}"
        ) from error
    if not timm.is_model(name):
        nearest = ", ".join(get_close_matches(name, timm.list_models(), n=5, cutoff=0))
        raise InputError(f"timm has no model {name!r}; the nearest are: {nearest}")
    torch.manual_seed(seed)
    try:
        module: nn.Module = timm.create_model(name, num_classes=classes, in_chans=channels)
    except Exception as error:
        raise InputError(f"cannot build timm/{name}: {type(error).__name__}: {error}") from error
    return module


def import_timm() -> ModuleType:
    """pip pairs torch's CPU build with PyPI's torchvision, whose detection operators then cannot
    load. No classifier uses them, so it is enough to declare the two that the import needs."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    return importlib.import_module("timm")


def load_into(module: nn.Module, tensors: Arrays) -> set[str]:
    """Returns the layers for which the file has no weights of the right shape."""
    own = {name: t for name, t in module.state_dict().items() if t.is_floating_point()}
    tensors = without_wrappers(tensors, own)
    grey = {name for name, t in own.items() if t.ndim == 4 and t.shape[1] == 1}
    coloured = {name for name, t in tensors.items() if t.shape[1:2] == (3,)}
    tensors = for_grey_images(tensors, grey & coloured)
    require_all_used(tensors, {name.rpartition(".")[0] for name in own})
    # fedfit stores a filter along time as a picture of one row.
    rows = {name for name in own.keys() & tensors if (own[name].ndim, tensors[name].ndim) == (3, 4)}
    tensors |= {name: tensors[name][:, :, 0] for name in rows}
    fitting = {name for name in own if name in tensors and tensors[name].shape == own[name].shape}
    module.load_state_dict({name: torch.tensor(tensors[name]) for name in fitting}, strict=False)
    return {name.rpartition(".")[0] for name in own.keys() - fitting}


def _import(place: str) -> ModuleType:
    # An installed command does not look in the current folder, where people keep such a file.
    is_file = place.endswith(".py")
    folder = expanded(place).absolute().parent if is_file else Path.cwd()
    sys.path.insert(0, str(folder))
    try:
        importlib.invalidate_caches()
        return importlib.import_module(Path(place).stem if is_file else place)
    finally:
        sys.path.remove(str(folder))
