import argparse
import shutil
import sys
import sysconfig
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from fedfit.demo.federation import Row, running_demo
from fedfit.terminal import (
    format_command,
    format_share,
    format_widths,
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
    lacking = [row.absent_accuracy for row in rows if row.absent_accuracy is not None]
    absent = fmean(lacking) if lacking else None
    if arguments.json:
        summary = {"personal_accuracy": together, "alone_accuracy": alone, "seconds": seconds}
        say_json(summary | {"absent_accuracy": absent, "devices": [asdict(row) for row in rows]})
        return
    say()
    headings = (
        "device",
        "budget",
        "widths",
        "images",
        "params",
        "ONNX",
        "latency",
        "accuracy",
        "alone",
        "absent",
    )
    mean = ("mean", *[""] * 6, f"{together:.1%}", f"{alone:.1%}", format_share(absent))
    say_table(headings, [*map(_cells, rows), mean], left=3)
    files = format_command(rows[-1].file, arguments.out / "samples")
    say(
        f"\nTook {seconds:.0f} s. Accuracy is on unseen images, weighted by the device's label mix."
        "\n'alone' is the same device, budget and number of steps without the federation."
        "\n'absent' is the accuracy on the classes that the device has no image of."
        "\nThe latecomer joined after the last round, and trained in none."
        "\n\nTry next:"
        f"\n  {_program()} predict {files}"
        f"\n  {_program()} profile"
        f"\n  {_program()} serve"
        "\nThe README goes on from there, with your own photos."
    )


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
        format_widths(row.widths),
        str(row.images),
        f"{row.parameters:,}",
        f"{row.file_bytes / 1024:.0f} KiB",
        f"{row.latency_ms:.3f} ms",
        f"{row.accuracy:.1%}",
        f"{row.alone:.1%}",
        format_share(row.absent_accuracy),
    )
