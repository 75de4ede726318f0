"""Read a table of image paths and labels, as spreadsheets save one."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from edge_sdk.data.examples import UNLABELLED
from fedfit_core.support.classes import Labeller, comparable
from fedfit_core.support.errors import DataError
from fedfit_core.support.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_MOST_BYTES = 64 * 2**20
_ROWS_TO_JUDGE_BY = 50
_DELIMITERS = ",;\t|"
_PATH_HEADING = re.compile(r"(image|img|photo|picture)?(file)?(path|name)?s?")
_LABEL_HEADING = re.compile(r"(label|class|classe|category|target)(name)?s?")
IMAGE_NAME = re.compile(
    r".+\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[pgb]m|hei[cf]|avif)", re.IGNORECASE
)
_SWALLOWED_ROW = re.compile(r"\n[^\n]*\.(jpe?g|png|webp|bmp|gif|tiff?|hei[cf])\b", re.IGNORECASE)
_USUAL_ENDINGS = (".jpg", ".png", ".jpeg", ".JPG")

Row = tuple[int, list[str]]
"""A line number and its cells."""


def read_table(path: Path, class_index: Labeller) -> Iterator[tuple[str, int]]:
    """Paths start from the table's folder. An image with an empty label is unlabelled."""
    text, folder = read_text(path, _MOST_BYTES, DataError), path.parent
    label_of = cache(class_index)
    try:
        if "\0" in text[:100]:
            raise DataError("it is not text; save the sheet as CSV")
        delimiter = max(_DELIMITERS, key=lambda each: _images_named(text, each))
        first_line, paths, labels = _columns(
            list(islice(_rows(text, delimiter), _ROWS_TO_JUDGE_BY))
        )
        seen: dict[str, int] = {}
        for line, cells in _rows(text, delimiter, check_quotes=True):
            name, label = (cells[at] if 0 <= at < len(cells) else "" for at in (paths, labels))
            if line < first_line or _is_heading(cells) or not name:
                continue
            try:
                index = label_of(label) if label else UNLABELLED
            except DataError as error:
                if re.search(r"[./\\]", name):
                    raise DataError(f"line {line}: {error}") from None
                continue  # A total below the rows names no file and no class.
            if not (label or IMAGE_NAME.fullmatch(name)):
                continue
            if seen.setdefault(_locate(folder, name), index) != index:
                raise DataError(f"line {line}: {name} has another label further up")
        yield from seen.items()
    except (DataError, csv.Error) as error:
        raise DataError(f"in {path}: {error}") from error


def _rows(text: str, delimiter: str, *, check_quotes: bool = False) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if check_quotes and any(_SWALLOWED_ROW.search(cell) for cell in cells):
            raise DataError(f"a quotation mark before line {reader.line_num} is never closed")
        if any(trimmed := [_trim(cell) for cell in cells]):
            yield reader.line_num, trimmed


def _trim(cell: str) -> str:
    """Without the invisible characters of pasted text, or the formula that keeps 007 as text."""
    cell = cell.replace("\u200b", "").replace("\ufeff", "").strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _images_named(text: str, delimiter: str) -> int:
    rows = islice(_rows(text[:100_000], delimiter), _ROWS_TO_JUDGE_BY)
    return sum(
        len(cells) > 1 and (_is_heading(cells) or any(map(IMAGE_NAME.fullmatch, cells)))
        for _, cells in rows
    )


def _headed(cells: list[str], heading: re.Pattern[str]) -> list[int]:
    words = [re.sub(r"[\W_]", "", comparable(cell)) for cell in cells]
    return [column for column, word in enumerate(words) if word and heading.fullmatch(word)]


def _is_heading(cells: list[str]) -> bool:
    if any(map(IMAGE_NAME.fullmatch, cells)):
        return False
    return bool(_headed(cells, _PATH_HEADING) and _headed(cells, _LABEL_HEADING))


def _columns(rows: list[Row]) -> tuple[int, int, int]:
    """The line of the first image, the column of paths and that of labels, or -1."""
    entries = [row for row in rows if any(map(IMAGE_NAME.fullmatch, row[1]))]
    named = Counter(
        at for _, row in entries for at, cell in enumerate(row) if IMAGE_NAME.fullmatch(cell)
    )
    above = [row for row in rows if not entries or row[0] < entries[0][0]]
    for line, cells in reversed(above):
        labels, paths = _headed(cells, _LABEL_HEADING), _headed(cells, _PATH_HEADING)
        paths = [at for at in paths if at in named] or list(named) or paths
        if len(cells) > 1 and labels and paths:
            if len(labels) > 1:
                raise DataError(f"line {line}: several columns could hold the label; keep one")
            # A whole path says more than a bare name beside it.
            return (
                line + 1,
                max(paths, key=lambda at: "path" in "".join(cells[at : at + 1]).lower()),
                labels[0],
            )
    filled = {at for _, cells in entries for at, cell in enumerate(cells) if cell}
    if len(named) != 1 or len(filled) > 2:
        raise DataError("it needs a column of image paths and one of labels, headed path and label")
    (path,) = named
    return entries[0][0], path, min(filled - {path}, default=-1)


def _locate(folder: Path, name: str) -> str:
    """A table from another system has other slashes, or another form of the same letters.

    Some leave out the ending.
    """
    spellings = [name, slashed := name.replace("\\", "/")]
    spellings += [unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    spellings += [] if IMAGE_NAME.fullmatch(name) else [slashed + end for end in _USUAL_ENDINGS]
    files = [os.path.normpath(folder / spelling) for spelling in dict.fromkeys(spellings)]
    return next(filter(os.path.exists, files), files[0]) if len(files) > 1 else files[0]
