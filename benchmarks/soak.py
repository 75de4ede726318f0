"""Real devices and a coordinator under random faults of every kind, beside a calm run."""

import argparse
import json
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil
from PIL import Image

from benchmarks.measuring import print_table
from edge_sdk import Predictor
from fedfit.demo.dataset import CLASSES, share_out
from tests.support.damage import DAMAGES
from tests.support.proxy import FAULTS, FlakyProxy
from tests.support.server import RunningCoordinator, eventually, fedfit, workers_of

IMAGES_A_DEVICE, PATIENCE_SECONDS = 300, 600
UNLIMITED = (resource.RLIM_INFINITY,) * 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=500)
parser.add_argument("--devices", type=int, default=6)
parser.add_argument("--rounds", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--no-calm-run", action="store_true")
flags = parser.parse_args()


class App:
    def __init__(self, folder, url, token, share):
        self.folder, self.events, self.mix = folder, [], share.mix
        script = Path(__file__).with_name("soak_app.py")
        self._command = [sys.executable, script, url, token, folder, folder.name]
        examples = share.training
        for number, (pixels, label) in enumerate(
            zip(examples.pixels(), examples.labels, strict=True)
        ):
            (folder / "photos" / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[..., 0]).save(
                folder / "photos" / CLASSES[label] / f"{number}.png"
            )
        self.start()

    def start(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = process = psutil.Popen(self._command, **pipes)
        threading.Thread(target=self._read, args=(process.stdout,), daemon=True).start()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def said(self, kind):
        return [event[kind] for event in list(self.events) if kind in event]

    def _read(self, pipe):
        for line in pipe:
            self.events.append(json.loads(line))


class Trouble:
    """Each public method is one kind of fault."""

    def __init__(self, server, apps, answers, rng):
        self._server, self._apps, self._answers, self._rng = server, apps, answers, rng

    def network(self, fault):
        self._answers.append(fault)

    def folder_away(self):
        photos = self._app().folder / "photos"
        away = photos.rename(photos.with_name("away"))
        time.sleep(0.3)
        away.rename(photos)

    def stray_folder(self):
        photos = self._app().folder / "photos"
        (stray := photos / "New folder").mkdir()
        shutil.copy(next(photos.glob("*/*.png")), stray)
        time.sleep(0.3)
        shutil.rmtree(stray)

    def full_disk(self):
        (process := self._app().process).rlimit(resource.RLIMIT_FSIZE, (2000, UNLIMITED[1]))
        time.sleep(0.3)
        process.rlimit(resource.RLIMIT_FSIZE, UNLIMITED)

    def killed_worker(self):
        for worker in workers_of(self._app().process.pid):
            with suppress(psutil.Error):
                worker.terminate()

    def killed_app(self):
        (app := self._app()).kill()
        app.start()

    def damaged_file(self):
        files = sorted(one for one in (self._app().folder / "state").rglob("*.*") if one.is_file())
        with suppress(FileNotFoundError):
            self._rng.choice(list(DAMAGES.values()))(self._rng.choice(files))

    def killed_coordinator(self):
        self._server.kill()
        self._server.start()

    def wrong_database(self):
        right = self._server.location
        for self._server.location in (f"{right}.wrong", right):
            self.killed_coordinator()
            time.sleep(0.5)

    def restore(self):
        server, backup = self._server, self._server.database.with_suffix(".backup")
        server.kill()
        backup.unlink(missing_ok=True)
        fedfit("backup", backup, "--db", server.location)
        fedfit("restore", backup, "--db", server.location, "--replace")
        server.start()

    def _app(self):
        return self._rng.choice(self._apps)


def schedule(trouble, count, rng):
    """Every kind once if there is room, and then the cheap ones most often."""
    weights = dict.fromkeys(FAULTS, 10)
    weights |= {"folder_away": 4, "stray_folder": 4, "full_disk": 4, "damaged_file": 8}
    weights |= {"killed_worker": 2, "killed_app": 1, "killed_coordinator": 0.5}
    weights |= {"wrong_database": 0.2, "restore": 0.2}
    names = (list(weights) + rng.choices(list(weights), list(weights.values()), k=count))[:count]
    rng.shuffle(names)
    return [
        partial(trouble.network, FAULTS[name]) if name in FAULTS else getattr(trouble, name)
        for name in names
    ]


def stored_updates(server):
    query = """SELECT devices.name, rounds.number FROM updates
        JOIN leases ON leases.id = lease_id JOIN devices ON devices.id = device_id
        JOIN rounds ON rounds.id = updates.round_id"""
    with closing(sqlite3.connect(server.database)) as database:
        return Counter(database.execute(query))


def accuracy(app, test):
    answers = Predictor(app.folder / "model.onnx").probabilities(test.pixels()).argmax(axis=1)
    right = np.bincount(test.labels, answers == test.labels) / np.bincount(test.labels)
    return float(app.mix @ right)


def run(folder, count):
    shares, test = share_out([IMAGES_A_DEVICE] * flags.devices, flags.seed)
    rng, answers, began = random.Random(flags.seed), [], time.monotonic()

    def next_answer(*_):
        with suppress(IndexError):
            return answers.pop()

    with RunningCoordinator(folder) as server, FlakyProxy(server, next_answer) as proxy:
        shape = {"image_size": test.pixels().shape[1], "channels": 1, "rounds": flags.rounds}
        federation = server.create(classes=CLASSES, **shape)
        url, token = proxy.url, federation["join_token"]
        apps = [App(folder / f"d{n}", url, token, share) for n, share in enumerate(shares)]

        def wait_for(condition):
            eventually(
                lambda: condition() or any(app.said("ended") for app in apps), PATIENCE_SECONDS
            )

        def has_reached(number):
            time.sleep(0.1)
            return server.status(federation)["rounds_completed"] >= number

        try:
            wait_for(lambda: all(app.said("accepted") for app in apps) or has_reached(flags.rounds))
            faults = schedule(Trouble(server, apps, answers, rng), count, rng)
            for number, fault in enumerate(faults):
                wait_for(partial(has_reached, number * flags.rounds // count))
                fault()
                wait_for(lambda: len(answers) < 3 or has_reached(flags.rounds))
            wait_for(lambda: all(flags.rounds in app.said("settled") for app in apps))
        finally:
            for app in apps:
                app.kill()
        stored = stored_updates(server)
    told = {(app.folder.name, number) for app in apps for number in app.said("accepted")}
    ended, failed = (
        [text for app in apps for text in app.said(kind)] for kind in ("ended", "failed")
    )
    if ended or failed:
        sys.exit(f"runs ended: {ended}; predictions failed: {failed}")
    lost, doubled = len(told - stored.keys()), stored.total() - len(stored)
    mean = f"{100 * fmean(accuracy(app, test) for app in apps):.1f}"
    return [
        count - len(answers),
        stored.total(),
        lost,
        doubled,
        mean,
        round(time.monotonic() - began),
    ]


rows = []
for count in (flags.faults, 0)[: 2 - flags.no_calm_run]:
    with tempfile.TemporaryDirectory() as name:
        rows.append(run(Path(name), count))
        print(rows[-1], file=sys.stderr, flush=True)
headings = ["Faults", "Updates", "Lost", "Doubled", "Personal accuracy", "Seconds"]
print_table("No run ended, and no prediction failed.", headings, rows)
sys.exit(any(row[2] or row[3] for row in rows))
