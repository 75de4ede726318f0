"""Read the weights out of a training run's checkpoint, whatever wrapped the network."""

import argparse
import logging
import pickle
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import FormatError
from fedfit_core.support.extras import require_extra

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")

# DataParallel and torch.compile add these, around the whole network or a part.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_USUAL_PREFIXES = ("", "model.", "state_dict.", "model_state_dict.", "state_dict.model.", "net.")
_DEEPEST = 4

logger = logging.getLogger(__name__)


def read_checkpoint(path: Path) -> Arrays:
    """No code of the file runs. The keys that lead to a tensor become a prefix of its name."""
    require_extra("train", f"reading a {path.suffix} file")
    import torch

    try:
        with (
            torch.serialization.safe_globals(_plain_data()),
            warnings.catch_warnings(action="ignore"),
        ):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # Damage shows as one of many unrelated types.
        needed = re.search(r"GLOBAL ([\w.]+)|(TorchScript)", str(error))
        if needed and isinstance(error, pickle.UnpicklingError | RuntimeError):
            raise FormatError(
                f"{path} holds more than weights ({needed[1] or needed[2]}), and loading that "
                "could run code. Save only those: torch.save(model.state_dict(), NAME)"
            ) from error
        raise FormatError(f"{path} is damaged, or was not written by torch.save") from error
    if not (tensors := dict(_tensors_in(content, "", _DEEPEST))):
        raise FormatError(f"{path} holds no state dict")
    return tensors


def _plain_data() -> list[Any]:
    """What training scripts store beside the weights: their arguments, and a best score."""
    scalar = np.float64(0).__reduce__()[0]
    numbers = [type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")]
    paths = [(PurePosixPath, "pathlib.PosixPath"), (PureWindowsPath, "pathlib.WindowsPath")]
    older_numpy = (scalar, "numpy.core.multiarray.scalar")
    return [argparse.Namespace, *paths, scalar, older_numpy, np.dtype, *numbers]


def _tensors_in(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if not (depth and isinstance(content, Mapping)):
        return
    # An optimiser's state is keyed by numbers.
    for key, value in ((key, value) for key, value in content.items() if isinstance(key, str)):
        if not hasattr(value, "is_floating_point"):
            yield from _tensors_in(value, f"{prefix}{key}.", depth - 1)
        elif value.is_floating_point():
            yield prefix + key, value.detach().to_dense().float().numpy()


def without_wrappers(tensors: Arrays, wanted: Collection[str]) -> Arrays:
    """The tensors under whichever prefix has most of the `wanted` names, and without it."""
    names = {_WRAPPER.sub("", name): name for name in wanted}
    plain = {_WRAPPER.sub("", name): tensor for name, tensor in tensors.items()}
    matches = Counter(name[:at] for name in plain for at in _starts(name) if name[at:] in names)
    most = max(matches.values(), default=0)
    best = sorted(prefix for prefix, count in matches.items() if count == most)
    prefix = next((one for one in _USUAL_PREFIXES if one in best), best[0] if best else "")
    inside = {name.removeprefix(prefix): t for name, t in plain.items() if name.startswith(prefix)}
    if others := [name for name, t in plain.items() if t.ndim > 1 and not name.startswith(prefix)]:
        logger.warning(
            "taking the weights under %r, and not others such as %r", prefix, min(others)
        )
    return {names.get(name, name): tensor for name, tensor in inside.items()}


def _starts(name: str) -> list[int]:
    return [0, *(at + 1 for at, character in enumerate(name) if character == ".")]
