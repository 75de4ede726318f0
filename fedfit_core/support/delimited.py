"""Rows of CSV as spreadsheets and loggers write it, whatever stands between the cells."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from fedfit_core.support.errors import DataError

_ROWS_TO_JUDGE_BY = 50


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def guess_delimiter(lines: Sequence[str], options: str, is_value: Callable[[str], object]) -> str:
    """The one that sets a value apart in most of the first rows. The earlier wins a tie.

    `csv.Sniffer` is misled by decimal commas, by titles and by rows of unequal length.
    """

    def fit(delimiter: str) -> tuple[int, int]:
        rows = islice(csv_rows(lines, delimiter), _ROWS_TO_JUDGE_BY)
        split = [cells for _, cells in rows if len(cells) > 1]
        return sum(any(map(is_value, cells)) for cells in split), len(split)

    return max(options, key=fit)


def csv_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Those that are not empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(own := [trimmed(cell) for cell in cells]):
                yield Row(reader.line_num, own)
    except csv.Error as error:
        raise DataError(f"line {reader.line_num} is not CSV: {error}") from error


def trimmed(cell: str) -> str:
    """Without the invisible characters of pasted text, or the formula that keeps 007 as text."""
    cell = cell.replace("\u200b", "").replace("\ufeff", "").strip()
    return cell[2:-1] if cell[:2] == '="' and cell.endswith('"') else cell
