"""A smoke run of each benchmark that simulates a fleet. Its figures must agree with each other."""

import re
from statistics import fmean

import pytest

from benchmarks.simulated import SMOKE_MODEL
from tests.benchmarks.figures import column, figure, is_ratio, tables_in
from tests.support.scenarios import write_scenario
from tests.support.weights import stand_in_for, stand_in_for_the_preset

pytestmark = pytest.mark.release


@pytest.fixture
def simulated(smoke_run, data):
    stand_in_for(SMOKE_MODEL["weights"], SMOKE_MODEL["model"])
    return lambda name: tables_in(smoke_run(name, "--data", data, "--workers", 1))


def are_percentages(figures):
    return all(0 <= one <= 100 for one in figures) and max(figures) > 1


def test_accuracy(simulated):
    sizes, engines, rivals, compression, parts, _, protocols, _ = simulated("accuracy")
    *tiers, fleet = column(sizes, "Personal")
    assert fleet == pytest.approx(fmean(tiers), abs=0.1)
    assert column(engines, "Personal") == pytest.approx([fleet, fleet], abs=7)
    assert column(rivals, "Personal")[0] == column(parts, "Personal")[0] == fleet
    exact, default = column(compression, "Times fewer than FedAvg")
    assert default > 4 * exact > 4
    assert fmean(column(protocols, "Personal")) > fmean(column(protocols, "Guess"))


def test_papers(simulated):
    subfedavg, spafl, attending, fedmap, costs, lgmix = simulated("papers")
    assert min(column(subfedavg, "subfedavg")) > max(column(subfedavg, "Guess"))
    traffic = {row["Method"]: row["MiB"] for row in spafl}
    assert figure(traffic["spafl"]) < figure(traffic["fedavg"]) / 10
    assert are_percentages(column(attending, "Personal") + column(fedmap, "1/64"))
    assert column(costs, "MACs")[1] == column(costs, "Download")[1] == 1
    *methods, guess = column(lgmix, "Personal")
    assert min(methods) > guess


def test_resilience(simulated):
    attacks, stragglers = simulated("resilience")
    assert len(attacks) == 6 and are_percentages(column(stragglers, "Personal"))
    assert min(column(stragglers, "Tasks")) >= 4


def test_pretrained(simulated):
    pruning, batch_norm, (latecomer,) = simulated("pretrained")
    assert column(pruning, "Mean") == column(pruning, "11")
    assert column(pruning, "Mean")[0] == column(batch_norm, "Personal")[0]
    assert are_percentages(list(map(figure, latecomer.values())))


def test_few_photos(simulated):
    tables = simulated("few_photos")
    flowers = [table for table in tables if "Own mix" in table[0]]
    assert len(flowers) >= 2 and all(are_percentages(column(one, "Own mix")) for one in flowers)
    (offices,) = (table for table in tables if "Weighted by images" in table[0])
    # Each office has as many photos.
    assert column(offices, "Personal") == column(offices, "Weighted by images")


def test_privacy(simulated):
    noisy = [table for table in simulated("privacy") if "Noise" in table[0]]
    assert noisy
    for table in noisy:
        without_noise = column(table, "None")
        assert are_percentages(without_noise) and len(set(without_noise)) == 1


def test_signals_are_timed_beside_torch(smoke_run, data):
    (table,) = tables_in(smoke_run("signals", "--data", data, "--only", "latency"))
    assert [row[""] for row in table] == ["sound", "motion"]
    for row in table:
        figures = (figure(row[key]) for key in ("Times faster", "torch eager", "fedfit"))
        assert is_ratio(*figures, step=0.001)


def test_a_devices_costs_are_read(smoke_run, data):
    stand_in_for_the_preset()
    ((costs,),) = tables_in(smoke_run("joining", data / "flowers"))
    seconds, peak_mib, megabytes = map(figure, costs.values())
    # The network has 1.5 million weights, of a byte each at least.
    assert seconds > 0 and 50 < peak_mib < 2000 and 1.5 < megabytes < 30


def test_a_federation_lives(smoke_run, data):
    stand_in_for_the_preset()
    output = smoke_run("living", data / "flowers", data / "office-caltech10")
    (table,) = tables_in(output)
    assert are_percentages(column(table, "All devices")) and "1 of 1 corrections" in output


def test_the_simulators_memory_is_read(smoke_run):
    output = smoke_run("simulator_memory", write_scenario("rounds = 1"), "--workers", 1)
    assert 100 < figure(re.search(r"Peak: .* MiB", output)[0]) < 2000
