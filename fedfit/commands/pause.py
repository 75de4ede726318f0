import argparse

from fedfit.commands._admin import connect, report


def run(arguments: argparse.Namespace) -> None:
    status = connect(arguments).pause(arguments.name)
    report(arguments, status, f"Paused {status.name}. Work under way still counts.")
