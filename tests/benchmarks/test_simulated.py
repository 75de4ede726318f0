"""A smoke run of each benchmark that simulates a fleet. Its last line must come out."""

import pytest

from benchmarks.simulated import SMOKE_MODEL
from tests.support.scenarios import write_scenario
from tests.support.weights import stand_in_for, stand_in_for_the_preset

pytestmark = pytest.mark.release


@pytest.mark.parametrize(
    ("name", "last_table"),
    [
        ("accuracy", "After round"),
        ("papers", "LG-Mix"),
        ("resilience", "Slow devices"),
        ("pretrained", "as a latecomer"),
        ("few_photos", "Fine-tuned"),
        ("privacy", "mixed-fleet"),
    ],
)
def test_it_prints_its_tables(smoke_run, data, name, last_table):
    stand_in_for(SMOKE_MODEL["weights"], SMOKE_MODEL["model"])
    assert last_table in smoke_run(name, "--data", data, "--workers", 1)


def test_signals_are_timed_beside_torch(smoke_run, data):
    assert "Times faster" in smoke_run("signals", "--data", data, "--only", "latency")


def test_a_devices_costs_are_read(smoke_run, data):
    stand_in_for_the_preset()
    assert "MB of traffic" in smoke_run("joining", data / "flowers")


def test_a_federation_lives(smoke_run, data):
    stand_in_for_the_preset()
    assert "1 of 1 corrections" in smoke_run("living", data / "flowers", data / "office-caltech10")


def test_the_simulators_memory_is_read(smoke_run):
    assert "Peak: " in smoke_run("simulator_memory", write_scenario("rounds = 1"), "--workers", 1)
