"""How sizes follow from costs. The costs are scripted here; benchmarks/budgets.py has real ones."""

from pathlib import Path

import pytest

from edge_sdk import Budget, BudgetError, InputError, OutOfMemoryError, jobs
from edge_sdk.learners.base import TrainingCost
from edge_sdk.learning.fit import Engine, Metrics
from edge_sdk.personal import search as serving
from edge_sdk.personal.plan import ServingLimits
from edge_sdk.resources import read_profile
from edge_sdk.sizing.measurements import (
    SDK_BYTES,
    MeasurementCache,
    MemoryAllowance,
    thread_allowance,
)
from edge_sdk.sizing.measuring import Measurer
from edge_sdk.sizing.serving import ServingSizer
from edge_sdk.sizing.training import TrainingSizer
from edge_sdk.worker.link import Link
from fedfit_core.messages.protocol import Battery
from fedfit_core.model.slicing import is_inside
from fedfit_core.support.errors import WorkerError
from tests.support.learning import spec_for

MB = 2**20
SPEC = spec_for()
LAPTOP = read_profile().model_copy(
    update={"cores": 8, "memory_bytes": 8000 * MB, "available_memory_bytes": 6000 * MB}
)
IMAGES = 100 * 32  # A hundred steps.


class ScriptedWorker:
    """A round at rung 0 takes 32 s and 8 MB of upload, halving with each rung."""

    def __init__(self, dies_at=None):
        self.measured, self.dies_at = [], dies_at

    def run(self, job, *args):
        if job is jobs.measure_personalising:
            return 70 * MB + 40 * MB // 2 ** args[1]
        if job is not jobs.measure_training:
            return None if job is jobs.start_engine else job(Link(), *args)
        self.measured.append(rung := args[1])
        if rung == self.dies_at:
            raise OutOfMemoryError("killed")
        widths = SPEC.ladder[rung]
        footprint = 32 * SPEC.layout.activations(widths) + 4 * SPEC.layout.parameters(widths)
        return TrainingCost(
            step_seconds=0.32 / 2**rung,
            overhead_seconds=0,
            peak_bytes=300 * MB + 300 * footprint,
            upload_bytes=8_000_000 // 2**rung,
        )

    def stop(self):
        pass


def measurer(worker=None, profile=LAPTOP, **budget):
    cache = MeasurementCache(Path("measured.json"))
    return Measurer(
        SPEC, Budget(**budget), 1, lambda: profile, cache, worker or ScriptedWorker(), print
    )


def sizer(*arguments, **budget):
    return TrainingSizer(measurer(*arguments, **budget))


def serving_sizer(**budget):
    return ServingSizer(measurer(**budget))


@pytest.mark.parametrize(
    ("budget", "deadline", "rung"),
    [
        ({}, 300, 0),
        ({}, 12, 2),
        ({}, 0.1, 5),
        ({"macs_fraction": 0.25}, 300, 2),
        ({"round_seconds": 9.5}, 300, 2),
        ({"round_seconds": 9.3}, 300, 3),
        ({"upload_bytes": 1_500_000}, 300, 3),
        ({"macs_fraction": 0.5, "round_seconds": 3}, 300, 4),
    ],
)
def test_the_largest_rung_within_every_limit_is_trained(budget, deadline, rung):
    assert sizer(**budget).rung(IMAGES, deadline) == rung


def test_a_rung_that_would_break_the_memory_budget_is_not_even_measured():
    worker = ScriptedWorker()
    assert sizer(worker, memory_mb=620).rung(IMAGES, 300) == 2
    assert worker.measured == [5, 4, 3, 2]


def test_a_rung_that_needs_a_little_more_than_expected_is_rehearsed_within_the_budget():
    class Steeper(ScriptedWorker):
        def run(self, job, *args):
            cost = super().run(job, *args)
            if job is jobs.measure_training:
                cost = cost.model_copy(update={"peak_bytes": peaks[args[1]]})
            return cost

    peaks = [ScriptedWorker().run(jobs.measure_training, SPEC, r).peak_bytes for r in range(6)]
    peaks[2] = round(1.07 * peaks[2])
    largest = set()
    for memory_mb in range(500, 680, 5):
        Path("measured.json").unlink(missing_ok=True)
        sizer(worker := Steeper(), memory_mb=memory_mb).rung(IMAGES, 300)
        assert SDK_BYTES + peaks[min(worker.measured)] <= memory_mb * MB
        largest.add(min(worker.measured))
    assert {3, 2} <= largest


@pytest.mark.parametrize(
    ("field", "value"),
    [("memory_mb", 200), ("round_seconds", 0.5), ("upload_bytes", 1000), ("macs_fraction", 0.01)],
)
def test_a_training_budget_that_nothing_fits_names_one_that_would(field, value):
    with pytest.raises(BudgetError, match=f"fits {field}={value}") as caught:
        sizer(**{field: value}).rung(IMAGES, 300)
    smallest = caught.value.smallest
    assert sizer(**{field: smallest}).rung(IMAGES, 300) in (4, 5)
    with pytest.raises(BudgetError):
        sizer(**{field: 0.75 * smallest}).rung(IMAGES, 300)


def test_measurements_are_cached_until_conditions_change():
    unplugged = LAPTOP.model_copy(update={"battery": Battery(percent=80, plugged_in=False)})
    throttled = LAPTOP.model_copy(update={"throttling": ("throttled",)})
    counts = []
    for profile in (LAPTOP, LAPTOP, unplugged, throttled, LAPTOP):
        sizer(worker := ScriptedWorker(), profile).rung(IMAGES, 300)
        counts.append(len(worker.measured))
    assert counts == [6, 0, 6, 0, 0]


def test_the_size_follows_the_pace_of_real_rounds_down_and_up_again():
    device, rungs = sizer(round_seconds=9.5), []
    for slowdown in (1, 1, 3, 3, 1, 1, 1):
        rungs.append(rung := device.rung(IMAGES, 300))
        device.learn_from_round(rung, Metrics(100, 0, slowdown * 32 / 2**rung), peak_bytes=0)
    assert rungs == [2, 2, 2, 2, 4, 4, 2]


def test_a_round_over_the_memory_budget_steps_down():
    device = TrainingSizer(shared := measurer(memory_mb=620))
    shared.prepare_training(device.rung(IMAGES, 300))
    device.learn_from_round(2, Metrics(100, 0, 8), peak_bytes=600 * MB)
    assert device.rung(IMAGES, 300) == 3


def test_running_out_of_memory_steps_down_and_is_remembered():
    assert sizer(ScriptedWorker(dies_at=1)).rung(IMAGES, 300) == 2
    assert sizer().rung(IMAGES, 300) == 2


def test_two_missed_deadlines_in_a_row_step_down():
    device, rungs = sizer(), []
    for missed in (True, False, True, True):
        device.learn_from_upload(0, missed_deadline=missed)
        rungs.append(device.rung(IMAGES, 300))
    assert rungs == [0, 0, 0, 1]


def test_memory_also_limits_the_size_that_is_personalised():
    assert serving_sizer().plan(has_images=True)[1] == 0
    assert serving_sizer(memory_mb=137).plan(has_images=True)[1] in (1, 2)
    with pytest.raises(BudgetError, match="memory_mb=100"):
        serving_sizer(memory_mb=100).plan(has_images=True)


@pytest.mark.parametrize(
    ("memory", "engine", "allowed"),
    [(8000, "onnx", 4000), (430, "onnx", 256), (906, "torch", 512), (430, "torch", 387)],
)
def test_the_default_memory_is_considerate_yet_enough_to_train(memory, engine, allowed):
    profile = LAPTOP.model_copy(update={"memory_bytes": memory * MB})
    assert MemoryAllowance.of(Budget(), profile, SPEC.layout, [engine]).total_bytes == allowed * MB
    assert (
        MemoryAllowance.of(Budget(memory_mb=10**6), profile, SPEC.layout, [engine]).total_bytes
        == memory * MB
    )


def test_the_default_is_half_of_the_cores():
    profiles = [LAPTOP.model_copy(update={"cores": cores}) for cores in (1, 4, 32)]
    assert [thread_allowance(Budget(), profile) for profile in profiles] == [1, 2, 4]
    assert [thread_allowance(Budget(threads=8), profile) for profile in profiles] == [1, 4, 8]


@pytest.mark.parametrize(
    "fields",
    [
        {"memory_mb": 0},
        {"latency_ms": float("nan")},
        {"threads": 1.5},
        {"macs_fraction": 50},
        {"file_bytes": "1"},
    ],
)
def test_a_nonsensical_budget_is_named(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Budget(**fields)


@pytest.mark.parametrize("limit", [9_000, 40_000, 330_000])
def test_a_file_limit_is_filled_between_rungs_and_int8_fits_more(limit):
    limits = ServingLimits(threads=1, rung=0, file_bytes=limit, int8=True)
    plan = serving.plan_serving(SPEC, limits)
    assert 0.7 * limit < len(serving.sample_file(SPEC, plan.float32.widths, limits, False)) <= limit
    if limit > 9_000:
        assert is_inside(plan.float32.widths, plan.int8.widths)
        assert len(serving.sample_file(SPEC, plan.int8.widths, limits, True)) <= limit


def test_a_serving_limit_that_nothing_fits_names_the_smallest_that_would():
    def plan(**limits):
        return serving.plan_serving(SPEC, ServingLimits(threads=1, rung=0, **limits))

    for field, value in (("file_bytes", 100), ("macs_fraction", 1e-4)):
        with pytest.raises(BudgetError) as caught:
            plan(**{field: value})
        assert set(plan(**{field: caught.value.smallest}).float32.widths.values()) == {4}
    with pytest.raises(BudgetError, match="latency_ms"):
        plan(latency_ms=1e-6)


def test_a_latency_plan_is_kept_until_the_device_changes_speed(monkeypatch):
    slowness, timed = [1.0], []

    def scripted(predictor, _seconds):
        timed.append(predictor.info)
        int8_penalty = 2 if predictor.info.precision == "int8" else 1
        return [int8_penalty * slowness[0] * predictor.info.macs / SPEC.layout.macs()]

    monkeypatch.setattr(serving, "time_predictions", scripted)
    limits = ServingLimits(threads=1, rung=0, latency_ms=0.4, int8=True)
    plan = serving.plan_serving(SPEC, limits)
    assert 0.28 < plan.float32.latency_ms <= 0.34 and plan.int8 is None
    timed.clear()
    assert (serving.plan_serving(SPEC, limits, plan), len(timed)) == (plan, 1)
    for factor in (2.0, 0.5):
        slowness[0] = factor
        assert 0.28 < serving.plan_serving(SPEC, limits, plan).float32.latency_ms <= 0.34


def test_earlier_rounds_do_not_excuse_an_impossible_round_time():
    earlier = sizer()
    earlier.learn_from_round(earlier.rung(IMAGES, 300), Metrics(100, 0, 32), peak_bytes=0)
    with pytest.raises(BudgetError, match="round_seconds"):
        sizer(round_seconds=0.01).rung(IMAGES, 300)


def test_personalising_over_the_memory_budget_steps_down():
    device = serving_sizer(memory_mb=300)
    device.learn_from_personalising(device.plan(has_images=True)[1], peak_bytes=290 * MB)
    assert device.plan(has_images=True)[1] == 1


def test_a_slow_small_size_does_not_hide_a_fast_larger_one(monkeypatch):
    def scripted(predictor, _seconds):
        return [0.1 if predictor.info.widths == SPEC.ladder[2] else 9]

    monkeypatch.setattr(serving, "time_predictions", scripted)
    plan = serving.plan_serving(SPEC, ServingLimits(threads=1, rung=0, latency_ms=1))
    assert plan.float32.widths == SPEC.ladder[2]


def test_one_slow_measurement_does_not_refuse_a_round_time():
    class SlowOnce(ScriptedWorker):
        def run(self, job, *args):
            cost = super().run(job, *args)
            is_first = job is jobs.measure_training and len(self.measured) == 1
            return cost.model_copy(update={"step_seconds": 9}) if is_first else cost

    assert sizer(SlowOnce(), round_seconds=1.5).rung(IMAGES, 300) == 5


class TwoEngines(ScriptedWorker):
    """Torch takes `ratio` times as long as the ONNX engine, and 200 MB more."""

    def __init__(self, ratio):
        super().__init__()
        self.ratio, self.engines = ratio, set()

    def run(self, job, *args):
        cost = super().run(job, *args)
        if job is not jobs.measure_training:
            return cost
        self.engines.add(args[3])
        if args[3] == Engine.ONNX:
            return cost.model_copy(update={"peak_bytes": 100 * MB})
        if self.ratio is None:
            raise WorkerError("the worker died of an illegal instruction")
        return cost.model_copy(update={"step_seconds": self.ratio * cost.step_seconds})


@pytest.mark.parametrize(
    ("ratio", "budget", "images", "engine", "rung", "tries_torch"),
    [
        (1.5, {}, IMAGES, "onnx", 0, True),
        (0.95, {}, IMAGES, "onnx", 0, True),
        (0.5, {}, IMAGES, "torch", 0, True),
        (None, {}, IMAGES, "onnx", 0, True),
        (0.5, {"round_seconds": 10}, IMAGES, "torch", 1, True),
        (0.5, {"round_seconds": 0.7}, IMAGES, "torch", 5, True),
        (0.5, {"memory_mb": 300}, IMAGES, "onnx", 0, False),
        (0.5, {"macs_fraction": 1 / 16}, 32, "onnx", 4, False),
    ],
)
def test_auto_takes_torch_only_where_it_measures_better(
    ratio, budget, images, engine, rung, tries_torch
):
    for is_first in (True, False):
        worker, cache = TwoEngines(ratio), MeasurementCache(Path("measured.json"))
        both = Measurer(
            SPEC,
            Budget(**budget),
            1,
            lambda: LAPTOP,
            cache,
            worker,
            print,
            (Engine.ONNX, Engine.TORCH),
        )
        assert (TrainingSizer(both).rung(images, 10**6), both.engine) == (rung, engine)
        assert (Engine.TORCH in worker.engines) == (tries_torch and is_first)


def test_an_engine_is_chosen_again_for_another_budget():
    for budget, engine in (({}, "torch"), ({"memory_mb": 300}, "onnx"), ({}, "torch")):
        cache, engines = MeasurementCache(Path("measured.json")), (Engine.ONNX, Engine.TORCH)
        both = Measurer(
            SPEC, Budget(**budget), 1, lambda: LAPTOP, cache, TwoEngines(0.5), print, engines
        )
        assert (TrainingSizer(both).rung(IMAGES, 10**6), both.engine) == (0, engine)
