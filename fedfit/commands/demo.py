from __future__ import annotations

import shutil
import sys
import sysconfig
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from fedfit.commands._command import ReportingCommand
from fedfit.terminal import format_command, format_share, note, say, say_table
from fedfit_core.support.extras import require_extra

if TYPE_CHECKING:
    from fedfit.demo.federation import Row
    from fedfit.demo.photos import PhotoRow


class Demo(ReportingCommand):
    out: Path = Field(Path("fedfit-demo"), description="A folder for the models")
    rounds: PositiveInt = Field(20, description="Of training")
    seed: int = Field(10, ge=0, lt=2**31, description="It deals out the images")
    keep_open: bool = Field(False, description="Leave the dashboard up until Ctrl-C")

    def run(self) -> None:
        from fedfit.demo.federation import running_demo

        require_extra("coordinator", "fedfit demo")
        began = time.monotonic()
        with running_demo(self.out, self.rounds, self.seed, watched=self.keep_open) as found:
            rows, photos, url = found
            summary = {
                "personal_accuracy": fmean(row.accuracy for row in rows),
                "alone_accuracy": fmean(row.alone for row in rows),
                "seconds": time.monotonic() - began,
                "absent_accuracy": _mean(row.absent_accuracy for row in rows),
                "absent_alone_accuracy": _mean(row.absent_alone for row in rows),
            }
            self.report(
                summary | {"devices": rows, "photos": photos},
                lambda _: _show(summary, rows, photos, self.out),
            )
            if self.keep_open:
                sys.stdout.flush()
                with suppress(KeyboardInterrupt):
                    note(f"\nThe dashboard stays at {url} until Ctrl-C.")
                    while True:
                        time.sleep(1)


def _show(
    summary: dict[str, float | None], rows: list[Row], photos: list[PhotoRow] | None, out: Path
) -> None:
    say("\nPruned CNNs, trained together from nothing on Fashion-MNIST\n")
    headings = ("device", "budget", "images", "parameters", "file", "latency", "accuracy", "alone")
    say_table(headings, list(map(_cells, rows)), left=2)
    say(
        "\nThe latecomer joined after the last round, and trained in none.\n\nDid federating pay?\n"
    )
    gains = [
        ("its own mix of classes", summary["personal_accuracy"], summary["alone_accuracy"]),
        ("classes that it never saw", summary["absent_accuracy"], summary["absent_alone_accuracy"]),
    ]
    say_table(
        ("a device's accuracy on", "federated", "alone"),
        [(name, *map(format_share, shares)) for name, *shares in gains],
    )
    files = format_command(rows[-1].file, out / "samples")
    say("\nThat is on unseen images. Alone, each device took as many steps within the same budget.")
    _show_photos(photos)
    say(
        f"\nThe demo took {summary['seconds']:.0f} s."
        "\n\nTry next:"
        f"\n  {_program()} predict {files}"
        f"\n  {_program()} profile"
        f"\n  {_program()} serve"
        "\nThe README goes on from there, with your own photos."
    )


def _show_photos(rows: list[PhotoRow] | None) -> None:
    if rows is None:
        say("\nThe part on real photos was left out, as it needs two networks from Hugging Face.")
        return
    say("\nPre-trained networks on five kinds of flower, of which each device has three\n")
    cells = (
        (
            row.device,
            row.model,
            f"{row.parameters:,}",
            f"{row.latency_ms:.1f} ms",
            f"{row.accuracy:.0%}",
            f"{row.alone:.0%}",
        )
        for row in rows
    )
    say_table(("device", "model", "parameters", "latency", "accuracy", "alone"), cells, left=2)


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
