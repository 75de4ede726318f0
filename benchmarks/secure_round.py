"""A real round of 16 devices, each a process with its worker, with and without masks.

python -m benchmarks.secure_round
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.flower.processes import Processes
from benchmarks.flower.servers import start_coordinator
from benchmarks.harness import write_images
from benchmarks.measuring import print_table, scaled
from fedfit.demo.dataset import CLASSES

DEVICES, ROUNDS, SIDE = scaled((16, 6, 32), (3, 3, 8))
SHARES = scaled(("1", "1/2", "1/4", "1/16"), ("1/32",))


def measure(secure):
    with tempfile.TemporaryDirectory() as name, Processes(folder := Path(name)) as processes:
        _, url, admin = start_coordinator(processes, folder)
        policy = {"rounds": ROUNDS, "quorum": DEVICES, "secure_aggregation": secure}
        token = admin.create("f", classes=CLASSES, image_size=SIDE, **policy).join_token
        join = (sys.executable, "-m", "fedfit", "join", url, "--token", token, "--engine", "onnx")
        join += ("--data", write_images(folder / "images.npz", 600))
        for number in range(DEVICES):
            share = SHARES[number % len(SHARES)]
            processes.start(*join, "--state", folder / str(number), "--max-macs-fraction", share)
        processes.wait_until(lambda: admin.status("f").finished, pause=1)
        rounds = admin.rounds("f")[::-1]
    # The first waits for the devices to start and measure themselves.
    seconds = median(np.diff([one.closed_at for one in rounds]))
    return f"{seconds:.2f}", *(f"{size / DEVICES / 1e3:.0f}" for size in _bytes(rounds[-1]))


def _bytes(round_):
    return round_.upload_bytes, round_.download_bytes


rows = [[name, *measure(name == "Masked")] for name in ("Plain", "Masked")]
print_table(f"{DEVICES} devices", ["", "Seconds", "kB up, each", "kB down, each"], rows)
