"""Small scenarios over the pattern images."""

import threading
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

from edge_sdk.worker.link import Link
from fedfit.simulation.fleet import build_fleet
from fedfit.simulation.scenario import load_scenario
from tests.support.images import CLASSES, patterns

TIERS = """
[[tiers]]
name = "large"
devices = 2
latecomers = 1
macs_fraction = "1/8"

[[tiers]]
name = "small"
devices = 2
macs_fraction = "1/32"
"""
_patterns = cache(patterns)


class InlineBackend:
    """It computes the devices' jobs in this process."""

    slots, _turn = 1, threading.Lock()

    def run(self, job, *args):
        with self._turn:
            return job(Link(), *args)

    def stop(self):
        pass


def without_workers():
    """For `fedfit simulate` in this process."""
    return patch("fedfit.commands.simulate.LocalBackend", lambda *_: InlineBackend())


def write_scenario(top="rounds = 3", tiers=TIERS, split='kind = "iid"'):
    """With its data, in the current folder."""
    training, test, names = _patterns(400), _patterns(60, seed=9), np.array(CLASSES)
    arrays = {"x": training.pixels(), "y": names[training.labels]}
    np.savez("patterns.npz", **arrays, x_test=test.pixels(), y_test=names[test.labels])
    path = Path("scenario.toml")
    path.write_text(f'{top}\n[data]\npath = "patterns.npz"\n[split]\n{split}\n{tiers}')
    return path


def fleet_for(*args, **kwargs):
    return build_fleet(load_scenario(write_scenario(*args, **kwargs)), Path())


def without_cpu_seconds(value):
    if isinstance(value, dict):
        return {k: without_cpu_seconds(v) for k, v in value.items() if k != "cpu_seconds"}
    return list(map(without_cpu_seconds, value)) if isinstance(value, list) else value
