"""The files in which the MNIST and CIFAR families are published."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_core.support.errors import DataError
from fedfit_core.support.files import read_text

Bytes = NDArray[np.uint8]

_IDX_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<part>train|t10k|test)-(?P<what>images|labels)[-.]idx\d-ubyte(\.gz)?"
)
_IDX_BYTES = b"\0\0\x08"
_CIFAR_PIXELS = 3 * 32 * 32


class Part(NamedTuple):
    images: Bytes
    labels: Bytes


def is_idx(file: Path) -> bool:
    return _IDX_NAME.fullmatch(file.name.lower()) is not None


def read_idx_set(files: list[Path], subset: str | None) -> list[Part]:
    """The training part, and the test part if there is one."""
    sets: dict[str, dict[tuple[bool, str], Path]] = {}
    for file in files:
        if name := _IDX_NAME.fullmatch(file.name.lower()):
            sets.setdefault(name["prefix"], {})[name["part"] == "train", name["what"]] = file
    prefixes = [prefix for prefix in sets if (subset or "").lower() in prefix]
    if len(prefixes) != 1:
        known = ", ".join(repr(prefix.removeprefix("emnist-").strip("-")) for prefix in sets)
        raise DataError(f"data.subset must choose one of the sets there: {known}")
    found, parts = sets[prefixes[0]], []
    for is_training in (True, False) if any(not key[0] for key in found) else (True,):
        for what in ("images", "labels"):
            if (is_training, what) not in found:
                raise DataError(f"the {'training' if is_training else 'test'} {what} are missing")
        images, labels = (read_idx(found[is_training, what]) for what in ("images", "labels"))
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise DataError(f"{found[is_training, 'images'].name} does not match its labels")
        # EMNIST stores each image column by column.
        parts.append(Part(images.swapaxes(1, 2) if "emnist" in prefixes[0] else images, labels))
    return parts


def read_idx(file: Path) -> Bytes:
    """Compressed or not, whatever its name says: browsers unpack some downloads."""
    try:
        data = file.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {file.name}: {error}") from error
    if not data.startswith(_IDX_BYTES) or len(data) < 8 or not 1 <= data[3] <= 3:
        raise DataError(f"{file.name} is not an IDX file of bytes")
    start = 4 + 4 * data[3]
    shape = [int.from_bytes(data[at : at + 4]) for at in range(4, start, 4)]
    if 0 in shape or len(data) - start != math.prod(shape):
        raise DataError(f"{file.name} is cut short or damaged: its size and its header disagree")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def is_cifar(file: Path) -> bool:
    return file.name in ("data_batch_1.bin", "train.bin")


def read_cifar_set(folder: Path) -> tuple[list[Part], list[str]]:
    """The training and test parts, and the class names if the folder has them."""
    if (folder / "train.bin").exists():
        # CIFAR-100 has a coarse label before the fine one.
        training, test, names, label_bytes = ["train.bin"], "test.bin", "fine_label_names.txt", 2
    else:
        training = [f"data_batch_{number}.bin" for number in range(1, 6)]
        test, names, label_bytes = "test_batch.bin", "batches.meta.txt", 1
    parts = []
    for files in (training, [test]):
        records = np.concatenate([_cifar_records(folder / file, label_bytes) for file in files])
        images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        parts.append(Part(images, records[:, label_bytes - 1]))
    has_names = (folder / names).exists()
    return parts, read_text(folder / names, 2**20, DataError).split() if has_names else []


def _cifar_records(file: Path, label_bytes: int) -> Bytes:
    try:
        data = np.fromfile(file, np.uint8)
    except OSError as error:
        raise DataError(f"cannot read {file.name}: {error.strerror}") from error
    if not len(data) or len(data) % (label_bytes + _CIFAR_PIXELS):
        raise DataError(f"{file.name} is cut short, or not in CIFAR's binary format")
    return data.reshape(-1, label_bytes + _CIFAR_PIXELS)
