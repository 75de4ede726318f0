"""List and read the files of a user's data path, and those that the app has added."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edge_sdk.data.archives import read_archive
from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.tables import TABLE_SUFFIXES, read_table
from fedfit_core.support.classes import ClassIndex, Labeller
from fedfit_core.support.errors import DataError, MissingDataError
from fedfit_export.images import decode_image
from fedfit_export.pixels import ImageShape, Pixels

MISSING = "missing"
"""The stamp of a file that a table or a link names, and that is not there."""

_CLUTTER = {"__macosx", "@eadir", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_NOT_IMAGES = (
    *(".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".aae"),
    *(".mov", ".mp4", ".onnx", ".safetensors"),
)

logger = logging.getLogger(__name__)


class Source(NamedTuple):
    """An image file with its label, or an `.npz` archive, which has labels inside."""

    path: str
    stamp: str
    """Changes when the file does."""
    label: int | None
    is_added: bool = False
    indices: tuple[int, ...] | None = None
    """For an archive that holds the device's own labels, the class index of each."""

    @property
    def corrects(self) -> bool:
        return self.is_added and self.label != UNLABELLED

    @property
    def modified_at(self) -> int:
        return int(self.stamp.partition("/")[2] or 0)

    @classmethod
    def of(cls, path: str, label: int | None) -> "Source":
        try:
            status = os.stat(path)  # noqa: PTH116 - pathlib triples the time of a large scan.
        except OSError:
            return cls(path, MISSING, label)
        return cls(path, f"{status.st_size}/{status.st_mtime_ns}", label)


def list_sources(
    path: Path, class_index: Labeller, strays: list[str] | None = None
) -> list[Source]:
    """Class folders, a table or an `.npz`. Images outside a class folder have no label.

    A folder that is no class is an error, unless there are `strays` to note it in.
    """
    if path.is_file() and path.suffix.lower() == ".npz":
        return [Source.of(str(path), None)]
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        return [Source.of(file, label) for file, label in read_table(path, class_index)]
    if not path.exists():
        raise MissingDataError(f"there is no folder or file {path}")
    if not path.is_dir():
        raise DataError(f"{path} is not a folder of class folders, a .csv or an .npz file")
    sources = []
    for entry in _entries(str(path)):
        if not entry.is_dir():
            sources.append(Source.of(entry.path, UNLABELLED))
        elif files := list(_walk(entry.path, {path.resolve()})):
            try:
                label = class_index(entry.name)
            except DataError as error:
                if strays is None:
                    raise _misnamed(Path(entry.path), error, class_index) from None
                strays.append(f"all of {entry.path}: {error}")
                continue
            sources += [Source.of(file, label) for file in files]
    return sources


def subfolders(path: Path) -> list[Path]:
    """In order of name, and without what operating systems leave behind."""
    return [Path(entry.path) for entry in _entries(str(path)) if entry.is_dir()]


def class_folders(path: Path) -> list[str]:
    """The names of those that hold any image."""
    found = [one for one in subfolders(path) if any(_walk(str(one), {path.resolve()}))]
    inner = [{each.name for each in subfolders(one)} for one in found]
    if len(inner) > 1 and len(set.intersection(*inner)) > 1:
        logger.warning("taking the top folders as classes; if they are not, give %s", found[0])
    return [one.name for one in found]


def _misnamed(folder: Path, error: DataError, class_index: Labeller) -> DataError:
    def holds_a_class(parent: Path) -> bool:
        for inner in subfolders(parent):
            with suppress(DataError):
                class_index(inner.name)
                return True
        return False

    if holds_a_class(folder) and not holds_a_class(folder.parent):
        return DataError(f"the class folders lie one level down: give a path such as {folder}")
    return DataError(f"in {folder.parent}: {error}")


def _walk(folder: str, ancestors: set[Path]) -> Iterator[str]:
    real = Path(folder).resolve()
    if real in ancestors:  # A link back up would never end.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, ancestors | {real})
        else:
            yield entry.path


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(filter(_may_hold_images, entries), key=lambda entry: entry.name)
    except OSError as error:
        raise MissingDataError(f"cannot read the folder {folder}: {error.strerror}") from error


def _may_hold_images(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    if name.startswith(".") or name in _CLUTTER:
        return False
    # A broken link is kept so that it gets reported. Opening a pipe would block for ever.
    is_file = entry.is_file() or (entry.is_symlink() and not Path(entry.path).exists())
    return entry.is_dir() or (is_file and not name.endswith(_NOT_IMAGES))


class MostlyUnreadableError(DataError):
    pass


def read_source(
    source: Source, shape: ImageShape, class_index: Labeller
) -> Iterator[tuple[Pixels, int]]:
    if source.label is None:
        indices = source.indices
        yield from read_archive(
            source.path, shape, (lambda own: indices[int(own)]) if indices else class_index
        )
    else:
        yield decode_image(source.path, shape), source.label


def refuse_if_mostly_broken(readable: int, skipped: Sequence[str]) -> None:
    if len(skipped) > readable:
        total = readable + len(skipped)
        raise MostlyUnreadableError(
            f"{len(skipped)} of {total} files are unreadable; the first: {skipped[0]}"
        )


def left_out_notice(count: int, classes: ClassIndex) -> list[str]:
    names = ", ".join(repr(one.name) for one in classes.roster if one.removed)
    notice = f"{count} image{'s' * (count != 1)} of classes that the federation no longer has"
    return [f"{notice} ({names})" if names else notice] if count else []


def warn_of_skipped(problems: Iterable[str]) -> None:
    for problem in problems:
        logger.warning("skipped: %s", problem)
