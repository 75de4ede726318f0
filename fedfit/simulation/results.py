"""Score each device's model, and sum a run up in the figures of its JSON."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from pydantic import JsonValue

from edge_sdk.data.examples import Examples
from edge_sdk.personal.scoring import score
from edge_sdk.worker.link import Link
from fedfit.simulation.checkpoints import CurvePoint, History, Usage
from fedfit.simulation.device import SimulatedDevice, World
from fedfit.simulation.experiment import Experiment
from fedfit.simulation.fleet import Member
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.support.records import OpenRecord
from fedfit_export import Predictor


class DeviceScore(OpenRecord):
    name: str
    tier: str
    is_latecomer: bool
    images: int
    test_images: int
    accuracy: float
    absent_accuracy: float | None = None
    """On the classes that it has no image of."""
    guess_accuracy: float
    """Of always answering the commonest class among its training images."""
    widths: dict[str, int]
    macs_share: float
    parameter_share: float
    """Both of the full model's."""


class Figures(OpenRecord):
    """For a tier or for the fleet. None where there is no device or model to measure."""

    personal_accuracy: float | None
    generic_accuracy: float | None
    latecomer_accuracy: float | None
    absent_accuracy: float | None = None
    worst_tenth_accuracy: float | None
    latecomer_worst_tenth_accuracy: float | None
    weighted_accuracy: float | None
    guess_accuracy: float | None
    macs_share: float | None
    parameter_share: float | None
    usage: Usage


class RunResult(Figures):
    name: str
    method: str
    seed: int
    rounds: int
    settings: dict[str, JsonValue]
    simulated_seconds: float
    target_accuracy: float | None
    seconds_to_target: float | None
    tiers: dict[str, Figures]
    curve: list[CurvePoint]
    devices: list[DeviceScore]


def summarise(
    experiment: Experiment,
    settings: dict[str, JsonValue],
    history: History,
    scores: list[DeviceScore],
    generic: Sequence[DeviceScore],
) -> RunResult:
    scenario = experiment.fleet.scenario
    tiers = {
        tier.name: _figures(
            [score for score in scores if score.tier == tier.name],
            [score for score in generic if score.tier == tier.name],
            history.usage.get(tier.name, Usage()),
        )
        for tier in scenario.tiers
    }
    target = scenario.target_accuracy
    reached = (point for point in history.curve if target and point.personal_accuracy >= target)
    return RunResult(
        **dict(_figures(scores, generic, history.total())),
        name=experiment.name,
        method=experiment.federation.method,
        seed=scenario.seed,
        rounds=history.rounds_completed,
        settings=settings,
        simulated_seconds=history.now,
        target_accuracy=target,
        seconds_to_target=next((point.simulated_seconds for point in reached), None),
        tiers=tiers,
        curve=history.curve,
        devices=scores,
    )


def _figures(
    scores: Sequence[DeviceScore], generic: Sequence[DeviceScore], usage: Usage
) -> Figures:
    own = [score for score in scores if not score.is_latecomer]
    personal = [score.accuracy for score in own]
    late = [score.accuracy for score in scores if score.is_latecomer]
    return Figures(
        personal_accuracy=_mean(personal),
        generic_accuracy=_mean([score.accuracy for score in generic]),
        latecomer_accuracy=_mean(late),
        absent_accuracy=_mean([s.absent_accuracy for s in own if s.absent_accuracy is not None]),
        worst_tenth_accuracy=_worst_tenth(personal),
        latecomer_worst_tenth_accuracy=_worst_tenth(late),
        weighted_accuracy=fmean(personal, [score.test_images for score in own]) if own else None,
        guess_accuracy=_mean([score.guess_accuracy for score in own]),
        macs_share=_mean([score.macs_share for score in own or scores]),
        parameter_share=_mean([score.parameter_share for score in own or scores]),
        usage=usage,
    )


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _worst_tenth(values: Sequence[float]) -> float | None:
    return _mean(sorted(values)[: math.ceil(len(values) / 10)])


def score_device(
    world: World,
    spec: FederationSpec,
    member: Member,
    ending: Mapping[str, JsonValue] | None,
    *,
    on_absent: bool,
) -> DeviceScore:
    """Of the ONNX file that it would give its app."""
    dataset, share = world.experiment.fleet.dataset, member.share
    file = SimulatedDevice(world, member, ending).personal_model()
    test = dataset.examples(share.test)
    accuracy, widths = world.backend.run(_test, file, test)
    everything, full = world.experiment.fleet.onlookers[0].share.test, spec.layout
    absent = everything[~np.isin(dataset.labels[everything], dataset.labels[share.training])]
    absent_accuracy = None
    if on_absent and len(absent) and len(share.training):
        absent_accuracy, _ = world.backend.run(_test, file, dataset.examples(absent))
    commonest = np.bincount(dataset.labels[share.training], minlength=1).argmax()
    return DeviceScore(
        name=member.name,
        tier=member.tier.name,
        is_latecomer=member.is_latecomer,
        images=len(share.training),
        test_images=len(test),
        accuracy=accuracy,
        absent_accuracy=absent_accuracy,
        guess_accuracy=float(np.mean(test.labels == commonest)),
        widths=widths,
        macs_share=spec.macs_fraction(widths),
        parameter_share=spec.parameters(widths) / full.parameters(),
    )


def _test(link: Link, file: bytes, examples: Examples) -> tuple[float, dict[str, int]]:
    return score(file, examples, threads=1).accuracy, Predictor(file).info.widths
