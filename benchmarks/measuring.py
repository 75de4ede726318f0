"""How much a benchmark does, how it times rivals, and how it prints its figures."""

import os
import statistics
import time
from pathlib import Path

SMOKE = bool(os.environ.get("BENCHMARK_SMOKE"))
"""The tests set this. It shows that a benchmark still runs, and its figures mean nothing."""


def scaled(full, smoke):
    return smoke if SMOKE else full


def interleaved(runs, turns, repeats=1):
    """The median seconds of one call of each. In turns, so that a slow spell falls on all."""
    seconds = {name: [] for name in runs}
    for run in runs.values():
        run()
    for _ in range(scaled(turns, 1)):
        for name, run in runs.items():
            began = time.perf_counter()
            for _ in range(repeats):
                run()
            seconds[name].append((time.perf_counter() - began) / repeats)
    return {name: statistics.median(values) for name, values in seconds.items()}


def print_table(title, headings, rows):
    print(f"\n{title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def save_plot(name, across, lines, names=()):
    """Accuracy against something, into the docs. `names` label the points of each line."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        axes.plot(*points, "o-", label=label, markersize=4)
        for text, *place in zip(names, *points, strict=False):
            axes.annotate(text, place, (0, -13), textcoords="offset points", ha="center", size=8)
    axes.set(xlabel=across, ylabel="Accuracy on CIFAR-10, %")
    axes.margins(y=0.12), axes.set_xlim(0), axes.grid(alpha=0.3), axes.legend(loc="lower right")
    figure.savefig(Path("" if SMOKE else "docs", f"{name}.png"), dpi=110)
