"""The commands that run an exported model."""

import argparse
import glob
import os

from edge_sdk.data.folders import SampleTest, sample_files
from fedfit.commands._data import given_data
from fedfit.evaluation import evaluate
from fedfit.terminal import note, say, say_json, say_table
from fedfit_core.support.errors import DataError
from fedfit_export import Predictor


def run_predict(arguments: argparse.Namespace) -> int:
    """An unreadable image is reported and fails the command, but the others still get an answer."""
    predictor = Predictor(arguments.model)
    if not predictor.info.trained:
        note("warning: nobody had trained this model when it was exported")
    answers = []
    is_sample = predictor.modality.may_be_sample
    files = [file for given in arguments.images for file in _files_in(given, is_sample)]
    for file in files:
        try:
            prediction = predictor.predict(file)
        except DataError as error:
            note(f"fedfit: {error}")
            continue
        answers.append(
            {
                "file": file,
                "label": prediction.label,
                "probabilities": prediction.probabilities,
                "familiar": prediction.familiar,
            }
        )
        if not arguments.json:
            doubt = ", but unlike every class" if prediction.familiar is False else ""
            say(f"{file}: {prediction.label} ({prediction.confidence:.1%}){doubt}")
    for warning in predictor.modality.remarks:
        note(f"warning: {warning}")
    if arguments.json:
        say_json(answers)
    return int(len(answers) < len(files))


def _files_in(given: str, is_sample: SampleTest) -> list[str]:
    """What leads to no image stays as it is, and is reported as any unreadable file is."""
    if os.path.isdir(given):  # noqa: PTH112
        return list(sample_files(given, is_sample)) or [given]
    # Windows' shells leave a pattern such as *.jpg to the program.
    is_file = os.path.lexists(given)
    return [given] if is_file else sorted(glob.glob(given)) or [given]  # noqa: PTH207


def run_evaluate(arguments: argparse.Namespace) -> None:
    predictor = Predictor(arguments.model)
    result = evaluate(predictor, given_data(arguments))
    result.remarks.log()
    per_class: dict[str, dict[str, float | None]] = {
        name: {"images": images, "accuracy": correct / images if images else None}
        for name, images, correct in zip(
            predictor.info.classes, result.images, result.correct, strict=True
        )
    }
    overall: dict[str, float | None] = {"images": sum(result.images), "accuracy": result.accuracy}
    if arguments.json:
        say_json(overall | {"per_class": per_class, "images_skipped": len(result.remarks.skipped)})
        return
    rows = (
        (name, row["images"], f"{row['accuracy']:.1%}")
        for name, row in [*per_class.items(), ("(all)", overall)]
        if row["images"]
    )
    say_table(("class", "images", "accuracy"), rows)
