"""Read given weights: from a file, a training checkpoint or the Hugging Face Hub."""

import argparse
import json
import logging
import os
import pickle
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from fedfit_core.formats.model_file import Description, read_weights
from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import FormatError, InputError, MissingExtraError, UnreachableError
from fedfit_core.support.extras import require_extra
from fedfit_core.support.files import expanded

_WEIGHTS, CONFIG = "model.safetensors", "config.json"
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
_FILE_SUFFIXES = (".safetensors", ".onnx", *_CHECKPOINT_SUFFIXES)
# Those that the preset takes, so that its weights cannot change unseen.
_REVISIONS = {
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the standard deviation of each channel, for pixels in 0..1."""
IMAGENET: Normalisation = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

# DataParallel and torch.compile add these, around the whole network or a part.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_USUAL_PREFIXES = ("", "model.", "state_dict.", "model_state_dict.", "state_dict.model.", "net.")
_DEEPEST = 4


logger = logging.getLogger(__name__)


class Published(NamedTuple):
    tensors: Arrays
    description: Description | None
    normalisation: Normalisation | None


def locate(source: str, flag: str = "--weights", otherwise: str = "") -> Path:
    """A name on Hugging Face is downloaded. It may end in @ and a revision."""
    path = expanded(source)
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\w+)?", source)
    if is_name and path.suffix.lower() not in _FILE_SUFFIXES and not path.exists():
        path = _download(source, flag, otherwise)
    return path / _WEIGHTS if path.is_dir() else path


def find_weights(source: str, otherwise: str = "") -> Published:
    path = locate(source, otherwise=otherwise)
    is_checkpoint = path.suffix.lower() in _CHECKPOINT_SUFFIXES and not _is_safetensors(path)
    tensors, description = (read_checkpoint(path), None) if is_checkpoint else read_weights(path)
    if description:
        image = description.blueprint.image
        return Published(tensors, description, (image.mean, image.std))
    config = None
    with suppress(OSError, ValueError):
        config = json.loads(path.with_name(CONFIG).read_bytes())
    inner = config.get("pretrained_cfg", config) if isinstance(config, dict) else None
    return Published(tensors, None, normalisation_in(inner))


def _is_safetensors(path: Path) -> bool:
    """Whatever its ending. Such a file needs no torch."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(10)[8:] == b'{"'
    return False


def normalisation_in(config: object) -> Normalisation | None:
    """From timm's description of a model."""
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(config, dict):
            return tuple(map(float, config["mean"])), tuple(map(float, config["std"]))
    return None


def _download(source: str, flag: str, otherwise: str) -> Path:
    name, _, revision = source.partition("@")
    revision = revision or _REVISIONS.get(name, "")
    address = f"https://huggingface.co/{name}/resolve/{revision or 'main'}/{_WEIGHTS}"
    by_hand = f"Or download {address} elsewhere, and give that file as {flag}{otherwise}"
    try:
        require_extra("hub", f"fetching {name} from Hugging Face")
    except MissingExtraError as error:
        raise MissingExtraError(f"{error}. {by_hand}") from None
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import errors, hf_hub_download

    try:
        path = Path(hf_hub_download(name, _WEIGHTS, revision=revision or None))
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, CONFIG, revision=revision or None)
    except errors.LocalEntryNotFoundError as error:
        cause = next(iter(str(error.__cause__ or error).splitlines()), "")
        raise UnreachableError(
            f"cannot fetch {name} from Hugging Face: {cause}. {by_hand}"
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        cause, answer = str(error).splitlines()[0], getattr(error, "response", None)
        if answer is not None and (answer.status_code >= 500 or answer.status_code == 429):
            message = f"Hugging Face cannot give {name} just now: {cause}. Try again. {by_hand}"
            raise UnreachableError(message) from error
        raise InputError(
            f"{name} is neither a file here nor a Hugging Face model with {_WEIGHTS}: "
            f"{cause}. {by_hand}"
        ) from error
    except Exception as error:
        # Its HTTP client and its own transfer code each raise types of their own.
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise UnreachableError(
            f"the download of {name} broke off: {cause}. Try again. {by_hand}"
        ) from error
    return path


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
