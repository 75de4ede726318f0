"""What one new photo costs a device that has 480, under the photos preset.

It is timed from the new photo until the device rests again, with a model of the next version.
"""

import argparse
import shutil
import statistics
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import coordinator_and_folder
from benchmarks.measuring import print_table, scaled
from edge_sdk import Budget, Device

PHOTOS, CALIBRATION_PHOTOS, CHANGES = scaled((480, 100, 5), (10, 10, 1))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder for each class")
flags = parser.parse_args()
classes = sorted(folder.name for folder in flags.photos.iterdir() if folder.is_dir())
# The classes take turns.
columns = (sorted((flags.photos / name).iterdir()) for name in classes)
supply = (file for row in zip(*columns, strict=False) for file in row)


def copy(count, folder):
    for _, file in zip(range(count), supply, strict=False):
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.parent.name)
    return folder


def add(count, device):
    for _, file in zip(range(count), supply, strict=False):
        device.add(file, file.parent.name)


def cpu_seconds():
    """Of this app with its workers, those that have ended too, and of the coordinator."""
    own, other = sum(psutil.Process().cpu_times()[:4]), 0
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            is_worker, seconds = "edge_sdk.worker" in child.cmdline(), sum(child.cpu_times()[:2])
            own, other = own + seconds * is_worker, other + seconds * (not is_worker)
    return own, other


def await_rest(device, after):
    while not (
        (status := device.status).model
        and status.model.version > after
        and status.detail == "for new images"
    ):
        if status.error:
            raise status.error
        time.sleep(0.05)
    time.sleep(0.5)


def measure(coordinator, folder, name, *, is_added):
    calibration = copy(CALIBRATION_PHOTOS, folder / f"{name}-calibration")
    created = coordinator.admin.create(
        name, classes=classes, preset="photos", calibration=calibration
    )
    options = {"token": created.join_token, "state_dir": folder / f"{name}-state"}
    costs = []
    with Device(coordinator.url, budget=Budget(threads=1), **options) as device:
        add(PHOTOS * is_added, device)
        device.start(None if is_added else copy(PHOTOS, folder / name))
        await_rest(device, 0)
        # So that it has a model loaded, as an app does.
        device.predict(next(supply))
        for _ in range(CHANGES):
            version, traffic = device.status.model.version, coordinator.admin.status(name).traffic
            before = cpu_seconds()
            add(1, device) if is_added else copy(1, folder / name)
            await_rest(device, version)
            after, now = cpu_seconds(), coordinator.admin.status(name).traffic
            down = now.downloaded_bytes + now.served_bytes
            down -= traffic.downloaded_bytes + traffic.served_bytes
            costs.append((after[0] - before[0], after[1] - before[1], down / 1000))
    own, other, down = map(statistics.median, zip(*costs, strict=True))
    return f"{own:.2f}", f"{other:.2f}", f"{down:,.0f}"


with coordinator_and_folder() as (coordinator, folder):
    rows = [
        ("Files in a folder", *measure(coordinator, folder, "files", is_added=False)),
        ("All from `add`", *measure(coordinator, folder, "added", is_added=True)),
    ]
print_table(
    f"One new photo among {PHOTOS}: the median of {CHANGES}",
    ("Photos", "Device, CPU-seconds", "Coordinator, CPU-seconds", "kB down"),
    rows,
)
