import argparse

from fedfit.commands._admin import confirm, connect, report


def run(arguments: argparse.Namespace) -> None:
    admin = connect(arguments)
    status = admin.status(arguments.name)
    confirm(arguments, f"delete {status.name}, with its models and {status.devices} devices")
    admin.delete(status.name)
    report(arguments, status, f"Deleted {status.name}.")
