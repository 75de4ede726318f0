"""What one device spends from joining a federation of the photos preset to having its model."""

import argparse
import resource
import shutil
import sys
import time
from pathlib import Path

import psutil

from benchmarks.harness import coordinator_and_folder, run_watched
from benchmarks.measuring import print_table, scaled

CLASSES_HELD, PHOTOS_A_CLASS = 3, scaled(16, 4)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder for each class")
parser.add_argument("--python", default=sys.executable, help="of the device's install")
flags = parser.parse_args()


def spent():
    """CPU seconds of the processes that have ended, and bytes over loopback in both directions."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime, psutil.net_io_counters(pernic=True)["lo"].bytes_sent


with coordinator_and_folder() as (coordinator, folder):
    classes = sorted(path for path in flags.photos.iterdir() if path.is_dir())
    for source in classes[:CLASSES_HELD]:
        (target := folder / "own" / source.name).mkdir(parents=True)
        for photo in sorted(source.iterdir())[:PHOTOS_A_CLASS]:
            shutil.copy(photo, target)
    began, names = time.perf_counter(), [source.name for source in classes]
    federation = coordinator.admin.create(
        "photos",
        classes=names,
        preset="photos",
        **scaled({}, {"image_size": 32}),
    )
    creating, before = time.perf_counter() - began, spent()
    join = [flags.python, "-P", "-m", "fedfit", "join", federation.url, "--json", "--rounds", "1"]
    join += [
        "--token",
        federation.join_token,
        "--data",
        folder / "own",
        "--state",
        folder / "state",
    ]
    report = run_watched(join)
    seconds, moved = (after - earlier for after, earlier in zip(spent(), before, strict=True))
    print_table(
        f"{report['images']} photos, at full size. Creating the federation took {creating:.0f} s.",
        ["CPU seconds", "Peak MiB of both processes", "MB of traffic"],
        [[f"{seconds:.1f}", f"{report['together_mib']:.0f}", f"{moved / 1e6:.1f}"]],
    )
