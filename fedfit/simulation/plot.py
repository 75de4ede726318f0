"""Runs as a plot: accuracy against time, against traffic, and by tier."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedfit.simulation.results import RunResult


def draw(runs: Sequence[RunResult], title: str) -> bytes:
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    by_time, by_bytes, by_tier = figure.subplots(1, 3, sharey=True)
    for index, run in enumerate(runs):
        style = {"color": f"C{index % 10}", "marker": "osD^"[index // 10 % 4], "markersize": 4}
        accuracies = [point.personal_accuracy for point in run.curve]
        seconds = [point.simulated_seconds for point in run.curve]
        by_time.plot(seconds, accuracies, label=run.name)[0].set(**style)
        by_bytes.plot([point.bytes / 2**20 for point in run.curve], accuracies)[0].set(**style)
        for place, tier in enumerate(run.tiers.values()):
            x = place + 0.6 * ((index + 0.5) / len(runs) - 0.5)
            for accuracy, fill in (
                (tier.personal_accuracy, "full"),
                (tier.latecomer_accuracy, "none"),
            ):
                if accuracy is not None:
                    by_tier.plot(x, accuracy, fillstyle=fill)[0].set(**style | {"markersize": 7})
    by_time.set(xlabel="Simulated seconds", ylabel="Personal accuracy")
    by_bytes.set(xlabel="MiB down and up", xscale="log" if runs[0].curve else "linear")
    by_tier.set(xlabel="Tier (hollow: latecomers)")
    by_tier.set_xticks(range(len(runs[0].tiers)), list(runs[0].tiers), parse_math=False)
    for axes in (by_time, by_bytes, by_tier):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        if target := runs[0].target_accuracy:
            axes.axhline(target, color="grey", linestyle=":")
    figure.legend(loc="outside right upper")
    figure.suptitle(title, parse_math=False)
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", dpi=120)
    return encoded.getvalue()
