"""Set each published method beside its paper's claim. About two hours on two cores."""

from statistics import fmean

from benchmarks.measuring import print_table
from benchmarks.simulated import percent, print_tables, traffic
from fedfit_core.model.blueprint import layout_of
from fedfit_core.model.builtin import builtin_blueprint

SEEDS = (10,)
WITH_HEAD = {"personal_head": True}
WITHOUT_HEAD = {"personal_head": False}


def subfedavg(simulate):
    rows = []
    for scenario in ("shards-cifar10", "shards-mnist"):
        own, alone = (simulate(scenario, method, 10) for method in ("subfedavg", "local"))
        with_head = simulate(scenario, "subfedavg", 10, ending=WITH_HEAD)
        accuracies = [percent([run], "personal_accuracy") for run in (own, with_head, alone)]
        rows.append([scenario, *accuracies, percent([own], "guess_accuracy")])
    headings = ["Scenario", "subfedavg", "with the personal head", "local", "Guess"]
    print_table("Sub-FedAvg, seed 10", headings, rows)


def spafl(simulate):
    full = layout_of(builtin_blueprint("lenet5-caffe", classes=10, image_size=32, channels=3))

    def density(run):
        """As the paper counts it: a living unit keeps its whole row."""
        weights = [spec for spec in full.tensors.values() if spec.role == "weight"]
        return fmean(
            sum(spec.shape(one.widths)[0] * _row(spec, full) for spec in weights)
            / full.parameters()
            for one in run.devices
        )

    rows = []
    for label, method, settings, ending in (
        ("spafl", "spafl", None, None),
        ("spafl, alpha 0.0025", "spafl", {"alpha": 0.0025}, None),
        ("the same, with the personal head", "spafl", {"alpha": 0.0025}, WITH_HEAD),
        ("local", "local", None, None),
        ("fedavg", "fedavg", None, None),
    ):
        run = simulate("skewed-cifar10", method, 10, settings, ending)
        figures = [
            percent([run], pick) for pick in ("personal_accuracy", density, "parameter_share")
        ]
        rows.append([label, *figures, f"{traffic(run) / 2**20:,.1f}"])
    rows.append(["Guess", percent([run], "guess_accuracy"), "", "", ""])
    print_table("SpaFL, seed 10", ["Method", "Personal", "Density", "Parameters", "MiB"], rows)


def _row(spec, layout):
    _, inputs, *kernel = spec.shape(layout.widths)
    return inputs * (kernel[0] * kernel[1] if kernel else 1)


def attending(simulate):
    rows = []
    for method in ("attending", "attending-by-index", "feddrop"):
        plain, with_head = (
            [simulate("five-tiers", method, seed, ending=ending) for seed in SEEDS]
            for ending in (None, WITH_HEAD)
        )
        personal = [percent(runs, "personal_accuracy") for runs in (plain, with_head)]
        smallest = percent(plain, lambda run: run.tiers["70% pruned"].personal_accuracy)
        rows.append([method, *personal, smallest, percent(plain, "generic_accuracy")])
    rows.append(["Guess", percent(plain, "guess_accuracy"), "", "", ""])
    headings = ["Method", "Personal", "with the head", "Smallest tier", "Generic"]
    print_table(f"ATTENDING, seeds {SEEDS}", headings, rows)
    print(f"\nMean parameters: {percent(plain, 'parameter_share')}% of the full model's")


def fedmap(simulate):
    runs = {
        method: [simulate("unseen-sizes", method, seed) for seed in SEEDS]
        for method in ("fedmap", "heterofl")
    }
    sizes = list(runs["heterofl"][0].tiers)
    rows = [
        [
            method,
            *(percent(runs[method], lambda r, s=s: r.tiers[s].generic_accuracy) for s in sizes),
        ]
        for method in ("fedmap", "heterofl")
    ]
    print_table(f"FedMAP: generic accuracy by size, seeds {SEEDS}", ["Method", *sizes], rows)

    def latecomers(sizes):
        return lambda run: fmean(run.tiers[size].latecomer_accuracy for size in sizes)

    def against_heterofl(method, cost):
        ratio = sum(map(cost, runs[method])) / sum(map(cost, runs["heterofl"]))
        return f"{ratio:.2f}"

    picks = ("personal_accuracy", latecomers(sizes[::2]), latecomers(sizes[1::2]))
    rows = [
        [
            method,
            *(percent(own, pick) for pick in picks),
            against_heterofl(method, lambda run: run.usage.training_seconds),
            against_heterofl(method, lambda run: run.usage.download_bytes),
        ]
        for method, own in runs.items()
    ]
    rows.append(["Guess", percent(runs["heterofl"], "guess_accuracy"), "", "", "", ""])
    headings = [
        "Method",
        "Personal",
        "Latecomers, trained sizes",
        "unseen sizes",
        "MACs",
        "Download",
    ]
    print_table("FedMAP: accuracy, and cost against HeteroFL", headings, rows)


def lgmix(simulate):
    rows = []
    for method in ("lgmix", "fedavg", "lambda-0.25", "lambda-0.5", "lambda-0.75", "local"):
        plain, with_head = (
            [simulate("offices", method, seed, ending=ending) for seed in SEEDS]
            for ending in (WITHOUT_HEAD, None)
        )
        picks = ("personal_accuracy", "weighted_accuracy")
        rows.append(
            [method, *(percent(runs, pick) for runs in (plain, with_head) for pick in picks)]
        )
    rows.append(["Guess", percent(plain, "guess_accuracy"), "", "", ""])
    headings = ["Method", "Personal", "weighted", "With the head", "weighted"]
    print_table(f"LG-Mix, seeds {SEEDS}", headings, rows)


if __name__ == "__main__":
    print_tables(__doc__, subfedavg, spafl, attending, fedmap, lgmix)
