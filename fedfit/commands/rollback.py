import argparse

from fedfit.admin_commands import connect, report


def run(arguments: argparse.Namespace) -> None:
    new = connect(arguments).rollback(arguments.name, arguments.version)
    report(
        arguments, new, f"Published version {new.number}, with the weights of {new.rollback_of}."
    )
