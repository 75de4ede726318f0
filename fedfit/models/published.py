"""Find published weights, in a file or on the Hugging Face Hub, with their normalisation."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedfit.models.checkpoints import CHECKPOINT_SUFFIXES, read_checkpoint
from fedfit_core.formats.model_file import Description, read_weights
from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import InputError, MissingExtraError, UnreachableError
from fedfit_core.support.extras import require_extra
from fedfit_core.support.files import expanded

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_FILE_SUFFIXES = (".safetensors", ".onnx", *CHECKPOINT_SUFFIXES)

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the standard deviation of each channel, for pixels in 0..1."""


class Published(NamedTuple):
    tensors: Arrays
    description: Description | None
    normalisation: Normalisation | None


def find_weights(source: str) -> Published:
    path = expanded(source)
    is_name = (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix.lower() not in _FILE_SUFFIXES
    )
    if is_name and not path.exists():
        path = _download(source)
    path = path / _WEIGHTS if path.is_dir() else path
    is_checkpoint = path.suffix.lower() in CHECKPOINT_SUFFIXES and not _is_safetensors(path)
    tensors, description = (read_checkpoint(path), None) if is_checkpoint else read_weights(path)
    if description:
        image = description.blueprint.image
        return Published(tensors, description, (image.mean, image.std))
    config = None
    with suppress(OSError, ValueError):
        config = json.loads(path.with_name(_CONFIG).read_bytes())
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


def _download(name: str) -> Path:
    address = f"https://huggingface.co/{name}/resolve/main/{_WEIGHTS}"
    by_hand = f"Or download {address} elsewhere, and give that file as --weights"
    try:
        require_extra("hub", f"fetching {name} from Hugging Face")
    except MissingExtraError as error:
        raise MissingExtraError(f"{error}. {by_hand}") from None
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import errors, hf_hub_download

    try:
        path = Path(hf_hub_download(name, _WEIGHTS))
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, _CONFIG)
    except errors.LocalEntryNotFoundError as error:
        cause = next(iter(str(error.__cause__ or error).splitlines()), "")
        raise UnreachableError(
            f"cannot fetch {name} from Hugging Face: {cause}. {by_hand}"
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{name} is neither a file here nor a Hugging Face model with {_WEIGHTS}: {cause}. "
            "A file on this machine can be given as --weights"
        ) from error
    except Exception as error:
        # Its HTTP client and its own transfer code each raise types of their own.
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise UnreachableError(
            f"the download of {name} broke off: {cause}. Try again. {by_hand}"
        ) from error
    return path
