"""A round with no training, four clients and no compression: fedfit on SQLite, beside Flower.

python -m benchmarks.flower.rounds FLOWER_PYTHON [fedfit] [in_memory] [superlink]
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.flower.processes import Processes, free_port, is_listening
from benchmarks.flower.servers import flower_times, start_coordinator, start_flower
from benchmarks.harness import MIB, high_water
from benchmarks.measuring import print_table, scaled
from fedfit_core.model.blueprint import initial_model, layout_of
from fedfit_core.model.builtin import builtin_blueprint
from fedfit_core.model.slicing import resize_blueprint

CLIENTS, SUPERLINK_ROUNDS = 4, 3
ROUNDS, TURNS, MEGABYTES = scaled((20, 3, (1, 10)), (3, 1, (1,)))
FLOWER = Path(sys.argv[1])


def cnn_of(megabytes):
    cnn = builtin_blueprint("cnn", classes=2, image_size=32, channels=3)
    layout = layout_of(cnn)
    factor = (megabytes * 1e6 / (4 * layout.parameters())) ** 0.5
    return resize_blueprint(cnn, {g: round(factor * w) for g, w in layout.widths.items()})


def fedfit(processes, folder, blueprint):
    server, url, admin = start_coordinator(processes, folder)
    policy = {"rounds": ROUNDS, "updates_per_round": CLIENTS}
    created = admin.create("f", classes=["a", "b"], blueprint=blueprint, method="fedavg", **policy)
    command = (sys.executable, "-m", "benchmarks.flower.idle_device", url, created.join_token)
    devices = [processes.start(*command) for _ in range(CLIENTS)]
    processes.wait_until(lambda: all(device.poll() == 0 for device in devices))
    times = sorted(version.created_at for version in admin.versions("f"))
    return times, high_water(psutil.Process(server.pid))


def in_memory(processes, folder, blueprint):
    weights = initial_model(blueprint, seed=0).weights
    server, client = start_flower(processes, folder, FLOWER, weights, rounds=10**6)
    for _ in range(CLIENTS):
        processes.start(*client)
    processes.wait_until(lambda: len(flower_times(folder)) > ROUNDS)
    return flower_times(folder), high_water(psutil.Process(server.pid))


def superlink(processes, folder, blueprint):
    np.savez(folder / "initial.npz", *initial_model(blueprint, seed=0).weights.values())
    address = f"127.0.0.1:{(port := free_port())}"
    (folder / "config.toml").write_text(
        f'[superlink.own]\naddress = "{address}"\ninsecure = true\n'
    )
    home = {"FLWR_HOME": str(folder), "PATH": f"{FLOWER.parent}:{os.environ['PATH']}"}
    link = ("flower-superlink", "--insecure", "--port", port, "--database", folder / "db")
    server = processes.start(*link, **home)
    processes.wait_until(lambda: is_listening(port))
    for _ in range(CLIENTS):
        node = ("flower-supernode", "--insecure", "--superlink", address, "--port", free_port())
        processes.start(*node, **home)
    settings = f"folder='{folder}' rounds={SUPERLINK_ROUNDS}"
    app = Path(__file__).with_name("superlink_app")
    processes.start("flwr", "run", app, "own", "--run-config", settings, **home)
    processes.wait_until(lambda: len(flower_times(folder)) > SUPERLINK_ROUNDS)
    return flower_times(folder), high_water(psutil.Process(server.pid))


def measure(side, blueprint):
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        times, peak = side(processes, Path(folder), blueprint)
    # The first round waits for the clients to start.
    return median(np.diff(times[1:])), peak / MIB


sides = [s for s in (fedfit, in_memory, superlink) if s.__name__ in (sys.argv[2:] or [s.__name__])]
rows = []
for megabytes in MEGABYTES:
    results = {side: [] for side in sides}
    for turn in range(TURNS):
        for side in sides:
            if side is not superlink or turn == 0:
                results[side].append(measure(side, cnn_of(megabytes)))
    medians = [np.median(own, axis=0) for own in results.values()]
    rows.append([f"{megabytes} MB", *(f"{took:.3f} s, {peak:.0f} MiB" for took, peak in medians)])
headings = ["Model", *(side.__name__ for side in sides)]
print_table("A round's seconds, and the server's peak memory", headings, rows)
