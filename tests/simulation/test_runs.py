"""The engine, with its jobs computed in this process."""

from pathlib import Path

import pytest

from edge_sdk import InputError, StateError
from fedfit.bench.results import DeviceResult, Results
from fedfit.simulation.experiment import plan_experiment
from fedfit.simulation.run import open_simulation
from tests.support.scenarios import TIERS, InlineBackend, fleet_for

ONE_DEVICE = '[[tiers]]\nname = "only"\ndevices = 1\nmacs_fraction = "1/32"\n'
QUICK = "curve_points = 0\nsettings = { min_steps = 2 }\nrounds = "
FEW = "images = 16"


@pytest.fixture
def backend():
    return InlineBackend()


def simulate(backend, fleet, method="fedavg", endings=(None,), **settings):
    experiment = plan_experiment(fleet, method, settings)
    with open_simulation(experiment, backend, Path("out")) as simulation:
        list(simulation.rounds())
        return experiment.federation.to_spec(), *map(simulation.measure, endings)


def history_of(backend, fleet, method="fedavg", **settings):
    """Without scoring each device's model at the end, which costs more than a few rounds."""
    experiment = plan_experiment(fleet, method, settings)
    with open_simulation(experiment, backend, Path("out")) as simulation:
        *_, history = simulation.rounds()
        return history


def test_the_clock_adds_the_download_the_arithmetic_and_the_upload(backend):
    tier = ONE_DEVICE + "speed = 0.5\ndownload_mbps = 2\nupload_mbps = 0.1"
    spec, result = simulate(backend, fleet_for(QUICK + "2", tier), min_steps=20)
    training = 2 * 20 * 32 * 3 * spec.layout.macs(spec.ladder[-1]) / 0.5e9
    usage = result.usage
    assert usage.training_seconds == pytest.approx(training)
    transfer = 8 * usage.download_bytes / 2e6 + 8 * usage.upload_bytes / 0.1e6
    assert result.simulated_seconds == pytest.approx(training + transfer)
    weights = 2 * 4 * spec.layout.parameters(spec.ladder[-1])
    assert weights < usage.upload_bytes < weights + 2 * 3000 and usage.cpu_seconds > 0


def test_a_method_pays_for_its_extra_passes(backend):
    fleet = fleet_for(QUICK + "1", ONE_DEVICE.replace("1/32", "1/8"))
    plain, nested = (
        history_of(backend, fleet, method, batch_size=8).total() for method in ("fedavg", "fedfit")
    )
    assert 1.2 < nested.training_seconds / plain.training_seconds < 1.8


def test_a_tier_takes_its_speed_from_a_bench_file(backend):
    serving = {"p50_ms": 1, "p99_ms": 1, "file_bytes": 1}
    rates = {"masked_images_per_second": 1, "method_images_per_second": 1, "peak_bytes": 1}
    sizes = [
        {"widths": {}, "parameters": 1, "macs": macs, "bytes_per_round": 1}
        | {"float32": serving, "int8": serving, "training": rates | {"images_per_second": rate}}
        for macs, rate in ((10**9, 1), (10**6, 80))
    ]
    profile = dict.fromkeys(("cores_bound_by", "memory_bound_by", "system", "machine"), "x")
    profile |= {"cores": 1, "memory_bytes": 1, "available_memory_bytes": 1}
    device = DeviceResult(
        name="pi",
        workload={"model": "cnn", "image_shape": (32, 32, 3), "batch_size": 32},
        threads=1,
        versions={},
        before=profile,
        after=profile,
        sizes=sizes,
        masked={"float32": serving, "peak_bytes": None},
    )
    Path("pi.json").write_text(Results(devices=[device]).model_dump_json())
    fleet = fleet_for(QUICK + "1", ONE_DEVICE + "bench = 'pi.json'")
    usage = history_of(backend, fleet, min_steps=20).total()
    assert usage.training_seconds == pytest.approx(20 * 32 / 80)


def test_a_round_waits_out_its_deadline_for_a_device_that_drops_out(backend):
    top = "deadline_seconds = 50\n" + QUICK + "12"
    _, result = simulate(backend, fleet_for(top, ONE_DEVICE + "dropout = 0.6", FEW))
    lost = result.usage.tasks - result.usage.updates
    assert result.usage.updates == result.rounds == 12 and lost > 0
    assert result.simulated_seconds == pytest.approx(50 * lost, abs=1)


def test_an_update_that_comes_after_the_deadline_costs_bytes_and_does_not_count(backend):
    top = "deadline_seconds = 10\n" + QUICK + "2"
    history = history_of(
        backend, fleet_for(top, TIERS + "upload_mbps = 0.001", FEW), "fedfit", batch_size=4
    )
    large, small = history.usage["large"], history.usage["small"]
    assert (large.updates, small.updates, small.tasks) == (4, 0, 2)
    assert history.now == pytest.approx(20)
    assert small.upload_bytes > 0


def test_a_slow_device_picks_the_size_that_fits_its_round_time(backend):
    tier = '[[tiers]]\nname = "slow"\ndevices = 1\nspeed = 0.1\nround_seconds = {}'
    _, result = simulate(backend, fleet_for(QUICK + "1", tier.format(5)))
    assert 2 < result.usage.training_seconds < 5 and result.macs_share <= 1 / 8
    with pytest.raises(InputError, match=r"tiers\.0\.round_seconds: no model size fits"):
        simulate(backend, fleet_for(QUICK + "1", tier.format(0.1)))


def test_the_figures_follow_from_the_devices_scores(backend):
    top = "rounds = 4\ndevices_per_round = 3\ncurve_points = 2\ntarget_accuracy = 0.3"
    fleet = fleet_for(top, split="kind = 'dirichlet'")
    _, result = simulate(backend, fleet, "fedfit", min_steps=10, batch_size=12)
    *own, late = result.devices
    assert result.personal_accuracy == pytest.approx(sum(one.accuracy for one in own) / 4)
    right = sum(one.accuracy * one.test_images for one in own)
    assert result.weighted_accuracy == pytest.approx(right / sum(one.test_images for one in own))
    assert result.worst_tenth_accuracy == min(one.accuracy for one in own)
    assert result.latecomer_accuracy == late.accuracy and late.is_latecomer
    large, small = result.tiers.values()
    assert result.generic_accuracy == (large.generic_accuracy + small.generic_accuracy) / 2
    assert small.macs_share <= 1 / 32 < large.macs_share <= 1 / 8
    assert small.latecomer_accuracy is None and result.usage.updates == 12
    assert [point.round for point in result.curve] == [2, 4]
    assert result.seconds_to_target == result.curve[0].simulated_seconds
    assert result.curve[-1].personal_accuracy == pytest.approx(result.personal_accuracy)
    assert result.personal_accuracy > 0.9 > result.guess_accuracy


def test_budgets_can_be_ignored_for_a_reference(backend):
    top = "methods.reference = { method = 'fedavg', ignore_budgets = true }\n" + QUICK + "1"
    assert simulate(backend, fleet_for(top, ONE_DEVICE, FEW), "reference")[1].macs_share == 1


def test_fine_tuning_trains_a_latecomer_that_has_nothing_shared_to_start_from(backend):
    endings = [{"personal_head": False, "fine_tuning_epochs": epochs} for epochs in (0, 40)]
    fleet = fleet_for(QUICK + "1", ONE_DEVICE + "latecomers = 1", "images = 48")
    _, plain, tuned = simulate(backend, fleet, "local", endings, batch_size=12)
    assert plain.generic_accuracy is None and tuned.tiers["only"].macs_share <= 1 / 32
    assert plain.latecomer_accuracy < 0.6 < 0.9 < tuned.latecomer_accuracy


def test_a_run_cannot_be_started_twice_at_once(backend):
    fleet = fleet_for()
    with (
        open_simulation(plan_experiment(fleet, "fedavg", {}), backend, Path("out")),
        pytest.raises(StateError, match="running already"),
    ):
        simulate(backend, fleet)


def test_asynchronous_rounds_do_not_wait_for_a_slow_tier(backend):
    tiers = TIERS + "upload_mbps = 0.05"
    top = """devices_per_round = 2
        methods.waiting = { method = "fedfit" }
        methods.buffered.method = "fedfit"
        methods.buffered.policy = { asynchronous = true, over_selection = 1 }
    """
    fleet = fleet_for(top + QUICK + "6", tiers, FEW)
    waiting, buffered = (
        history_of(backend, fleet, name, batch_size=4) for name in ("waiting", "buffered")
    )
    assert waiting.total().updates == buffered.total().updates == 12
    assert buffered.now < waiting.now / 4


def test_a_median_holds_where_a_plain_mean_is_wrecked_by_one_device_in_five(backend):
    top = """
        methods.plain = { method = "fedavg", attack = { kind = "huge" }, policy = { clip = 0 } }
        methods.robust.method = "fedavg"
        methods.robust.attack.kind = "huge"
        methods.robust.policy.average = "median"
    """
    tier = ONE_DEVICE.replace("devices = 1", "devices = 5")
    short = {"min_steps": 12, "batch_size": 12}
    _, robust = simulate(backend, fleet_for(top + QUICK + "4", tier), "robust", **short)
    _, plain = simulate(backend, fleet_for(top + QUICK + "1", tier), "plain", **short)
    assert plain.generic_accuracy < 0.7 and robust.generic_accuracy > 0.9


def test_losing_races_for_a_spare_place_does_not_shrink_a_device(backend):
    tiers = ONE_DEVICE.replace("1/32", "1/8") + ONE_DEVICE.replace("1/32", "1/8").replace(
        "only", "slow"
    )
    top = "devices_per_round = 1\npolicy.over_selection = 1\n" + QUICK + "8"
    fleet = fleet_for(top, tiers + "speed = 8", FEW)
    slow = history_of(backend, fleet, "fedfit", upload_bits=32, batch_size=4).usage["slow"]
    spec = plan_experiment(fleet, "fedfit", {}).federation.to_spec()
    assert slow.tasks > slow.updates + 2
    assert slow.upload_bytes / slow.tasks > 4 * spec.layout.parameters(spec.ladder[3])
