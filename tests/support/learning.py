"""Both halves of a method in one process, without a coordinator."""

from functools import cache

import numpy as np

from edge_sdk.learning.fit import FitConfig
from edge_sdk.methods import device_half
from edge_sdk.worker.link import Link
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.store.records import Update
from fedfit_core.creation import NewFederation
from fedfit_core.messages.protocol import Task, UpdateReport
from tests.support.images import CLASSES, SIDE, patterns


def spec_for(**fields):
    return NewFederation(**{"name": "f", "classes": CLASSES, "image_size": SIDE} | fields).to_spec()


def task(round=1, last_round=None, rung=0, seconds_left=300):
    return Task(
        id=1, round=round, last_round=last_round, rung=rung, seed=round, seconds_left=seconds_left
    )


def federate(spec, fleet, rounds, steps=12, state=None):
    """`fleet` is a list of (rung, examples)."""
    server, device = server_half(spec), device_half(spec)
    state = state or server.initial_state()
    for number in range(1, rounds + 1):
        updates = []
        for rung, examples in fleet:
            offer = server.offer(state, spec.ladder[rung], None, np.random.default_rng(0))
            outcome = device.train(
                FitConfig(task(number, rounds), offer, None, examples, steps, Link())
            )
            server.check(outcome.update, spec.ladder[rung])
            report = UpdateReport(images=len(examples), steps=steps, loss=0, seconds=0)
            updates.append(Update(outcome.update, report))
        state = server.aggregate(state, updates)
    return state


@cache
def trained_federation():
    """No device has all three classes, and none has rungs 1, 2, 4 or 5."""
    spec = spec_for()
    fleet = [
        (0, patterns(120, 1, (0, 1))),
        (0, patterns(120, 2, (1, 2))),
        (3, patterns(120, 3, (0, 2))),
    ]
    return spec, federate(spec, fleet, rounds=10)
