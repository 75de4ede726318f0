import argparse

from fedfit.admin import Admin
from fedfit.terminal import format_bytes, say, say_json


def run(arguments: argparse.Namespace) -> None:
    out = Admin(arguments.url, ca_file=arguments.ca_file).download(
        arguments.name, arguments.out, macs_fraction=arguments.max_macs_fraction
    )
    size = out.stat().st_size
    if arguments.json:
        say_json({"out": str(out), "bytes": size})
    else:
        say(f"Wrote {out} ({format_bytes(size)})")
