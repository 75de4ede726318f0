import argparse

from fedfit.commands._admin import connect, format_rounds, report


def run(arguments: argparse.Namespace) -> None:
    status = connect(arguments).extend(arguments.name, arguments.rounds)
    report(
        arguments, status, f"{status.name} is {status.state}, at {format_rounds(status)} rounds."
    )
