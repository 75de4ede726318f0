"""Find the files that a table names.

One folder serves all rows. Looking for each name anywhere would give a missing image another's.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice, takewhile
from pathlib import Path
from urllib.parse import unquote

from edge_sdk.data.folders import IMAGE_NAME, split_in, subfolders
from edge_sdk.data.location import Table
from fedfit_core.support.errors import DataError

_ENDINGS = (".jpg", ".png", ".jpeg", ".JPG", ".PNG", ".JPEG", ".tif", ".tiff", ".bmp", ".webp")
_NAMES_TO_JUDGE_BY = 8
_DEEPEST, _MOST_FOLDERS = 3, 100
_LABEL_STUDIO_FILE = re.compile(r"^.*/data/local-files/\?d=")
_LABEL_STUDIO_UPLOAD = re.compile(r"^[0-9a-f]{8}-")


def file_finder(table: Table, names: list[str]) -> Callable[[str], str]:
    """From a row's name to its file, or to where that should be."""
    start = Path(table.images or Path(table).parent)
    if not os.path.isdir(start):  # noqa: PTH112 - pathlib raises for an overlong name.
        raise DataError(f"there is no folder {start}")
    names = [name for name in names if IMAGE_NAME.fullmatch(name)] or list(filter(None, names))
    sample = names[:: -(-len(names) // _NAMES_TO_JUDGE_BY) or 1]

    def found(way: tuple[Path, int]) -> int:
        return sum(os.path.isfile(_locate(*way, name)) for name in sample)  # noqa: PTH113

    best = (start, 0)
    if sample and not found(best):
        # A path from another machine begins with folders that are not here.
        levels = zip(*(_parts(name)[:-1] for name in names), strict=False)
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        folders = list(islice(_folders_under(start, Path(table).name), _MOST_FOLDERS))
        for dropped in range(min(shared, 20) + 1):
            scores = {folder: found((folder, dropped)) for folder in folders}
            if most := max(scores.values()):
                first, *rivals = (folder for folder in folders if scores[folder] == most)
                if rivals and rivals[0].resolve() != first.resolve():
                    raise DataError(
                        f"its images may be in {first} or in {rivals[0]}; choose with --images"
                    )
                best = (first, dropped)
                break
    return cache(partial(_locate, *best))


def _folders_under(start: Path, table_name: str) -> Iterator[Path]:
    """The nearest first. The ids of `train.csv` may well recur in `test/`, which is left out."""
    level, split = [start], split_in(table_name) or "train"
    for _ in range(_DEEPEST + 1):
        yield from level
        above, level = level, []
        for folder in above:
            with suppress(DataError):
                level += [one for one in subfolders(folder) if split_in(one.name) in (None, split)]


def _parts(name: str) -> list[str]:
    if "://" in name or name.startswith("/data/"):
        name = unquote(_LABEL_STUDIO_FILE.sub("", name))
    return name.replace("\\", "/").split("/")


def _locate(folder: Path, dropped: int, name: str) -> str:
    """A table from another system has other slashes, or another form of the same letters."""
    *folders, last = _parts(name)
    paths = ["/".join([*folders[dropped:], last])]
    if "/upload/" in name:
        paths.append("/".join([*folders[dropped:], _LABEL_STUDIO_UPLOAD.sub("", last)]))
    spellings = paths if dropped else [name, *paths]
    spellings += [unicodedata.normalize(form, paths[0]) for form in ("NFC", "NFD")]
    spellings += [] if IMAGE_NAME.fullmatch(name) else [paths[0] + end for end in _ENDINGS]
    files = [os.path.normpath(folder / spelling) for spelling in dict.fromkeys(spellings)]
    return next(filter(os.path.isfile, files), files[0]) if len(files) > 1 else files[0]
