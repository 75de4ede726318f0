import argparse
import shutil
import sys
import sysconfig
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from fedfit.demo.federation import Row, running_demo
from fedfit.terminal import (
    format_command,
    format_share,
    note,
    say,
    say_json,
    say_table,
)
from fedfit_core.support.extras import require_extra


def run_demo(arguments: argparse.Namespace) -> None:
    require_extra("coordinator", "fedfit demo")
    began = time.monotonic()
    out, keep_open = arguments.out, arguments.keep_open
    with running_demo(out, arguments.rounds, arguments.seed, watched=keep_open) as (
        rows,
        dashboard,
    ):
        _report(arguments, rows, time.monotonic() - began)
        if keep_open:
            sys.stdout.flush()
            with suppress(KeyboardInterrupt):
                note(f"\nThe dashboard stays at {dashboard} until Ctrl-C.")
                while True:
                    time.sleep(1)


def _report(arguments: argparse.Namespace, rows: list[Row], seconds: float) -> None:
    together, alone = fmean(row.accuracy for row in rows), fmean(row.alone for row in rows)
    absent = _mean(row.absent_accuracy for row in rows)
    absent_alone = _mean(row.absent_alone for row in rows)
    if arguments.json:
        summary = {"personal_accuracy": together, "alone_accuracy": alone, "seconds": seconds}
        lacking = {"absent_accuracy": absent, "absent_alone_accuracy": absent_alone}
        say_json(summary | lacking | {"devices": [asdict(row) for row in rows]})
        return
    say()
    headings = ("device", "budget", "images", "parameters", "file", "latency", "accuracy", "alone")
    say_table(headings, list(map(_cells, rows)), left=2)
    say(
        "\nThe latecomer joined after the last round, and trained in none.\n\nDid federating pay?\n"
    )
    gains = [
        ("its own mix of classes", together, alone),
        ("classes that it never saw", absent, absent_alone),
    ]
    say_table(
        ("a device's accuracy on", "federated", "alone"),
        [(name, *map(format_share, shares)) for name, *shares in gains],
    )
    files = format_command(rows[-1].file, arguments.out / "samples")
    say(
        "\nThat is on unseen images. Alone, each device took as many steps within the same budget."
        f"\nThe demo took {seconds:.0f} s."
        "\n\nTry next:"
        f"\n  {_program()} predict {files}"
        f"\n  {_program()} profile"
        f"\n  {_program()} serve"
        "\nThe README goes on from there, with your own photos."
    )


def _mean(shares: Iterable[float | None]) -> float | None:
    known = [share for share in shares if share is not None]
    return fmean(known) if known else None


def _program() -> str:
    """`make demo` does not activate its virtual environment, so `fedfit` may not be on the path."""
    if shutil.which("fedfit"):
        return "fedfit"
    script = shutil.which("fedfit", path=sysconfig.get_path("scripts"))
    if script is None:
        return format_command(sys.executable, "-m", "fedfit")
    is_near = Path(script).is_relative_to(Path.cwd())
    return format_command(Path(script).relative_to(Path.cwd()) if is_near else script)


def _cells(row: Row) -> tuple[str, ...]:
    return (
        row.device,
        row.budget,
        str(row.images),
        f"{row.parameters:,}",
        f"{row.file_bytes / 1024:.0f} KiB",
        f"{row.latency_ms:.3f} ms",
        f"{row.accuracy:.1%}",
        f"{row.alone:.1%}",
    )
