import argparse

from fedfit.commands._admin import confirm, connect, report


def run(arguments: argparse.Namespace) -> None:
    confirm(arguments, "drop the round under way, and what devices keep between rounds")
    new = connect(arguments).rollback(arguments.name, arguments.version)
    report(
        arguments, new, f"Published version {new.number}, with the weights of {new.rollback_of}."
    )
