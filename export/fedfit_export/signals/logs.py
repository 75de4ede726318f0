"""Read a sensor's log: CSV as loggers and spreadsheets write it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain, islice
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_core.support.errors import DataError
from fedfit_core.support.files import encoding_of
from fedfit_export.signals.columns import Columns, find_columns, has_clock_heading
from fedfit_export.signals.recordings import LARGEST_VALUE

_START_BYTES, _LONGEST_LINE = 2**16, 2**14
_ROWS_A_BLOCK = 4096
_CLOCK = re.compile(r"(?:(\d+):)?(\d\d?):(\d\d(?:[.,]\d*)?)")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Block(NamedTuple):
    times: NDArray[np.float64] | None
    """In the column's own unit."""
    values: NDArray[np.float64]


def as_text(file: IO[bytes]) -> IO[str]:
    start = file.read(_START_BYTES)
    file.seek(0)
    if (encoding := encoding_of(start)) is None:
        raise DataError("it is not text, and this model takes motion in CSV")
    return io.TextIOWrapper(file, encoding, errors="replace")


class Log:
    """Lines before the first row of numbers are a preamble, which may hold a heading."""

    def __init__(self, text: IO[str], channels: int, names: Sequence[str]) -> None:
        self._text = text
        self.ends_within_a_row, self._unfinished_line = False, 0
        rows = self._rows()
        preamble, first = list[Row](), list[Row]()
        for row in islice(rows, 200):
            if _is_data(row.cells):
                first = [row, *islice(rows, _ROWS_A_BLOCK - 1)]
                break
            preamble.append(row)
        if not first:
            raise DataError("it has no rows of numbers, as a CSV recording of motion has")
        width = len(first[0].cells)
        headings = [row.cells for row in preamble if len(row.cells) >= width]
        self._preamble = [row.cells for row in preamble]
        self._rest = chain(first, rows)
        heading = max(headings, key=has_clock_heading, default=None)
        numbers = [[_number_or_none(cell) for cell in row.cells] for row in first]
        self.columns: Columns = find_columns(heading, numbers, channels, names)

    def blocks(self) -> Iterator[Block | None]:
        """None stands for a repeated heading, where a logger started again."""
        time, wanted = self.columns.time, list(self.columns.channels)
        wanted += [] if time is None else [time]
        found: list[list[float]] = []
        for row in chain(self._rest, [None]):
            is_break = row is None or row.cells in self._preamble
            if row and not is_break and (numbers := self._numbers(row, wanted)):
                found.append(numbers)
            if found and (is_break or len(found) == _ROWS_A_BLOCK):
                table, found = np.array(found), []
                yield Block(None, table) if time is None else Block(table[:, -1], table[:, :-1])
            if is_break:
                yield None

    def _numbers(self, row: Row, wanted: list[int]) -> list[float]:
        numbers = []
        for column in wanted:
            cell = row.cells[column] if column < len(row.cells) else ""
            number = _number_or_none(cell)
            largest = np.inf if column == self.columns.time else LARGEST_VALUE
            if number is None or not abs(number) < largest:
                # A logger that lost power stops within its last row.
                if row.line == self._unfinished_line and number is None:
                    self.ends_within_a_row = True
                    return []
                cause = "NaN" if cell.lower() == "nan" else f"{cell[:40]!r}" if cell else "nothing"
                raise DataError(
                    f"line {row.line} has {cause} in {self.columns.name(column)}, not a number"
                )
            numbers.append(number)
        return numbers

    def _rows(self) -> Iterator[Row]:
        lines = self._lines()
        start = list(islice(lines, 300))
        with_numbers = (line for line in reversed(start[:-1] or start) if re.search(r"\d", line))
        sample = next(with_numbers, "")
        delimiter = next((one for one in "\t;|," if one in sample), " ")
        reader = csv.reader(chain(start, lines), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and not (cells[0].startswith("#") and reader.line_num > len(start)):
                    yield Row(reader.line_num, cells)
        except csv.Error as error:
            raise DataError(f"line {reader.line_num} is not CSV: {error}") from error

    def _lines(self) -> Iterable[str]:
        for number, line in enumerate(iter(lambda: self._text.readline(_LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE or "\0" in line.rstrip("\0"):
                raise DataError("it is not a CSV recording of motion")
            if not line.endswith("\n"):
                self._unfinished_line = number
            yield line.rstrip("\0")


def _is_data(cells: list[str]) -> bool:
    """A row of the preamble may be a name with a value, such as the rate."""
    numbers = sum(_number_or_none(cell) is not None for cell in cells)
    return not cells[0].startswith("#") and 2 * numbers > len(cells)


def _number_or_none(cell: str) -> float | None:
    """A date or a time of day is a number of seconds."""
    try:
        return float(cell)
    except ValueError:
        pass
    with suppress(ValueError):
        return float(cell.replace(",", "."))
    if found := _CLOCK.fullmatch(cell):
        hours, minutes, seconds = (float((one or "0").replace(",", ".")) for one in found.groups())
        return 3600 * hours + 60 * minutes + seconds
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell.replace("/", "-"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    # With the day or the month first, the time of day is still plain.
    day, _, time = cell.partition(" ")
    return _number_or_none(time) if re.fullmatch(r"[\d./-]{8,10}", day) and ":" in time else None
