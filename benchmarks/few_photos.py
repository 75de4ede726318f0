"""The preset for photos: beside training alone, beside fine-tuning, and on other images."""

from collections import defaultdict
from statistics import fmean

import numpy as np
import torch

from benchmarks.measuring import print_table, scaled
from benchmarks.simulated import percent, print_tables
from fedfit_coordinator.methods import SharedState, server_half
from fedfit_core.methods.statistics import Scatter, solve_head
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_export.graph import read_features

SEEDS, FINE_TUNING_ROUNDS = scaled(((10, 11, 12), 5), ((10,), 3))
PENALTIES = (0.1, 1, 10)


def discriminant(features, labels, classes):
    counts = np.bincount(labels, minlength=classes).astype(float)
    means = np.eye(classes)[labels].T @ features / counts.clip(1)[:, None]
    rows, freedom = features - means[labels], len(labels) - np.count_nonzero(counts)
    scatter = Scatter.of_rows(rows, np.square(rows).sum(axis=0), freedom)
    weight, bias, _ = solve_head(counts, means, scatter, features.shape[1])
    with np.errstate(divide="ignore"):
        return weight, bias + np.log(counts)


def logistic(features, labels, classes, penalty):
    inputs, targets = torch.from_numpy(features), torch.from_numpy(labels)
    head = torch.nn.Linear(inputs.shape[1], classes)
    torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        total = torch.nn.functional.cross_entropy(head(inputs), targets, reduction="sum")
        (total := total + penalty / 2 * head.weight.square().sum()).backward()
        return total

    optimiser.step(loss)
    return head.weight.detach().numpy(), head.bias.detach().numpy()


def alone(experiment, run):
    """Each device's accuracy with a head fitted to its own photos, on the rung that it has."""
    spec, dataset = experiment.federation.to_spec(), experiment.fleet.dataset
    start, scores = SharedState(experiment.start.weights, {}, experiment.start.repairs), {}
    for member, result in zip(experiment.fleet.devices, run.devices, strict=True):
        arrays = server_half(spec).sliced(start, result.widths).arrays
        body = fold(Model(spec.blueprint_at(result.widths), arrays))
        training, test = (dataset.examples(rows) for rows in member.share)
        own = (read_features(body, training, 1), training.labels, len(spec.classes))
        heads = {f"logistic, penalty {one}": logistic(*own, one) for one in PENALTIES}
        features = read_features(body, test, 1)
        for name, (weight, bias) in (heads | {"discriminant": discriminant(*own)}).items():
            answers = (features @ weight.T + bias).argmax(axis=1)
            scores.setdefault(name, []).append(np.mean(answers == test.labels))
    return scores


def _print(title, runs_by_name, more_rows=()):
    tiers = list(next(iter(runs_by_name.values()))[0].tiers)
    picks = ["personal_accuracy", "absent_accuracy"]
    picks += [lambda run, name=name: run.tiers[name].generic_accuracy for name in tiers]
    rows = [[name, *(percent(runs, pick) for pick in picks)] for name, runs in runs_by_name.items()]
    headings = ["", "Own mix", "Absent classes", *(f"Shared: {name}" for name in tiers)]
    print_table(title, headings, [*rows, *([*row, *[""] * len(tiers)] for row in more_rows)])


def _beside_alone(simulate, scenario):
    runs, lone = [], defaultdict(list)
    for seed in SEEDS:
        runs.append(simulate(scenario, "head", seed))
        for name, scores in alone(simulate.plan(scenario, "head", seed), runs[-1]).items():
            lone[name] += scores
    rows = [[f"Alone: {name}", f"{100 * fmean(scores):.1f}", "0"] for name, scores in lone.items()]
    _print(f"{scenario}, seeds {SEEDS}", {"The preset": runs}, rows)


def flowers(simulate):
    _beside_alone(simulate, "few-flowers")


def leaves(simulate):
    _beside_alone(simulate, "few-leaves")


def fine_tuned_flowers(simulate):
    runs = {
        name: [simulate("few-flowers", "fine-tuned", seed, rounds=rounds) for seed in SEEDS]
        for name, rounds in (("The solved head", 1), ("Fine-tuned", FINE_TUNING_ROUNDS))
    }
    _print(f"few-flowers, seeds {SEEDS}, {FINE_TUNING_ROUNDS} rounds", runs)


def offices(simulate):
    runs = [simulate("offices-photos", "head", seed) for seed in SEEDS]
    row = [percent(runs, kind) for kind in ("personal_accuracy", "weighted_accuracy")]
    print_table(f"offices-photos, seeds {SEEDS}", ["Personal", "Weighted by images"], [row])


def unlike_imagenet(simulate):
    runs = {
        "The solved head": [simulate("unlike-photos", "fedfit", SEEDS[0], rounds=1)],
        "Fine-tuned": [simulate("unlike-photos", "fedfit", SEEDS[0])],
    }
    _print(f"unlike-photos, seed {SEEDS[0]}", runs)


print_tables(__doc__, flowers, leaves, fine_tuned_flowers, offices, unlike_imagenet)
