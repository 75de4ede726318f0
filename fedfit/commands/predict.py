import argparse
from pathlib import Path

from fedfit.terminal import note, say, say_json
from fedfit_core.errors import DataError
from fedfit_export import Predictor


def run(arguments: argparse.Namespace) -> int:
    """An unreadable image is reported and fails the command, but the others still get an answer."""
    predictor = Predictor(arguments.model)
    if not predictor.info.trained:
        note("warning: nobody had trained this model when it was exported")
    answers = []
    files = [file for given in arguments.images for file in _files_in(given)]
    for file in files:
        try:
            prediction = predictor.predict(file)
        except DataError as error:
            note(f"fedfit: {error}")
            continue
        answers.append(
            {"file": file, "label": prediction.label, "probabilities": prediction.probabilities}
        )
        if not arguments.json:
            say(f"{file}: {prediction.label} ({prediction.confidence:.1%})")
    if arguments.json:
        say_json(answers)
    return int(len(answers) < len(files))


def _files_in(given: str) -> list[str]:
    """A folder without images stays as it is, and is reported as any unreadable file is."""
    if not Path(given).is_dir():
        return [given]
    from edge_sdk.data.sources import list_sources

    return [source.path for source in list_sources(Path(given), lambda _: 0)] or [given]
