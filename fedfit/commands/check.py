from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field
from pydantic_settings import CliPositionalArg

from fedfit.commands._command import ReportingCommand
from fedfit.commands._data import DATA, TableHints
from fedfit.commands._federation_file import Preset
from fedfit.models.choice import usual_preset, with_preset
from fedfit.terminal import live_line, say, say_table
from fedfit_core.options import InputChoice
from fedfit_core.support.classes import ClassIndex
from fedfit_core.support.errors import DataError, InputError
from fedfit_core.support.records import validating

if TYPE_CHECKING:
    from fedfit.survey import Survey
    from fedfit_export.inputs import Modality

_MOST_LISTED = 20


class Check(ReportingCommand, TableHints, InputChoice):
    groups = {"input": InputChoice}

    data: CliPositionalArg[Path] = Field(description=DATA)
    model: Path | None = Field(None, description="An ONNX file with the classes and the input")
    classes: tuple[str, ...] = Field((), description="To expect; by default, those in the data")
    preset: Preset | None = Field(None, description="Take the input's size from it")
    out: Path | None = Field(None, description="The contact sheet (fedfit-check.png)")

    def run(self) -> None:
        """It reports first, and then fails if a device would."""
        from edge_sdk.data.examples import UNLABELLED
        from edge_sdk.data.sources import refuse_if_mostly_broken
        from fedfit.survey import survey, write_contact_sheet

        data, (classes, modality) = self.locate(self.data), self._what_is_wanted()
        with live_line() as show:
            show("reading the images")
            found = survey(data, classes, modality)
        names = dict(enumerate(classes.roster[number].name for number in classes.numbers))
        shown = names | ({UNLABELLED: "(no label)"} if found.counts[UNLABELLED] else {})
        rows = {
            f"{name}: {found.counts[index]:,}": list(map(modality.picture, found.samples[index]))
            for index, name in shown.items()
            if index in found.samples
        }
        if sheet := (self.out or _place_outside(Path(data))) if rows else None:
            write_contact_sheet(rows, sheet)
        facts = {
            "images": found.counts.total(),
            "per_class": {name: found.counts[index] for index, name in names.items()},
            "unlabelled": found.counts[UNLABELLED],
            "image_shape": modality.shape,
            "resize": modality.resize,
            "images_skipped": len(found.remarks.skipped),
            "skipped": found.remarks.skipped,
            "near_copies": found.near_copies,
            "conflicts": found.conflicts,
            "warnings": found.remarks.warnings,
            "sheet": sheet,
        }
        self.report(facts, lambda _: _show(found, shown, modality, sheet))
        refuse_if_mostly_broken(found.counts.total(), found.unreadable)
        if not found.counts.total():
            raise DataError(f"there are no images in {data}; CSV recordings need --input motion")

    def _what_is_wanted(self) -> tuple[ClassIndex, Modality]:
        from edge_sdk.data.sources import classes_in
        from fedfit_export import Predictor
        from fedfit_export.inputs import modality_of

        given = self.given(InputChoice)
        if self.model:
            if given or self.preset or self.classes:
                raise InputError("--model brings its own classes and input, so give no others")
            info = Predictor(self.model).info
            return info.class_index, info.modality()
        with validating("the input"):
            choice = InputChoice.model_validate(
                with_preset(self.preset or usual_preset(given), given), extra="ignore"
            )
        names = self.classes_from(self.classes, choice.input)
        names = names or classes_in(self.locate(self.data), choice.input)
        return ClassIndex(names), modality_of(choice.input_format())


def _place_outside(data: Path) -> Path:
    """Among the data, a device would take the sheet for one more image."""
    is_inside = Path.cwd().is_relative_to(data.resolve())
    return Path(tempfile.mkdtemp() if is_inside else "", "fedfit-check.png")


def _show(found: Survey, names: dict[int, str], modality: Modality, sheet: Path | None) -> None:
    rows = [(name, found.counts[index]) for index, name in names.items()]
    say_table(("class", "images"), [*rows, ("(all)", found.counts.total())])
    for heading, lines in {
        "Skipped": found.remarks.skipped,
        "Groups of near-copies": list(map(_joined, found.near_copies)),
        "Pictures with more than one label": list(map(_joined, found.conflicts)),
        "Warnings": found.remarks.warnings,
    }.items():
        say(f"\n{heading}: {len(lines):,}")
        for line in lines[:_MOST_LISTED]:
            say(f"  {line}")
        if len(lines) > _MOST_LISTED:
            say(f"  and {len(lines) - _MOST_LISTED:,} more, which --json lists")
    if sheet:
        say(f"\n{sheet} shows them as the model sees them, at {modality.describe()}.")


def _joined(files: list[str]) -> str:
    return ", ".join(files[:3]) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")
