"""The processor time of a device with many photos while it is held, and while it rests."""

import multiprocessing
import time

import numpy as np
import psutil
from PIL import Image

from benchmarks.harness import coordinator_and_folder
from benchmarks.measuring import print_table, scaled
from edge_sdk import Device, Phase

PHOTOS, SETTLING_SECONDS, SECONDS = scaled((50_000, 30, 600), (20, 0, 1))
CLASSES = ("dark", "light")


def measure(url, token, folder, is_held):
    state = folder / f"state-{is_held}"
    with Device(url, token=token, state_dir=state, may_train=lambda: not is_held) as device:
        device.start(folder / "photos")
        while not (device.status.phase == Phase.PAUSED or "has finished" in device.status.detail):
            if device.status.error:
                raise device.status.error
            time.sleep(0.5)
        time.sleep(SETTLING_SECONDS)
        began = time.process_time()
        time.sleep(SECONDS)
        share = (time.process_time() - began) / SECONDS
        return "Held" if is_held else "Resting", f"{share:.2%}", len(psutil.Process().children())


if __name__ == "__main__":
    with coordinator_and_folder() as (coordinator, folder):
        rng = np.random.default_rng(0)
        for label, name in enumerate(CLASSES):
            (folder / "photos" / name).mkdir(parents=True)
            for number in range(PHOTOS // 2):
                pixels = rng.integers(128 * label, 128 * label + 128, (8, 8, 3), np.uint8)
                Image.fromarray(pixels).save(folder / "photos" / name / f"{number}.png")
        fields = {"classes": CLASSES, "image_size": 8, "sizes": [1], "method": "head"}
        created = coordinator.admin.create("resting", rounds=1, **fields)
        jobs = [(created.url, created.join_token, folder, is_held) for is_held in (True, False)]
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            rows = pool.starmap(measure, jobs, chunksize=1)
    print_table(f"{PHOTOS:,} photos, over {SECONDS} s", ["", "Share of a core", "Workers"], rows)
