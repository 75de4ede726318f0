"""The photos preset in its second month: a new class, unknown inputs, and corrections.

Real devices hold the photos of `few-flowers`. Each run begins without one of the classes.
"""

import argparse
import shutil
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import coordinator_and_folder
from benchmarks.measuring import interleaved, print_table, scaled
from edge_sdk import Budget, Device, Predictor
from fedfit_export.editor import GraphEditor
from fedfit_export.inputs import ImageModality

SHARES = scaled((1, 1, 1 / 2, 1 / 2, 1 / 4), (1, 1))
SIDE, TEST_PHOTOS, CALIBRATION_PHOTOS = scaled((192, 60, 20), (32, 6, 4))
TEACHING_PHOTOS, CORRECTIONS, PATIENCE_SECONDS = 10, scaled(10, 1), 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder for each class")
parser.add_argument("others", type=Path, help="photos of none of those classes")
parser.add_argument("--first-seed", type=int, default=10)
parser.add_argument("--runs", type=int, default=scaled(5, 1))
flags = parser.parse_args()
figures = defaultdict(lambda: defaultdict(list))


def decoded(files):
    return [ImageModality((SIDE, SIDE, 3)).decode(file) for file in files]


def copy(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, folder)


def calibration_error(confidences, is_right):
    bins = np.minimum(10 * confidences, 9).astype(int)
    return np.abs(np.bincount(bins, confidences - is_right)).sum() / len(bins)


def share_right(device, pairs):
    return np.mean([device.predict(photo).label == name for photo, name in pairs])


def share_flagged(device, photos):
    return np.mean([device.predict(photo).familiar is False for photo in photos])


class Run:
    def __init__(self, coordinator, folder, seed, stack):
        self.admin, self.name, rng = coordinator.admin, f"run{seed}", np.random.default_rng(seed)
        self.names = sorted(path.name for path in flags.photos.iterdir() if path.is_dir())
        self.new, self.teacher = self.names[seed % len(self.names)], 2 * seed % len(SHARES)
        self.left = {
            n: list(rng.permutation(sorted((flags.photos / n).iterdir()))) for n in self.names
        }
        self.test = [(p, n) for n in self.names for p in decoded(self.take(n, TEST_PHOTOS))]
        old = [name for name in self.names if name != self.new]
        calibration = [file for name in old for file in self.take(name, CALIBRATION_PHOTOS)]
        created = self.admin.create(
            self.name,
            classes=old,
            preset="photos",
            teacher=False,
            image_size=SIDE,
            calibration=calibration,
        )
        self.folders = [folder / f"{seed}-{number}" for number in range(len(SHARES))]
        self.held, self.devices = [], []
        for number, share in enumerate(SHARES):
            own = (self.names[(number + step) % len(self.names)] for step in range(3))
            self.held.append({name: self.take(name, rng.integers(8, 25)) for name in own})
            state, budget = f"{self.folders[number]}-state", Budget(macs_fraction=share, threads=1)
            device = Device(created.url, token=created.join_token, state_dir=state, budget=budget)
            self.devices.append(stack.enter_context(device))
        self.hand_out(old)

    def take(self, name, count):
        return [self.left[name].pop() for _ in range(count)]

    def hand_out(self, names):
        for device, folder, held in zip(self.devices, self.folders, self.held, strict=True):
            for name in held.keys() & set(names):
                copy(held[name], folder / name)
            device.train(folder, rounds=1)

    def measure(self, measures):
        for share, device, folder in zip(SHARES, self.devices, self.folders, strict=True):
            device.train(folder, rounds=0)
            for title, measure in measures.items():
                figures[title][share].append(measure(device))

    def learn_a_class(self):
        old = [pair for pair in self.test if pair[1] != self.new]
        new = [pair for pair in self.test if pair[1] == self.new]
        on_old, on_new = partial(share_right, pairs=old), partial(share_right, pairs=new)
        flagged = partial(share_flagged, photos=[photo for photo, _ in new])
        self.measure({"Flagged: a kind that is no class": flagged, "Old classes, before": on_old})
        self.admin.change_classes(self.name, add=[self.new])
        self.measure({"Old classes, once one is added": on_old, "New class, untaught": on_new})
        taught = self.folders[self.teacher] / self.new
        copy(self.take(self.new, TEACHING_PHOTOS), taught)
        self.devices[self.teacher].train(self.folders[self.teacher], rounds=1)
        self.measure({"New class, from 10 photos": on_new, "Old classes, then": on_old})
        shutil.rmtree(taught)
        self.hand_out([self.new])

    def tell_unknown_inputs(self, others):
        def note_confidence(device):
            number = self.devices.index(device)
            for photo, name in self.test:
                answer = device.predict(photo)
                for kind in ("all", "its own")[: 1 + (name in self.held[number])]:
                    confidences[kind][SHARES[number]].append(
                        (answer.confidence, answer.label == name)
                    )

        def flagged_of_absent(device):
            own = self.held[self.devices.index(device)]
            absent = [photo for photo, name in self.test if name not in own]
            return share_flagged(device, absent) if absent else 0

        self.measure(
            {
                "Flagged: other photos": partial(share_flagged, photos=others),
                "Flagged: unseen photos": partial(share_flagged, photos=[p for p, _ in self.test]),
                "Flagged: classes that only others have": flagged_of_absent,
                "Added latency of `familiar`": partial(added_latency, photo=others[0]),
            }
        )
        for device in self.devices:
            note_confidence(device)

    def correct(self):
        """In a background run of a federation that has finished."""
        self.admin.change(self.name, rounds=self.admin.status(self.name).rounds_completed)
        share, device = SHARES[self.teacher], self.devices[self.teacher]
        device.start(self.folders[self.teacher])
        device.wait()
        wrong = [
            at for at, (photo, name) in enumerate(self.test) if device.predict(photo).label != name
        ]
        chosen = wrong[:: max(1, len(wrong) // CORRECTIONS)][:CORRECTIONS]
        rest = [pair for at, pair in enumerate(self.test) if at not in chosen]
        own = [pair for pair in rest if pair[1] in self.held[self.teacher]]

        def score(when):
            for title, pairs in (("All other photos", rest), ("Other photos of its classes", own)):
                figures[f"{title}, {when} corrections"][share].append(share_right(device, pairs))

        score("before")
        for photo, name in (self.test[at] for at in chosen):
            began = time.monotonic()
            device.add(photo, name)
            while (
                device.predict(photo).label != name and time.monotonic() < began + PATIENCE_SECONDS
            ):
                time.sleep(0.05)
            waits.append(time.monotonic() - began)
        device.refresh()
        score("after")
        figures["Corrected photos, after a rebuild"][share].append(
            share_right(device, [self.test[at] for at in chosen])
        )


def added_latency(device, photo):
    file = device.export(folder / "model.onnx").read_bytes()
    (editor := GraphEditor(file, "/familiarity/")).take_out()
    del editor.graph.output[1:], editor.graph.node[-1]
    models = {"with": Predictor(file), "without": Predictor(editor.content())}
    seconds = interleaved({key: partial(one.predict, photo) for key, one in models.items()}, 200)
    return seconds["with"] / seconds["without"] - 1


waits, confidences = [], defaultdict(lambda: defaultdict(list))
with coordinator_and_folder() as (coordinator, folder):
    others = decoded(sorted(file for file in flags.others.rglob("*") if file.is_file())[::5])
    for seed in range(flags.first_seed, flags.first_seed + flags.runs):
        with ExitStack() as stack:
            run = Run(coordinator, folder, seed, stack)
            run.learn_a_class()
            run.tell_unknown_inputs(others)
            run.correct()
for kind, by_size in confidences.items():
    for size, pairs in by_size.items():
        figures[f"Calibration error on {kind} classes"][size] = [
            calibration_error(*np.array(pairs).T)
        ]
sizes = sorted(set(SHARES), reverse=True)
rows = [
    [title, *(f"{100 * np.mean(values):.1f}" if values else "-" for values in columns)]
    for title, by_size in figures.items()
    for columns in [[*(by_size[size] for size in sizes), [v for s in sizes for v in by_size[s]]]]
]
print_table("Percent, by the share of the MACs", ["", *sizes, "All devices"], rows)
in_time = sum(wait < PATIENCE_SECONDS for wait in waits)
print(f"\n{in_time} of {len(waits)} corrections took effect in time, within {max(waits):.1f} s")
