"""Runs as tables."""

from collections.abc import Sequence

from fedfit.simulation.results import Figures, RunResult
from fedfit.terminal import format_bytes, say, say_table

_HEADINGS = (
    "Personal",
    "Absent\nclasses",
    "Worst\ntenth",
    "Late-\ncomers",
    "Generic",
    "MACs",
    "Down",
    "Up",
    "CPU s",
)


def show(runs: Sequence[RunResult]) -> None:
    for run in runs:
        if len(run.tiers) > 1:
            say_table((run.name, *_HEADINGS), [(n, *_cells(tier)) for n, tier in run.tiers.items()])
            say()
    headings = ["Method", *_HEADINGS, "Simulated\ntime"]
    rows = [[run.name, *_cells(run), _duration(run.simulated_seconds)] for run in runs]
    if target := runs[0].target_accuracy:
        headings.append(f"Time to\n{100 * target:g}%")
        for row, run in zip(rows, runs, strict=True):
            row.append(
                "never" if run.seconds_to_target is None else _duration(run.seconds_to_target)
            )
    say_table(headings, rows)
    say(
        f"\nAfter {runs[0].rounds} rounds, with seed {runs[0].seed}. "
        f"Guessing each device's commonest class scores {_percent(runs[0].guess_accuracy)}."
    )


def _cells(figures: Figures) -> list[str]:
    shares = (
        figures.personal_accuracy,
        figures.absent_accuracy,
        figures.worst_tenth_accuracy,
        figures.latecomer_accuracy,
        figures.generic_accuracy,
        figures.macs_share,
    )
    usage = figures.usage
    traffic = map(format_bytes, (usage.download_bytes, usage.upload_bytes))
    return [*map(_percent, shares), *traffic, f"{usage.cpu_seconds:,.0f}"]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 36_000 else f"{seconds / 3600:,.0f} h"
