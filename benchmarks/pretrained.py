"""ResNet-18 on the four offices: what pruning costs, and what each choice is worth."""

from simulated import percent, print_table, simulation_flags, simulator

SEEDS = (10, 11, 12)


def row(label, runs):
    tiers = [percent(runs, lambda r, n=n: r.tiers[n].personal_accuracy) for n in runs[0].tiers]
    accuracies = [percent(runs, f"{kind}_accuracy") for kind in ("weighted", "generic")]
    return [label, *accuracies, *tiers, f"{runs[0].usage.upload_bytes / 2**20:,.1f}"]


with simulator(simulation_flags(__doc__).parse_args()) as simulate:
    headings = ["", "Personal, weighted", "Generic", "Full", "Half", "Quarter", "MiB up"]
    for variants, seeds in (
        (("fedfit", "unpruned", "local"), SEEDS),
        (("fedfit", "shared-statistics", "uncalibrated", "frozen-body"), SEEDS[:1]),
    ):
        rows = [
            row(name, [simulate("offices-pretrained", name, seed) for seed in seeds])
            for name in variants
        ]
        print_table(f"Seeds {seeds}", headings, rows)
    runs = [simulate("offices-latecomer", "fedfit", seed) for seed in SEEDS]
    late = [percent(runs, lambda r, n=n: r.tiers[n].latecomer_accuracy) for n in runs[0].tiers]
    print_table(f"The webcam as a latecomer, seeds {SEEDS}", list(runs[0].tiers), [late])
