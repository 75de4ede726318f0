"""Build a user's module from `package.module:factory`, and load weights into it."""

import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from fedfit.models.adapting import require_all_used
from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import InputError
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


def load_into(module: nn.Module, tensors: Arrays) -> set[str]:
    """Returns the layers for which the file has no weights of the right shape."""
    own = {name: t for name, t in module.state_dict().items() if t.is_floating_point()}
    require_all_used(tensors, {name.rpartition(".")[0] for name in own})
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
