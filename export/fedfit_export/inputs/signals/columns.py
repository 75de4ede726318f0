"""Tell which columns of a sensor's log are its time and its channels, and in which order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedfit_core.support.errors import DataError
from fedfit_core.support.wording import amount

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
