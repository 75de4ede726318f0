import argparse

from fedfit.commands._admin import connect, report


def run(arguments: argparse.Namespace) -> None:
    version = connect(arguments).pin(arguments.name, arguments.version)
    report(arguments, version, f"Pinned version {version.number}.")
