"""The default method beside every rival, part by part, and on the papers' own protocols."""

from functools import partial
from itertools import pairwise
from statistics import fmean

import numpy as np

from benchmarks.measuring import interleaved, print_table, save_plot, scaled
from benchmarks.simulated import percent, print_tables, traffic
from edge_sdk.methods.fedfit import smaller_sizes
from edge_sdk.personal.scoring import score
from fedfit_core.model.blueprint import initial_model
from fedfit_core.model.slicing import nested_sizes, slice_model
from fedfit_export import Predictor
from fedfit_export.graph import export_onnx
from fedfit_export.metadata import Provenance

SEEDS = scaled((10, 11, 12), (10,))
KINDS = ("personal_accuracy", "absent_accuracy", "latecomer_accuracy", "generic_accuracy")
HEADINGS = ["Personal", "Absent classes", "Latecomers", "Generic"]
PUBLISHED = ("attending", "spafl", "fedmap", "subfedavg", "lgmix")
BASELINES = ("heterofl", "heterofl-unmasked", "feddrop", "fedavg", "local", "fedavg-full")
FINE_TUNED = {"fine_tuning_epochs": 3}
EXACT = {"download_bits": 32, "upload_bits": 32}
PARTS = {
    "Orthogonal steps": {"filter_rate": 0},
    "Smaller sizes": {"smaller_sizes": False},
    "Distillation": {"distillation": 0},
    "Class prior": {"class_prior": False},
    "Label smoothing": {"label_smoothing": 0},
    "Server momentum": {"server_momentum": 0},
    "Damping of rare channels": {"rare_channel_floor": 1},
    "Plateau": {"schedule": "cosine"},
}
PARTS_ROUNDS = 20
PROTOCOL_ROUNDS = {"shards-cifar10": 100, "shards-mnist": 100, "skewed-fashion": 25}


def _runs(simulate, method, settings=None, ending=None):
    return [simulate("mixed-fleet", method, seed, settings, ending) for seed in SEEDS]


def rivals(simulate):
    """In each column a rival gets the better of its two endings, and we never fine-tune."""
    ours = _runs(simulate, "fedfit")
    endings = {"fedfit": [ours]}
    for method in scaled((*PUBLISHED, *BASELINES), ["fedavg-full"]):
        endings[method] = [_runs(simulate, method, None, one) for one in (None, FINE_TUNED)]
    tiers = [lambda run, name=name: run.tiers[name].personal_accuracy for name in ours[0].tiers]

    def best(method, pick):
        figures = [percent(runs, pick) for runs in endings[method]]
        return max(figures, key=lambda figure: 0 if figure == "-" else float(figure))

    rows = [[method, *(best(method, pick) for pick in (*KINDS, *tiers))] for method in endings]
    rows.append(["Guess", percent(ours, "guess_accuracy"), *[""] * (3 + len(tiers))])
    print_table(f"mixed-fleet, seeds {SEEDS}", ["Method", *HEADINGS, *ours[0].tiers], rows)


def compression(simulate):
    dense = fmean(map(traffic, _runs(simulate, "fedavg-full")))
    rows = []
    for label, settings in (("Float32", EXACT), ("The default", None)):
        runs = _runs(simulate, "fedfit", settings)
        moved = fmean(map(traffic, runs))
        accuracies = [percent(runs, kind) for kind in KINDS]
        rows.append([label, f"{moved / 2**20:.0f}", f"{dense / moved:.1f}", *accuracies])
    headings = ["", "MiB both ways", "Times fewer than FedAvg", *HEADINGS]
    print_table(f"Dense float32 FedAvg moves {dense / 2**20:,.0f} MiB", headings, rows)


def parts(simulate):
    short_run = partial(simulate, "mixed-fleet", "fedfit", SEEDS[0], rounds=PARTS_ROUNDS)
    runs = {"Nothing": short_run()} | {
        part: short_run(PARTS[part]) for part in scaled(PARTS, ["Plateau"])
    }
    runs["Personal head"] = short_run(ending={"personal_head": False})
    rows = [[part, *(percent([run], kind) for kind in KINDS)] for part, run in runs.items()]
    print_table(f"Seed {SEEDS[0]}, {PARTS_ROUNDS} rounds", ["Left out", *HEADINGS], rows)


def widths(simulate):
    """Between each two sizes that steps are drawn from, the middle one of those that none is."""
    finals = [simulate.final_model("mixed-fleet", "fedfit", seed, EXACT) for seed in SEEDS]
    spec = finals[0].spec
    provenance = Provenance(classes=spec.classes, federation="", version=0, trained=True)

    def accuracy(size):
        files = [export_onnx(slice_model(one.model, size), provenance) for one in finals]
        return f"{100 * fmean(score(file, finals[0].test, 1).accuracy for file in files):.1f}"

    trained = [spec.ladder[0], *smaller_sizes(spec, spec.ladder[0])]
    known, rows = {str(size): accuracy(size) for size in trained}, []
    for larger, smaller in pairwise(trained):
        if between := nested_sizes(spec.layout, larger, smaller)[1:-1]:
            size = between[len(between) // 2]
            name = "-".join(map(str, size.values()))
            rows.append([name, known[str(smaller)], accuracy(size), known[str(larger)]])
    print_table(
        "Generic accuracy", ["Never trained", "Next smaller", "Itself", "Next larger"], rows
    )


def protocols(simulate):
    rows = []
    for scenario, rounds in PROTOCOL_ROUNDS.items():
        run = simulate(scenario, "fedfit", SEEDS[0], rounds=rounds)
        kinds = ("personal_accuracy", "weighted_accuracy", "guess_accuracy")
        rows.append([scenario, run.rounds, *(f"{100 * getattr(run, k):.2f}" for k in kinds)])
    print_table(f"Seed {SEEDS[0]}", ["Scenario", "Rounds", "Personal", "Weighted", "Guess"], rows)


def small_fleet(simulate):
    rows = []
    for method in ("fedfit", "local"):
        runs = [simulate("small-fleet", method, seed, with_curve=True) for seed in SEEDS]
        points = zip(*(run.curve for run in runs), strict=True)
        rows.append([method, *(percent(point, "personal_accuracy") for point in points)])
    title = f"Personal accuracy; the guess is {percent(runs, 'guess_accuracy')}"
    print_table(title, ["After round", *(point.round for point in runs[0].curve)], rows)


def engines(simulate):
    rows = []
    for engine in ("onnx", "torch"):
        runs = [simulate("mixed-fleet", "fedfit", seed, engine=engine) for seed in SEEDS]
        each = ", ".join(percent([run], "personal_accuracy") for run in runs)
        rows.append([engine, *(percent(runs, kind) for kind in KINDS), each])
    print_table(f"mixed-fleet, seeds {SEEDS}", ["Engine", *HEADINGS, "Personal, by seed"], rows)


def sizes(simulate):
    """Draws docs/accuracy-latency.png. Run it on a quiet machine."""
    runs = _runs(simulate, "fedfit")
    spec = simulate.plan("mixed-fleet", "fedfit", SEEDS[0]).federation.to_spec()
    tiers, predictions = list(runs[0].tiers), {}
    for tier in tiers:
        widths = next(one.widths for one in runs[0].devices if one.tier == tier)
        model = initial_model(spec.blueprint_at(widths), 0)
        predictor = Predictor(export_onnx(model, Provenance(classes=spec.classes)))
        predictions[tier] = partial(predictor.predict, np.zeros(spec.blueprint.image.shape, "u1"))
    times = [1000 * one for one in interleaved(predictions, turns=30, repeats=100).values()]
    lines = {
        label: (times, [100 * fmean(getattr(run.tiers[t], kind) for run in runs) for t in tiers])
        for label, kind in (("Personal model", KINDS[0]), ("Shared model", KINDS[3]))
    }
    rows = zip(tiers, times, *(figures for _, figures in lines.values()), strict=True)
    rows = [[tier, f"{ms:.3f}", f"{own:.1f}", f"{shared:.1f}"] for tier, ms, own, shared in rows]
    rows.append(["All", "", percent(runs, KINDS[0]), percent(runs, KINDS[3])])
    print_table(f"mixed-fleet, seeds {SEEDS}", ["Size", "ms", "Personal", "Generic"], rows)
    print("Absent classes and latecomers:", *(percent(runs, kind) for kind in KINDS[1:3]))
    save_plot("accuracy-latency", "One prediction, ms", lines, names=tiers)


if __name__ == "__main__":
    print_tables(
        __doc__, sizes, engines, rivals, compression, parts, widths, protocols, small_fleet
    )
