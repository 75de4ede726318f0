"""The samples that the app has added. A file's name holds its content's hash and its label.

That label is a place in the device's own list of class names, which only ever grows. So no change
of the federation's classes has to touch the files.
"""

import hashlib
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_sdk.data.examples import MOST_FRAMES, UNLABELLED
from edge_sdk.data.sources import Source
from edge_sdk.state.files import write_atomically, writing
from fedfit_core.support.classes import REMOVED, ClassIndex
from fedfit_export.inputs import Modality
from fedfit_export.inputs.samples import SampleLike, Samples

logger = logging.getLogger(__name__)

_NAME = re.compile(r"[0-9a-f]+\.(-?\d+)\.(png|jpg|npy)")

Labels = Sequence[Sequence[str]]
"""For each of the device's labels, the names that its class is known by."""


class AddedImage(NamedTuple):
    image: Path
    """A file in the state folder, at the model's input size.

    It is a PNG, a JPEG if it has no label, or a signal's windows in NPY.
    """
    label: str | None


def save_added(folder: Path, modality: Modality, examples: Samples, label: int) -> Path:
    """`examples` are the batch that one sample gave. Adding it again replaces its label."""
    earlier = _copies(stem := _stem(folder, examples))
    suffix, content = modality.encode(examples, is_exact=label != UNLABELLED)
    write_atomically(path := stem.with_suffix(f".{label}.{suffix}"), content)
    remove_files([file for file in earlier if file != path])
    if suffix == "jpg" and len(frames := list(folder.glob("*/*.jpg"))) > MOST_FRAMES:
        # Many at once, as all that was made from them has to be made again.
        oldest = sorted(frames, key=lambda one: Source.of(str(one), None).modified_at)
        remove_files(oldest[: MOST_FRAMES // 4])
        logger.info("keeping %d frames at most, so the oldest quarter has gone", MOST_FRAMES)
    return path


def files_of(folder: Path, sample: SampleLike, modalities: Iterable[Modality]) -> list[Path]:
    """Those that hold it, as any of these decodes it. The sample may be such a file itself."""
    file = Path(sample).absolute() if isinstance(sample, str | Path) else None
    if file and file.parent.parent == folder and _NAME.fullmatch(file.name) and file.exists():
        return [file]
    stems = (_stem(folder, np.stack(list(one.examples(sample)))) for one in modalities)
    return [file for stem in stems for file in _copies(stem)]


def list_added(folder: Path, labels: Labels, classes: ClassIndex) -> list[Source]:
    return [
        Source.of(str(file), index_of(file, labels, classes))._replace(is_added=True)
        for file in _files(folder)
    ]


def describe_added(folder: Path, labels: Labels, classes: ClassIndex) -> list[AddedImage]:
    """The latest last, under the names that their classes have now."""

    def described(source: Source) -> AddedImage:
        names = _names_of(file := Path(source.path), labels)
        if (number := classes.find(*names)) is not None:
            names = classes.roster[number].names
        return AddedImage(file, names[0] if names else None)

    sources = sorted(list_added(folder, labels, classes), key=lambda one: one.modified_at)
    return [described(source) for source in sources]


def index_of(file: Path, labels: Labels, classes: ClassIndex) -> int:
    names = _names_of(file, labels)
    return index_named(names, classes) if names else UNLABELLED


def index_named(names: Sequence[str], classes: ClassIndex) -> int:
    number = classes.find(*names)
    return REMOVED if number is None else classes(number)


def _names_of(file: Path, labels: Labels) -> Sequence[str]:
    label = int(file.name.split(".")[1])
    return labels[label] if 0 <= label < len(labels) else ()


def _stem(folder: Path, pixels: Samples) -> Path:
    identity = hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
    # Subfolders keep the search for an earlier label short.
    return folder / identity[:2] / identity


def _copies(stem: Path) -> list[Path]:
    return list(stem.parent.glob(f"{stem.name}.*.*"))


def remove_files(files: Sequence[Path]) -> None:
    for file in files:
        with writing(file):
            file.unlink(missing_ok=True)


def _files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob("*/*")) if _NAME.fullmatch(file.name)]
