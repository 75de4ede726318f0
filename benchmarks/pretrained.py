"""ResNet-18 on the four offices: what pruning costs, and which batch-norm policy is better."""

from benchmarks.measuring import print_table, scaled
from benchmarks.simulated import percent, print_tables

SEEDS = scaled((10, 11, 12), (11,))


def pruning(simulate):
    rows = []
    for name in ("fedfit", "unpruned", "local"):
        runs = [simulate("offices-pretrained", name, seed) for seed in SEEDS]
        parts = [*([run] for run in runs), runs]
        rows.append([name, *(percent(part, "weighted_accuracy") for part in parts)])
    print_table("Personal accuracy, weighted by images", ["", *SEEDS, "Mean"], rows)


def batch_norm(simulate):
    rows = []
    for policy, name in (("fixed", "fedfit"), ("shared", "shared-statistics")):
        run = simulate("offices-pretrained", name, 11)
        generic = [f"{100 * tier.generic_accuracy:.1f}" for tier in run.tiers.values()]
        rows.append([policy, percent([run], "weighted_accuracy"), *generic])
    print_table("Batch norm, seed 11", ["", "Personal", "Generic: full", "half", "quarter"], rows)


def latecomer(simulate):
    tiers = simulate("offices-latecomer", "fedfit", 10).tiers
    row = [f"{100 * tier.latecomer_accuracy:.1f}" for tier in tiers.values()]
    print_table("The webcam as a latecomer, seed 10", list(tiers), [row])


print_tables(__doc__, pruning, batch_norm, latecomer)
