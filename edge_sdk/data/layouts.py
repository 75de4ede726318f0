"""Find the data in a folder as tools export it: in splits, under wrappers, or through a table."""

from dataclasses import replace
from pathlib import Path

from edge_sdk.data.folders import IMAGE_NAME, Split, entries, is_class, split_in
from edge_sdk.data.location import Remarks, Table
from edge_sdk.data.tables import TABLE_SUFFIXES, names_images
from edge_sdk.data.zips import ZIP_SUFFIXES, class_of_zip
from fedfit_core.support.classes import ClassIndex, Labeller
from fedfit_core.support.errors import DataError

Splits = tuple[Split, ...]
"""In order of preference."""
FOR_TRAINING: Splits = ("train",)
FOR_VALIDATION: Splits = ("valid", "test")
FOR_TESTING: Splits = ("test", "valid")

_CONTAINERS = {"images", "image", "imgs", "img", "photos", "data", "dataset", "media", "upload"}
_NOT_LABELS = ("submission", "readme", "license", "dataset_info", "manifest")
_DEEPEST = 5


def find_data(table: Table, classes: Labeller, splits: Splits, remarks: Remarks) -> list[Path]:
    """A folder of class folders, or files: a table, or Parquet shards."""
    found = _Search(table, classes, splits).within(Path(table), _DEEPEST)
    paths, passed_over = found or ([Path(table)], [])
    if passed_over:
        others = ", ".join(path.name for path in passed_over)
        remarks.warnings.append(f"reading {paths[0]}, and not {others}")
    return paths


class _Search:
    def __init__(self, table: Table, classes: Labeller, splits: Splits) -> None:
        self._table, self._classes, self._splits = table, classes, splits

    def within(self, folder: Path, depth: int) -> tuple[list[Path], list[Path]] | None:
        """What to read, and the other splits beside it. None if it has no labels."""
        found = entries(folder)
        folders = [Path(entry.path) for entry in found if entry.is_dir()]
        files = [
            Path(entry.path)
            for entry in found
            if not (IMAGE_NAME.fullmatch(entry.name) or entry.is_dir())
        ]
        zips = [file for file in files if file.suffix.lower() in ZIP_SUFFIXES]
        names = [class_of_zip(one.name) for one in folders + zips]
        if not self._table.hints and any(is_class(name, self._classes) for name in names):
            return [folder], []
        if shards := [file for file in files if file.suffix.lower() == ".parquet"]:
            wanted = self._of_wanted_split(shards)
            return wanted, [one for one in shards if one not in wanted]
        has_loose_images = len(folders) + len(files) < len(found)
        splits = [one for one in folders if split_in(one.name)]
        is_split = len({split_in(one.name) for one in splits}) > 1
        may_be_classes = not (is_split or isinstance(self._classes, ClassIndex)) and any(
            not (split_in(name) or name.lower() in _CONTAINERS) for name in names
        )
        if may_be_classes and len(names) > 1 and not self._table.hints:
            return [folder], []
        if table := self._table_among(files):
            return [table], []
        for inner in self._of_wanted_split(splits) if splits else folders[: len(folders) == 1]:
            if depth and not has_loose_images and (result := self.within(inner, depth - 1)):
                return result[0], result[1] + [one for one in folders if one != inner]
        if is_split and splits == folders:
            chosen = self._of_wanted_split(splits)[0]
            return [chosen], [one for one in splits if one != chosen]
        return ([folder], []) if may_be_classes and depth == _DEEPEST else None

    def _of_wanted_split(self, paths: list[Path]) -> list[Path]:
        """The best first. Scoring on the training split has to be asked for by its path."""
        ranks = {split: rank for rank, split in enumerate((*self._splits, None))}
        wanted = [path for path in paths if split_in(path.name) in ranks]
        if not wanted and len({split_in(path.name) for path in paths}) == 1:
            return paths
        if not wanted:
            raise DataError(
                f"{paths[0].parent} has no {self._splits[0]} split; give a path such as {paths[0]}"
            )
        wanted.sort(key=lambda path: ranks[split_in(path.name)])
        if wanted[0].is_dir():
            return wanted
        return [path for path in wanted if split_in(path.name) == split_in(wanted[0].name)]

    def _table_among(self, files: list[Path]) -> Path | None:
        tables = [
            file
            for file in files
            if file.suffix.lower() in TABLE_SUFFIXES
            and not any(word in file.name.lower() for word in _NOT_LABELS)
        ]
        # Many are notes on single images, such as captions or boxes.
        if len(tables) > 10:
            tables = [file for file in tables if file.suffix.lower() in (".csv", ".jsonl")][:10]
        if not (tables := [one for one in tables if names_images(replace(self._table, path=one))]):
            return None
        first, *rivals = self._of_wanted_split(tables)
        if rivals:
            raise DataError(f"{first} and {rivals[0].name} both name images; give one of them")
        return first
