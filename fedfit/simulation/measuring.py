"""Score the ONNX file that a simulated device would give its app."""

from collections.abc import Mapping

import numpy as np
from pydantic import JsonValue

from edge_sdk.data.examples import Examples
from edge_sdk.personal.scoring import score
from edge_sdk.worker.link import Link
from fedfit.simulation.device import SimulatedDevice, World
from fedfit.simulation.fleet import Member
from fedfit.simulation.results import DeviceScore
from fedfit_core.messages.federation import FederationSpec
from fedfit_export import Predictor


def score_device(
    world: World,
    spec: FederationSpec,
    member: Member,
    ending: Mapping[str, JsonValue] | None,
    *,
    on_absent: bool,
) -> DeviceScore:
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
        parameter_share=full.parameters(widths) / full.parameters(),
    )


def _test(link: Link, file: bytes, examples: Examples) -> tuple[float, dict[str, int]]:
    return score(file, examples, threads=1).accuracy, Predictor(file).info.widths
