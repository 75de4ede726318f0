"""Find the files that a table names.

All rows are looked for in the same way. Searching for each would give a missing image another's.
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

from edge_sdk.data.folders import SAMPLE_NAME, split_in, subfolders
from edge_sdk.data.location import Table
from fedfit_core.support.errors import DataError

_ENDINGS = (
    ".jpg",
    ".png",
    ".jpeg",
    ".JPG",
    ".PNG",
    ".JPEG",
    ".tif",
    ".tiff",
    ".bmp",
    ".webp",
    ".wav",
    ".flac",
    ".ogg",
    ".mp3",
)
_NAMES_TO_JUDGE_BY = 8
_DEEPEST, _MOST_FOLDERS = 3, 100
_LABEL_STUDIO_FILE = re.compile(r"^.*/data/local-files/\?d=")
_LABEL_STUDIO_UPLOAD = re.compile(r"^[0-9a-f]{8}-")


def file_finder(table: Table, names: list[str]) -> Callable[[str], str]:
    """From a row's name to its file, or to where that should be."""
    start = Path(table.images or Path(table).parent)
    if not os.path.isdir(start):  # noqa: PTH112 - pathlib raises for an overlong name.
        raise DataError(f"there is no folder {start}")
    names = [name for name in names if SAMPLE_NAME.fullmatch(name)] or list(filter(None, names))
    sample = names[:: -(-len(names) // _NAMES_TO_JUDGE_BY) or 1]

    def found_in(folder: Path, dropped: int) -> set[str]:
        return {name for name in sample if os.path.isfile(_locate(folder, dropped, name))}  # noqa: PTH113

    if sample and not found_in(start, 0):
        # A path from another machine begins with folders that are not here.
        levels = zip(*(_parts(name)[:-1] for name in names), strict=False)
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        folders = list(islice(_folders_under(start, Path(table).name), _MOST_FOLDERS))
        for dropped in range(min(shared, 20) + 1):
            found = {one: own for one in folders if (own := found_in(one, dropped))}
            if found:
                # The images may be dealt out over a folder's neighbours, by class or in parts.
                is_whole = any(len(own) == len(set(sample)) for own in found.values())
                parents = set() if is_whole else {one.parent for one in found}
                chosen = [*found, *(one for one in folders if one.parent in parents)]
                distinct = {one.resolve(): one for one in chosen}.values()
                return cache(partial(_only_one, list(distinct), dropped))
    return cache(partial(_locate, start, 0))


def _only_one(folders: list[Path], dropped: int, name: str) -> str:
    files = [_locate(folder, dropped, name) for folder in folders]
    first, *rivals = list(filter(os.path.isfile, files)) or files[:1]
    if rivals:
        raise DataError(f"{name} may be {first} or {rivals[0]}; choose with --images")
    return first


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
        name = unquote(_LABEL_STUDIO_FILE.sub("", name).partition("?")[0])
    return name.replace("\\", "/").split("/")


def _locate(folder: Path, dropped: int, name: str) -> str:
    """A table from another system has other slashes, or another form of the same letters."""
    *folders, last = _parts(name)
    paths = ["/".join([*folders[dropped:], last])]
    if "/upload/" in name:
        paths.append("/".join([*folders[dropped:], _LABEL_STUDIO_UPLOAD.sub("", last)]))
    spellings = paths if dropped else [name, *paths]
    spellings += [unicodedata.normalize(form, paths[0]) for form in ("NFC", "NFD")]
    spellings += [] if SAMPLE_NAME.fullmatch(name) else [paths[0] + end for end in _ENDINGS]
    files = [os.path.normpath(folder / spelling) for spelling in dict.fromkeys(spellings)]
    return next(filter(os.path.isfile, files), files[0]) if len(files) > 1 else files[0]
