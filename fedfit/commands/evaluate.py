import argparse

from edge_sdk.data.reading import warn_of_skipped
from fedfit.evaluation import evaluate
from fedfit.terminal import say_json, say_table
from fedfit_export import Predictor


def run(arguments: argparse.Namespace) -> None:
    predictor = Predictor(arguments.model)
    result = evaluate(predictor, arguments.data)
    warn_of_skipped(result.skipped)
    per_class: dict[str, dict[str, float | None]] = {
        name: {"images": images, "accuracy": correct / images if images else None}
        for name, images, correct in zip(
            predictor.info.classes, result.images, result.correct, strict=True
        )
    }
    overall: dict[str, float | None] = {"images": sum(result.images), "accuracy": result.accuracy}
    if arguments.json:
        say_json(overall | {"per_class": per_class, "images_skipped": len(result.skipped)})
        return
    rows = (
        (name, row["images"], f"{row['accuracy']:.1%}")
        for name, row in [*per_class.items(), ("(all)", overall)]
        if row["images"]
    )
    say_table(("class", "images", "accuracy"), rows)
