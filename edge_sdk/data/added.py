"""The images that the app has added. A file's name holds its content's hash and its label."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.sources import Source
from edge_sdk.state.files import write_atomically
from fedfit_core.support.classes import ClassIndex
from fedfit_core.support.errors import DataError
from fedfit_export.pixels import Pixels

_NAME = re.compile(r"([0-9a-f]+)\.(-?\d+)\.png")

logger = logging.getLogger(__name__)


def save_added(folder: Path, pixels: Pixels, label: int) -> None:
    """Adding the same image again replaces its label."""
    from fedfit_export.decoding import encode_png

    identity = hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
    write_atomically(path := _path(folder, identity, label), encode_png(pixels))
    for earlier in path.parent.glob(f"{identity}.*.png"):
        if earlier != path:
            earlier.unlink(missing_ok=True)


def list_added(folder: Path) -> list[Source]:
    found = _files(folder)
    return [Source.of(str(file), label)._replace(is_added=True) for file, _, label in found]


def copy_added(source: Path, target: Path, old: Sequence[str], new: Sequence[str]) -> None:
    """With the labels of other classes. An image whose class is not among them has none."""
    labels, index = {UNLABELLED: UNLABELLED}, ClassIndex(new)
    for file, identity, label in _files(source):
        if label not in labels:
            try:
                labels[label] = index(old[label])
            except DataError:
                logger.warning("there is no class %r now: its images lose their label", old[label])
                labels[label] = UNLABELLED
        write_atomically(_path(target, identity, labels[label]), file.read_bytes())


def _path(folder: Path, identity: str, label: int) -> Path:
    # Subfolders keep the search for an earlier label short.
    return folder / identity[:2] / f"{identity}.{label}.png"


def _files(folder: Path) -> list[tuple[Path, str, int]]:
    named = ((file, _NAME.fullmatch(file.name)) for file in sorted(folder.glob("*/*.png")))
    return [(file, name[1], int(name[2])) for file, name in named if name]
