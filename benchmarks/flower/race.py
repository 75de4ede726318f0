"""Wall time to the accuracy that Flower's FedAvg ends at, with four clients of unequal speed.

python -m benchmarks.flower.race FLOWER_PYTHON --data DIR. That Python needs fedfit[train] too.
"""

import argparse
import pickle
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.flower.processes import Processes
from benchmarks.flower.servers import flower_times, start_coordinator, start_flower
from benchmarks.measuring import print_table, save_plot, scaled
from benchmarks.simulated import scenario_named
from edge_sdk.methods import device_half
from edge_sdk.personal.scoring import score
from fedfit.simulation.experiment import plan_experiment
from fedfit.simulation.fleet import build_fleet
from fedfit_core.model.blueprint import Model, initial_model
from fedfit_core.model.slicing import slice_model
from fedfit_export.graph import export_onnx
from fedfit_export.metadata import Provenance

CPU_SHARES = scaled((0.8, 0.4, 0.2, 0.1), (0.9,) * 4)
OWN_ROUNDS, DEADLINE_SECONDS = scaled((12, 10), (1, 300))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("flower_python")
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--seed", type=int, default=10)
parser.add_argument("--models", nargs="+", default=["full", "smallest"], help="for Flower")
flags = parser.parse_args()
fleet = build_fleet(scenario_named("four-clients", seed=flags.seed), flags.data)
shares = [fleet.dataset.examples(member.share.training) for member in fleet.devices]


def accuracy(file):
    return score(file, fleet.dataset.examples(fleet.dataset.test), threads=1).accuracy


def flower(processes, folder, variant, rung, rounds):
    """The seconds since the clients were started, and the ONNX file, after each round."""
    spec = plan_experiment(fleet, variant, {}).federation.to_spec()
    start = slice_model(initial_model(spec.blueprint, spec.seed), spec.ladder[rung])
    _, client = start_flower(
        processes, folder, flags.flower_python, start.weights, rounds, keeps_models=True
    )
    began = time.time()
    for index, (examples, share) in enumerate(zip(shares, CPU_SHARES, strict=True)):
        own = examples.of(examples.pixels(), examples.labels)
        job = folder / f"{index}.pickle"
        job.write_bytes(pickle.dumps((device_half(spec), spec.ladder[rung], own, 1000 * index)))
        processes.start(*client, job, cpu_share=share)
    processes.wait_until(lambda: len(flower_times(folder)) > rounds)
    time.sleep(1)
    provenance = Provenance(classes=spec.classes, federation="flower", version=0, trained=True)
    curve = []
    for number, moment in enumerate(flower_times(folder)):
        weights = dict(
            zip(start.weights, np.load(folder / f"round-{number}.npz").values(), strict=True)
        )
        curve.append((moment - began, export_onnx(Model(start.blueprint, weights), provenance)))
    return curve


def fedfit(processes, folder, rounds):
    """Devices size themselves to the deadline. A version is scored at its largest trained size."""
    _, url, admin = start_coordinator(processes, folder)
    policy = {"rounds": rounds, "deadline_seconds": DEADLINE_SECONDS, "seed": flags.seed}
    created = admin.create(
        "race",
        classes=fleet.dataset.classes,
        image_size=fleet.dataset.pixels.shape[1],
        settings=fleet.scenario.settings,
        **policy,
    )
    began, files = time.time(), {}
    for index, (examples, share) in enumerate(zip(shares, CPU_SHARES, strict=True)):
        np.savez(data := folder / f"{index}.npz", x=examples.pixels(), y=examples.labels)
        join = (sys.executable, "-m", "fedfit", "join", url, "--data", data, "--threads", 1)
        state = ("--state", folder / f"state-{index}")
        processes.start(*join, *state, cpu_share=share, FEDFIT_JOIN_TOKEN=created.join_token)

    def has_all_versions():
        for version in admin.versions("race", limit=4):
            if version.created_at not in files:
                path = admin.download("race", folder / "model.onnx", version=version.number)
                files[version.created_at] = path.read_bytes()
        return len(files) > rounds

    processes.wait_until(has_all_versions, pause=2)
    return [(moment - began, file) for moment, file in sorted(files.items())]


def run(side, *arguments):
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        files = side(processes, Path(folder), *arguments)[1:]
    curve = [(seconds, accuracy(file)) for seconds, file in files]
    print(side.__name__, *(f"{s:.0f}s:{100 * a:.1f}" for s, a in curve), file=sys.stderr)
    return curve


def first_reaching(curve, target):
    return next((seconds for seconds, reached in curve if reached >= target), np.inf)


rounds = fleet.scenario.rounds
ours, rows = run(fedfit, OWN_ROUNDS), []
curves = {"fedfit": ours}
for label, rung, own_rounds in (("full", 0, rounds), ("smallest", -1, 3 * rounds)):
    if label not in flags.models:
        continue
    theirs = curves[f"Flower, {label} model"] = run(flower, f"flower-{label}", rung, own_rounds)
    target = theirs[-1][1]
    slow, quick = first_reaching(theirs, target), first_reaching(ours, target)
    figures = [f"{100 * target:.1f}", f"{slow:.0f}", f"{quick:.0f}", f"{slow / quick:.1f}x"]
    rows.append([label, own_rounds, *figures])
headings = ["Flower's model", "Rounds", "Ends at", "Flower, s", "fedfit, s", "Sooner"]
print_table(f"fedfit ends at {100 * ours[-1][1]:.1f} after {ours[-1][0]:.0f} s", headings, rows)
lines = {name: tuple((np.array(curve) * (1, 100)).T) for name, curve in curves.items()}
save_plot("time-to-accuracy", "Seconds since the devices started", lines)
