"""Memory and time of a device's first run on many images, and on large ones."""

import time

import numpy as np
from PIL import Image

from benchmarks.harness import coordinator_and_folder, federation_request, run_app
from benchmarks.measuring import scaled
from fedfit.demo.dataset import CLASSES

BUDGET_MIB = 480
RNG = np.random.default_rng(0)


def write_photos(folder, count, size, suffix, mode="RGB"):
    for number in range(scaled(count, 2)):
        path = folder / CLASSES[number % len(CLASSES)] / f"{number}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        pattern = Image.fromarray(RNG.integers(0, 256, (12, 16, 3), np.uint8))
        pattern.resize(size, Image.Resampling.NEAREST).convert(mode).save(path, compress_level=1)
    return folder


def write_archive(path, count):
    count = scaled(count, 20)
    np.savez(path, x=RNG.integers(0, 256, (count, 64, 64, 3), np.uint8), y=np.arange(count) % 10)
    return path


CASES = {
    "5,000 JPEGs of 160 x 120": lambda path: write_photos(path, 5000, (160, 120), ".jpg"),
    "50,000 of them": lambda path: write_photos(path, 50_000, (160, 120), ".jpg"),
    "An `.npz` of 50,000 at 64 x 64 (586 MiB)": lambda p: write_archive(
        p.with_suffix(".npz"), 50_000
    ),
    "40 JPEGs of 12 megapixels": lambda path: write_photos(path, 40, (4000, 3000), ".jpg"),
    "20 PNGs of 12 megapixels, with alpha": lambda p: write_photos(
        p, 20, (4000, 3000), ".png", "RGBA"
    ),
}

print("| Data | First run, s | Again, s | Peak MiB | With a round of training |")
print("|---|---|---|---|---|")
with coordinator_and_folder() as (coordinator, folder):
    request = federation_request("photos", 32)
    federation = coordinator.admin.create(**request.model_dump(exclude_unset=True))
    for number, (label, write) in enumerate(CASES.items()):
        data, state, cells = write(folder / f"data{number}"), folder / f"state{number}", []
        for rounds in scaled((0, 0, 1), [int(number == 0)]):
            began = time.perf_counter()
            budget = {"memory_mb": BUDGET_MIB, "macs_fraction": 1 / 32}
            peak = run_app(federation, state, data, rounds, budget)["together_mib"]
            cells.append((time.perf_counter() - began, peak))
        (first, loading), (again, _), (_, training) = scaled(cells, 3 * cells)
        print(
            f"| {label} | {first:.1f} | {again:.1f} | {loading:.0f} | {training:.0f} |", flush=True
        )
