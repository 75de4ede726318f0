import argparse

from fedfit.admin_commands import connect
from fedfit.terminal import (
    format_bytes,
    say,
    say_json,
)


def run(arguments: argparse.Namespace) -> None:
    out = connect(arguments).download(
        arguments.name,
        arguments.out,
        version=arguments.version,
        rung=arguments.rung,
        macs_fraction=arguments.max_macs_fraction,
        max_macs=arguments.max_macs,
        max_parameters=arguments.max_parameters,
        max_bytes=arguments.max_file_bytes,
    )
    size = out.stat().st_size
    if arguments.json:
        say_json({"out": str(out), "bytes": size})
    else:
        say(f"Wrote {out} ({format_bytes(size)})")
