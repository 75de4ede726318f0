"""Read a sensor's log: CSV as loggers and spreadsheets write it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain, islice
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_core.support.errors import DataError
from fedfit_core.support.files import encoding_of
from fedfit_export.inputs.signals.columns import find_columns
from fedfit_export.inputs.signals.recordings import LARGEST_VALUE

_START_BYTES, _LONGEST_LINE = 2**16, 2**14
_ROWS_A_BLOCK = 4096
_CLOCK = re.compile(r"(?:\d.* )?(?:(\d+):)?(\d\d?):(\d\d)(?:[.,:](\d+))?(?: [AP]M)?")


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
    """Lines before the first usual row of numbers are a preamble, which may hold a heading."""

    def __init__(self, text: IO[str], channels: int, names: Sequence[str]) -> None:
        self._text, self._unfinished_line = text, 0
        self.remarks: dict[str, None] = {}
        rows = self._rows()
        start = list(islice(rows, _ROWS_A_BLOCK))
        numbers = [list(map(_number_or_none, row.cells)) for row in start]
        counts = [len(own) - own.count(None) for own in numbers]
        forms = Counter((len(row.cells), n) for row, n in zip(start, counts, strict=True) if n)
        if not forms:
            raise DataError("it has no rows of numbers, as a CSV recording of motion has")
        width, usual = forms.most_common(1)[0][0]
        usual_rows = (
            at
            for at, row in enumerate(start)
            if 2 * counts[at] > usual and len(row.cells) >= width and not _is_note(row.cells, at)
        )
        first = next(usual_rows, 0)
        headings = [row.cells for row, n in zip(start[:first], counts, strict=False) if not n]
        data = [own for own, n in zip(numbers[first:], counts[first:], strict=True) if n]
        self.columns = find_columns(_heading_among(headings, width), data, channels, names)
        self._rest = chain(start[first:], rows)

    def blocks(self) -> Iterator[Block | None]:
        """None stands for a line of text, such as the heading of a logger that started again."""
        time, wanted = self.columns.time, list(self.columns.channels)
        wanted += [] if time is None else [time]
        found: list[list[float]] = []
        for row in chain(self._rest, [None]):
            if row and row.cells[0].startswith("#"):
                continue
            is_break = row is None or all(_number_or_none(cell) is None for cell in row.cells)
            if row and is_break:
                self.remarks["a line of text within a recording is taken for a gap"] = None
            elif row and (numbers := self._numbers(row, wanted)):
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
                    self.remarks["a recording ends within a row, which is left out"] = None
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
        with_numbers = (
            line for line in reversed(start[:-1] or start) if re.match(r"[^#]*\d", line)
        )
        sample = next(with_numbers, "")
        delimiter = next((one for one in "\t;|," if one in sample), " ")
        # Arduino's serial monitor puts a time and an arrow before each line.
        cleaned = (line.replace(" -> ", delimiter) for line in chain(start, lines))
        reader = csv.reader(cleaned, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(reader.line_num, cells)
        except csv.Error as error:
            raise DataError(f"line {reader.line_num} is not CSV: {error}") from error

    def _lines(self) -> Iterable[str]:
        for number, line in enumerate(iter(lambda: self._text.readline(_LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE or "\0" in line.rstrip("\0"):
                raise DataError("it is not a CSV recording of motion")
            if not line.endswith("\n"):
                self._unfinished_line = number
            yield line.rstrip("\0\n;")


def _is_note(cells: list[str], place: int) -> bool:
    """pandas heads unnamed columns with their numbers."""
    named = cells[cells[0] == "" :]
    is_numbering = not place and len(named) > 1 and named == list(map(str, range(len(named))))
    return is_numbering or cells[0].startswith("#")


def _heading_among(rows: list[list[str]], width: int) -> list[str] | None:
    """The last that fits. A row of units, which repeat, may stand below it."""
    rows = [row[1:] if row[0] == "#" else row for row in rows]
    fitting = [row for row in rows if len(row) >= width or len(row) == width - 1 > 1]
    fitting = [row + [""] * (width - len(row)) for row in fitting]
    return max(reversed(fitting), key=lambda row: len(set(row)) == len(row), default=None)


def _number_or_none(cell: str) -> float | None:
    """A date or a time of day is a number of seconds."""
    try:
        return float(cell)
    except ValueError:
        pass
    with suppress(ValueError):
        return float(cell.replace(",", "."))
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell.replace("/", "-"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    # However the date before it is written, the time of day is plain.
    if found := _CLOCK.fullmatch(cell):
        hours, minutes, seconds, fraction = (one or "0" for one in found.groups())
        return 3600 * float(hours) + 60 * float(minutes) + float(f"{seconds}.{fraction}")
    return None
