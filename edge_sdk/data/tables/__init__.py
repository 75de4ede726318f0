"""Read a table of images and labels. Every row is used, or is named with the cause."""

import csv
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.folders import IMAGE_NAME, is_class
from edge_sdk.data.location import Remarks, Table
from edge_sdk.data.tables.columns import find_columns, is_heading
from edge_sdk.data.tables.paths import file_finder
from edge_sdk.data.tables.rows import read_rows
from fedfit_core.support.classes import ClassIndex, Labeller
from fedfit_core.support.errors import DataError
from fedfit_core.support.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")

_MOST_BYTES = 64 * 2**20
_NUMBER = re.compile(r"(-1|[0-9]{1,9})([.,]0+)?")
_NAME_LISTS = ("classes.txt", "labels.txt")


def read_table(table: Table, classes: Labeller, remarks: Remarks) -> dict[str, int]:
    """Each file's label. An image with an empty one is unlabelled."""
    path = Path(table)
    try:
        text = read_text(path, _MOST_BYTES, DataError)
        return _Reading(table, text, classes, remarks).labels
    except (DataError, csv.Error) as error:
        raise DataError(f"in {path}: {error}") from error


def names_images(table: Table) -> bool:
    """Whether a table that was found in a folder is about images which are there."""
    try:
        files = read_table(table, lambda _: 0, Remarks())
    except DataError:
        # One that names images and cannot be read must say so, and not be passed over.
        with Path(table).open("rb") as file:
            return bool(re.search(rb"(?i)\w\.(jpe?g|png)\b", file.read(10_000)))
    return any(map(os.path.isfile, files))


class _Reading:
    def __init__(self, table: Table, text: str, classes: Labeller, remarks: Remarks) -> None:
        self._path, self._classes, self._remarks = Path(table), classes, remarks
        unit, rows = read_rows(text)
        self._columns = columns = find_columns(rows, table, classes)
        rows = [row for row in rows if row.line >= columns.first_line and not is_heading(row)]
        self._find = file_finder(table, [row.cell(columns.path) for row in rows])
        written = {
            label
            for row in rows
            if self._is_an_image(row.cell(columns.path))
            for label in columns.labels_in(row)
        }
        self._label_of = cache(self._labeller(written))
        self.labels: dict[str, int] = {}
        causes = []
        for row in rows:
            try:
                if cause := self._take(row.cell(columns.path), columns.labels_in(row)):
                    causes.append(f"{unit} {row.line} of {self._path}: {cause}")
            except DataError as error:
                raise DataError(f"{unit} {row.line}: {error}") from None
        if causes and not self.labels:
            raise DataError(
                f"no row can be used; {causes[0]}. --images gives the folder that paths start from"
            )
        remarks.skipped += causes

    def _take(self, name: str, labels: list[str]) -> str | None:
        """Returns why it cannot."""
        if not name:
            return "it names no image"
        if len(labels) > 1:
            return f"{name} has several classes: {', '.join(labels)}"
        if not self._is_an_image(name):
            return f"there is no image {name[:200]!r}"
        index, file = self._label_of(labels[0]) if labels else UNLABELLED, self._find(name)
        if self.labels.get(file, index) != index:
            raise DataError(f"{name} has another label further up")
        is_repeated = file in self.labels
        self.labels[file] = index
        return f"{name} is listed further up too" if is_repeated else None

    def _is_an_image(self, name: str) -> bool:
        """Unlike a total below the rows. A missing image is reported when it is read."""
        return bool(IMAGE_NAME.fullmatch(name)) or os.path.isfile(self._find(name))  # noqa: PTH113

    def _labeller(self, written: set[str]) -> Callable[[str], int]:
        """Numbers are class numbers, unless classes have numbers for names."""
        classes = self._classes
        if not written or not all(map(_NUMBER.fullmatch, written)):
            return classes
        if any(is_class(label, classes) for label in written):
            return classes
        names = self._names_beside()
        if isinstance(classes, ClassIndex) and not names:
            self._remarks.warnings.append(
                f"the labels of {self._path} are read as the classes' numbers, "
                f"in which 0 is {classes.roster[0].name!r}"
            )

        def numbered(label: str) -> int:
            if (number := int(re.split("[.,]", label)[0])) == UNLABELLED:
                return UNLABELLED
            if names and number >= len(names):
                raise DataError(f"label {number} is past the {len(names)} names beside the table")
            return classes(names[number] if names else number)

        return numbered

    def _names_beside(self) -> list[str]:
        """A name a line, which may follow its number."""
        for name in _NAME_LISTS:
            if (file := self._path.with_name(name)) != self._path and file.is_file():
                lines = filter(None, map(str.strip, read_text(file, 2**20, DataError).split("\n")))
                return [line.removeprefix(f"{at} ").strip() for at, line in enumerate(lines)]
        return []
