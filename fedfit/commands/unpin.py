import argparse

from fedfit.commands._admin import confirm, connect, report


def run(arguments: argparse.Namespace) -> None:
    confirm(arguments, f"delete the weights of version {arguments.version}, unless it is recent")
    version = connect(arguments).unpin(arguments.name, arguments.version)
    fate = "It is recent, and stays for now" if version.kept else "Its weights are gone"
    report(arguments, version, f"Unpinned version {version.number}. {fate}.")
