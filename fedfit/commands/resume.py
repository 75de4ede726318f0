import argparse

from fedfit.commands._admin import connect, report


def run(arguments: argparse.Namespace) -> None:
    status = connect(arguments).resume(arguments.name)
    report(arguments, status, f"Resumed {status.name}: {status.waiting_for}.")
