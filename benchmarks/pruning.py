"""What personal pruning with repair and int8 are worth, on Fashion-MNIST.

Four devices train the built-in CNN. Six latecomers, each with 200 images and a label mix of its
own, then cut it to sizes between and below the rungs. Accuracy is on the demo's test images,
weighted by each latecomer's mix. Run: python -m benchmarks.pruning
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

from collections import defaultdict

import numpy as np

from benchmarks.measuring import scaled
from edge_sdk.data.examples import LocalSamples
from edge_sdk.learning.fit import FitConfig
from edge_sdk.methods import device_half
from edge_sdk.personal.head import HeadRecipe, with_personal_head
from edge_sdk.personal.personalise import personalise
from edge_sdk.personal.plan import PersonalRequest, Served, ServingLimits, ServingPlan, Size
from edge_sdk.personal.pruning import prune_with_repair
from edge_sdk.personal.scoring import answers
from edge_sdk.resources import read_profile
from edge_sdk.worker.link import Link
from fedfit.demo.dataset import CLASSES, IMAGE_SIZE, share_out
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.store.records import Update
from fedfit_core.creation import NewFederation
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import ModelFacts, Task, UpdateReport
from fedfit_core.model.folding import fold
from fedfit_core.model.slicing import is_inside, slice_model, widths_for_macs
from fedfit_export import Predictor
from fedfit_export.graph import export_onnx
from fedfit_export.int8 import export_int8
from fedfit_export.metadata import Provenance

SEEDS, ROUNDS, LATECOMERS = scaled(((10, 11, 12), 20, 6), ((10,), 1, 1))
FLEET = (0, 1, 2, 4)
FRACTIONS = (1 / 3, 1 / 12, 1 / 48, 1 / 96)
FEATURES = read_profile().cpu_features


def federate(spec, shares):
    server, device = server_half(spec), device_half(spec)
    state = server.initial_state()
    for number in range(1, ROUNDS + 1):
        updates = []
        for rung, share in zip(FLEET, shares, strict=True):
            task = Task(
                id=0, round=number, last_round=ROUNDS, rung=rung, seed=number, seconds_left=0
            )
            offer, steps = (
                server.offer(state, spec.ladder[rung], None, np.random.default_rng(0)),
                20,
            )
            outcome = device.train(FitConfig(task, offer, None, share.training, steps, Link()))
            report = UpdateReport(images=len(share.training), steps=steps, loss=0, seconds=0)
            updates.append(Update(outcome.update, report))
        state = server.aggregate(state, updates)
    return state


def files_for(spec, state, images, widths):
    device, provenance = device_half(spec), Provenance(classes=spec.classes)
    above = [rung for rung in spec.ladder if is_inside(widths, rung)][-1]
    served = server_half(spec).serve(state, above)
    source, training = device.model_from(served), images.training
    cuts = {
        "Uncut": fold(source),
        "Plain slice": fold(slice_model(source, widths)),
        "Repaired": prune_with_repair(fold(source), widths, training, 1),
    }
    recipe = HeadRecipe(training, device.logit_offset(training), np.zeros(len(training), bool))
    models = {name: with_personal_head(cut, recipe, 1)[0] for name, cut in cuts.items()}
    files = {name: export_onnx(model, provenance) for name, model in models.items()}
    plan = ServingPlan(limits=ServingLimits(threads=1, rung=0), float32=Size(widths=widths))
    download = wire.encode(served, ModelFacts(version=1, trained=True))
    request = PersonalRequest(spec, Served(download), None, images, plan, None)
    files["The SDK's choice"] = personalise(request).replacement
    files["Uncut, int8"] = export_int8(
        models["Uncut"], provenance, training, cpu_features=FEATURES, threads=1
    )
    return files


scores = defaultdict(lambda: defaultdict(list))
unseen = defaultdict(list)
for seed in SEEDS:
    request = NewFederation(name="p", classes=CLASSES, image_size=IMAGE_SIZE, channels=1, seed=seed)
    spec = request.to_spec()
    shares, test = share_out([600] * len(FLEET) + [200] * LATECOMERS, seed)
    state = federate(spec, shares[: len(FLEET)])
    for share in shares[len(FLEET) :]:
        images = LocalSamples(share.training[25:], share.training[:25])
        for fraction in FRACTIONS:
            widths = widths_for_macs(spec.layout, fraction * spec.layout.macs())
            for name, file in files_for(spec, state, images, widths).items():
                right = answers(Predictor(file), test) == test.labels
                by_class = np.bincount(test.labels, right) / np.bincount(test.labels)
                scores[fraction][name].append(100 * share.mix @ by_class)
                if fraction == FRACTIONS[0]:
                    unseen[name].extend(100 * np.delete(by_class, share.training.labels))

names = list(scores[FRACTIONS[0]])
print(f"| MACs | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
for fraction, row in scores.items():
    print(f"| 1/{1 / fraction:.0f} | {' | '.join(f'{np.mean(row[n]):.1f}' for n in names)} |")
print(f"| 1/3, unseen classes | {' | '.join(f'{np.mean(unseen[n]):.1f}' for n in names)} |")
