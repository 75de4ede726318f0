"""Read a sensor's log, as loggers and spreadsheets write it: its time, and its channels."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, islice
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_core.support.delimited import Row, csv_rows, guess_delimiter
from fedfit_core.support.errors import DataError
from fedfit_core.support.files import encoding_of
from fedfit_core.support.wording import amount
from fedfit_export.inputs.signals.recordings import LARGEST_VALUE

_START_BYTES, _LONGEST_LINE = 2**16, 2**14
_ROWS_A_BLOCK = 4096
_CLOCK = re.compile(r"(?:\d.* )?(?:(\d+):)?(\d\d?):(\d\d)(?:[.,:](\d+))?(?: [AP]M)?")

_TIME = re.compile(
    r".*(time|stamp|elapsed|epoch|date|zeit).*|t|ts|sec(ond)?s?|(milli|micro|nano)s?(econds)?|[mun]s"
)
_BOOKKEEPING = re.compile(
    r"|unnamed\d*|index|idx|id|n|no|row|seq(uence)?|count(er)?|packet.*|sample(s|no|number)?"
    r"|label|class|activity(id)?|subject(id)?|user(id)?|absolute.*|.*magnitude|tgf"
)
_SENSORS = (
    re.compile(r".*(acc|beschl|aceler).*|ac?|gf|"),
    re.compile(r".*(gyr|rot|angular).*|gy?|w"),
    re.compile(r".*(mag|compass).*|m|b"),
)
_ANGLES = {"roll": "x", "pitch": "y", "yaw": "z"}
_UNITS = {
    1e-3: re.compile(r"(?<![a-z])(ms|msecs?)(?![a-z])|milli"),
    1e-6: re.compile(r"(?<![a-z])([uµμ]s|usecs?)(?![a-z])|micro"),
    1e-9: re.compile(r"(?<![a-z])(ns|nsecs?)(?![a-z])|nano"),
    1.0: re.compile(r"(?<![a-z])(s|secs?|seconds)(?![a-z])"),
}
_FEWEST_ROWS_OF_A_CLOCK = 8

Cells = Sequence[Sequence[float | None]]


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
            cell = row.cell(column)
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
        # The last row alone, as a preamble may be longer than the rows. A space is the last resort.
        sample = [next(with_numbers, "")]
        delimiter = guess_delimiter(sample, "\t;|, ", lambda cell: re.search(r"\d", cell))
        # Arduino's serial monitor puts a time and an arrow before each line.
        cleaned = (line.replace(" -> ", delimiter) for line in chain(start, lines))
        for row in csv_rows(cleaned, delimiter):
            while not row.cells[-1]:
                row.cells.pop()
            yield row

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


@dataclass(frozen=True)
class Columns:
    heading: Sequence[str] | None
    time: int | None
    channels: tuple[int, ...]

    def name(self, column: int) -> str:
        name = self.heading[column][:40] if self.heading else ""
        return f"column {name!r}" if name else f"column {column + 1}"

    @property
    def time_unit(self) -> float | None:
        """In seconds, if the heading gives it."""
        text = self.heading[self.time].lower() if self.heading and self.time is not None else ""
        return next((unit for unit, pattern in _UNITS.items() if pattern.search(text)), None)

    @property
    def may_count_rows(self) -> bool:
        return not (self.heading and self.time is not None and _is_time(self.heading[self.time]))

    @property
    def new_order(self) -> list[str]:
        """The channels' headings, if they are not taken in the order of the file."""
        is_reordered = list(self.channels) != sorted(self.channels)
        return [self.heading[at] for at in self.channels] if self.heading and is_reordered else []


def find_columns(
    heading: Sequence[str] | None, rows: Cells, channels: int, names: Sequence[str]
) -> Columns:
    """`rows` are the log's first ones. Columns of text, and counters, are no channels."""
    width = len(heading) if heading else max(map(len, rows))
    rows = [[*row, *[None] * width][:width] for row in rows]
    table = np.array(rows, np.float64)
    numeric = [at for at in range(width) if any(row[at] is not None for row in rows)]
    plain = [_plain(cell) for cell in heading or ()]
    timed = [at for at, cell in enumerate(heading or ()) if _is_time(cell)]
    clocks = [at for at in timed if at in numeric]
    if heading and timed and not clocks:
        raise DataError(f"its column {heading[timed[0]][:40]!r} has no numbers or times of day")
    others = [at for at in numeric if at not in clocks]
    others = [at for at in others if not (plain and _BOOKKEEPING.fullmatch(plain[at]))]
    for at in () if clocks else {*others[:1], *numeric[:1]}:
        if _runs_like_a_clock(table[:, at]):
            clocks, others = [at], [other for other in others if other != at]
    # Of a date and a time, the one that changes most often.
    time = max(clocks, key=lambda at: len(np.unique(table[:, at])), default=None)
    if heading and names:
        return Columns(heading, time, tuple(_place_of(name, heading) for name in names))
    if len(others) != channels:
        listed = ", ".join(heading[at][:40] for at in others[:20]) if heading else ""
        advice = (
            "; create the federation with --channels or --columns" if len(others) > channels else ""
        )
        raise DataError(
            f"it has {amount(len(others), 'channel')}{f' ({listed})' if listed else ''}, "
            f"and the model takes {channels}{advice if heading else ''}"
        )
    if heading:
        others.sort(key=lambda at: _order_of(plain[at]))
    return Columns(heading, time, tuple(others))


def _plain(cell: str) -> str:
    """Without its unit, case and punctuation."""
    return re.sub(r"[(\[](?![xyz]\W).*|[\W_]", "", cell.casefold())


def _is_time(cell: str) -> bool:
    return bool(_TIME.fullmatch(_plain(cell)) or re.search(r"[(\[][mnuµ]?s[)\]]", cell))


def _order_of(plain: str) -> tuple[int, list[str], str]:
    """Accelerometer, gyroscope, magnetometer, then others by name; in each x, y and z."""
    if plain in _ANGLES:
        return len(_SENSORS), ["angle"], _ANGLES[plain]
    found = re.fullmatch(
        r"(.*?)([xyz])(?:axis|out)?(?:g|mg|ms2|dps|rads|ut)?|([xyz])(?:axis)?(.*)", plain
    )
    sensor, axis = (found[1] or found[4] or "", found[2] or found[3]) if found else (plain, "")
    rank = next(
        (n for n, one in enumerate(_SENSORS) if axis and one.fullmatch(sensor)), len(_SENSORS)
    )
    # Zeros in front put ch2 before ch10.
    return (
        rank,
        [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", sensor)],
        axis,
    )


def _place_of(name: str, heading: Sequence[str]) -> int:
    def meaning(cell: str) -> object:
        rank, _, axis = order = _order_of(_plain(cell))
        return (rank, axis) if rank < len(_SENSORS) else order

    for key in (_plain, meaning):
        if len(found := [at for at, cell in enumerate(heading) if key(cell) == key(name)]) == 1:
            return found[0]
    raise DataError(f"it needs one column {name!r}, and has: {', '.join(heading)[:300]}")


def _runs_like_a_clock(values: np.ndarray) -> bool:
    steps = np.diff(values[~np.isnan(values)])
    if len(steps) < _FEWEST_ROWS_OF_A_CLOCK - 1 or (usual := np.median(steps)) <= 0:
        return False
    return bool(np.mean(steps >= 0) > 0.99 and np.median(np.abs(steps - usual)) < usual / 2)
