"""Split a table's text into cells: CSV as spreadsheets save it, or records in JSON."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from edge_sdk.data.folders import SAMPLE_NAME
from fedfit_core.support.errors import DataError

_DELIMITERS = ",;\t|"
_ROWS_TO_JUDGE_BY = 50
_SWALLOWED_ROW = re.compile(r"\n[^\n]*\.(jpe?g|png|webp|bmp|gif|tiff?|hei[cf])\b", re.IGNORECASE)
_PATH_AND_NUMBER = re.compile(r"[^,;\t|]+\.\w{3,4} \d+ *")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(text: str) -> tuple[str, list[Row]]:
    """With the word for what their numbers count."""
    if re.match(r"\s*(\[\s*)?\{", text):
        return "record", _from_json(text)
    if all(_PATH_AND_NUMBER.fullmatch(line) for line in text.strip().split("\n")):
        lines = enumerate(text.split("\n"), 1)
        return "line", [Row(at, line.strip().rsplit(None, 1)) for at, line in lines if line.strip()]
    # `csv.Sniffer` is misled by decimal commas, by titles and by rows of unequal length.
    delimiter = max(_DELIMITERS, key=lambda each: _fit_of(text, each))
    rows = list(_from_csv(text, delimiter))
    for row in rows:
        if any(_has_swallowed_rows(cell, delimiter, len(row.cells)) for cell in row.cells):
            raise DataError(f"a quotation mark before line {row.line} is never closed")
    return "line", rows


def _has_swallowed_rows(cell: str, delimiter: str, width: int) -> bool:
    """A note may have several lines too, but those do not all look like rows."""
    _, *lines = cell.split("\n")
    if not lines:
        return False
    is_like_a_row = re.compile(
        rf"[\w./\\-]+([{delimiter}](?! )[^{delimiter}]*){{{max(1, width - 1)},}}"
    ).fullmatch
    return bool(_SWALLOWED_ROW.search(cell)) or all(map(is_like_a_row, lines))


def _from_csv(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(trimmed := [_trim(cell) for cell in cells]):
            yield Row(reader.line_num, trimmed)


def _trim(cell: str) -> str:
    """Without the invisible characters of pasted text, or the formula that keeps 007 as text."""
    cell = cell.replace("\u200b", "").replace("\ufeff", "").strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _fit_of(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows it splits with an image's name in a cell, and at all."""
    rows = islice(_from_csv(text[:100_000], delimiter), _ROWS_TO_JUDGE_BY)
    split = [cells for _, cells in rows if len(cells) > 1]
    return sum(any(map(SAMPLE_NAME.fullmatch, cells)) for cells in split), len(split)


def _from_json(text: str) -> list[Row]:
    try:
        if text.lstrip().startswith("["):
            records = json.loads(text)
        else:
            records = [json.loads(line) for line in text.split("\n") if line.strip()]
        records = [_flat(record) for record in records]
    except (ValueError, RecursionError, AttributeError, TypeError, IndexError) as error:
        raise DataError(f"it is not a list of records in JSON: {error}") from error
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) * len(records) > len(text):
        raise DataError("its records do not have the same keys")
    cells = ([_as_cell(record.get(key)) for key in keys] for record in records)
    return [Row(0, keys), *map(Row._make, enumerate(cells, 1))]


def _flat(record: Any) -> dict[str, Any]:
    """Label Studio's full export nests the image, and each annotator's choices."""
    if not {"data", "annotations"} <= record.keys():
        return dict(record)
    choices = [
        choice[-1] if isinstance(choice, list) else choice
        for annotation in record["annotations"]
        if not annotation.get("was_cancelled")
        for result in annotation.get("result", ())
        for choice in _chosen_in(result.get("value", {}))
    ]
    data = dict(record["data"])
    image = data.get("image") or next(iter(data.values()), None)
    return {"image": image, "label": list(dict.fromkeys(choices))}


def _chosen_in(value: Any) -> Any:
    if not (chosen := value.get("choices") or value.get("taxonomy") or ()) and "x" in value:
        raise DataError("it has boxes, and fedfit takes one class for a whole image")
    return chosen


def _as_cell(value: Any) -> str:
    return "" if value is None else _trim(value) if isinstance(value, str) else json.dumps(value)
