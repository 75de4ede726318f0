import argparse

from fedfit.commands._admin import connect, report
from fedfit.terminal import live_line


def run(arguments: argparse.Namespace) -> None:
    with live_line() as show:
        show("reading the images")
        status = connect(arguments).set_validation(arguments.name, arguments.data)
    text = "It has no validation set now."
    if count := status.validation_images:
        text = f"Uploaded {count:,} images. For the scores: fedfit versions {status.name}"
    report(arguments, status, text)
