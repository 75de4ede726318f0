"""Read a table of images and labels. Every row is used, or is named with the cause."""

import csv
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.folders import SAMPLE_NAME, Splits, is_class, split_in
from edge_sdk.data.location import Remarks, Table
from edge_sdk.data.tables.columns import NUMBER, Columns, find_columns, is_heading
from edge_sdk.data.tables.paths import file_finder
from edge_sdk.data.tables.rows import Row, read_rows
from fedfit_core.support.classes import ClassIndex, Labeller
from fedfit_core.support.errors import DataError
from fedfit_core.support.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")

_MOST_BYTES = 64 * 2**20
_NUMBERED_NAME = re.compile(r"([0-9]{1,9})[\s:,]+(.+)")
_NAME_LISTS = ("classes.txt", "labels.txt", "*label*map*.json", "id2label.json")


def read_table(table: Table, classes: Labeller, splits: Splits, remarks: Remarks) -> dict[str, int]:
    """Each file's label. An image with an empty one is unlabelled."""
    path = Path(table)
    try:
        text = read_text(path, _MOST_BYTES, DataError)
        return _Reading(table, text, classes, splits, remarks).labels
    except (DataError, csv.Error) as error:
        raise DataError(f"in {path}: {error}") from error


class _Reading:
    def __init__(
        self, table: Table, text: str, classes: Labeller, splits: Splits, remarks: Remarks
    ) -> None:
        self._path, self._classes, self._remarks = Path(table), classes, remarks
        unit, rows = read_rows(text)
        columns = find_columns(rows, table, classes)
        rows = [row for row in rows if row.line >= columns.first_line and not is_heading(row)]
        rows = self._of_wanted_split(rows, columns, splits)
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
                if cause := self._take(row, columns):
                    causes.append(f"{unit} {row.line} of {self._path}: {cause}")
            except DataError as error:
                raise DataError(f"{unit} {row.line}: {error}") from None
        if causes and not self.labels:
            raise DataError(
                f"no row can be used; {causes[0]}. --images gives the folder that paths start from"
            )
        remarks.skipped += causes

    def _of_wanted_split(self, rows: list[Row], columns: Columns, splits: Splits) -> list[Row]:
        own = [] if columns.split is None else [split_in(row.cell(columns.split)) for row in rows]
        if (wanted := next((split for split in splits if split in own), None)) is None:
            return rows
        kept = [row for row, split in zip(rows, own, strict=True) if split in (wanted, None)]
        if others := len(rows) - len(kept):
            self._remarks.warnings.append(
                f"reading the {wanted} rows of {self._path}, and not {others:,} of other splits"
            )
        return kept

    def _take(self, row: Row, columns: Columns) -> str | None:
        """Returns why it cannot."""
        name, labels = row.cell(columns.path), columns.labels_in(row)
        if not name:
            return "it names no image"
        if unclear := columns.unclear_ticks(row):
            return f"{name} has neither 0 nor 1 for {unclear[0]}"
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
        return bool(SAMPLE_NAME.fullmatch(name)) or os.path.isfile(self._find(name))  # noqa: PTH113

    def _labeller(self, written: set[str]) -> Callable[[str], int]:
        """Numbers are class numbers, unless classes have numbers for names."""
        classes = self._classes
        if not written or not all(map(NUMBER.fullmatch, written)):
            return classes
        if any(is_class(label, classes) for label in written):
            return classes
        names = _names_beside(self._path)
        if isinstance(classes, ClassIndex) and not names:
            self._remarks.warnings.append(
                f"the labels of {self._path} are read as the classes' numbers, "
                f"in which 0 is {classes.roster[0].name!r}"
            )

        def numbered(label: str) -> int:
            if (number := int(re.split("[.,]", label)[0])) == UNLABELLED:
                return UNLABELLED
            if names and number not in names:
                raise DataError(f"label {number} is none of the {len(names)} beside the table")
            return classes(names[number] if names else number)

        return numbered


def _names_beside(table: Path) -> dict[int, str]:
    """By number: from a JSON map, or from a name a line, which may follow its number."""
    for file in (file for pattern in _NAME_LISTS for file in table.parent.glob(pattern)):
        if file == table or not file.is_file():
            continue
        text = read_text(file, _MOST_BYTES, DataError)
        if file.suffix == ".json":
            with suppress(ValueError, AttributeError, RecursionError):
                return {int(number): str(name) for number, name in json.loads(text).items()}
            continue
        lines = list(filter(None, map(str.strip, text.split("\n"))))
        numbered = [found for line in lines if (found := _NUMBERED_NAME.fullmatch(line))]
        if len(numbered) == len(lines):
            return {int(found[1]): found[2] for found in numbered}
        return dict(enumerate(lines))
    return {}
