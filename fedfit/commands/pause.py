import argparse

from fedfit.admin_commands import connect, report


def run(arguments: argparse.Namespace) -> None:
    status = connect(arguments).pause(arguments.name)
    report(arguments, status, f"Paused {status.name}. Work under way still counts.")
