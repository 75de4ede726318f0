"""What the worker can be asked to do. The app imports this too, so heavy imports stay inside."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edge_sdk.data.cache import SampleCache
from edge_sdk.data.examples import Examples, LocalSamples
from edge_sdk.engines import load_engine
from edge_sdk.learning.assignment import Assignment, Effort, Engine
from edge_sdk.learning.compression import compress
from edge_sdk.methods import DeviceHalf, device_half
from edge_sdk.personal.plan import (
    PersonalRequest,
    PersonalResult,
    ServingLimits,
    ServingPlan,
)
from edge_sdk.resources.kernel import peak_resident_bytes
from fedfit_core.formats import wire
from fedfit_core.messages.groups import GroupView, Phase
from fedfit_core.messages.protocol import ModelFacts, Task, UpdateReport
from fedfit_core.methods import method_named
from fedfit_core.model.ladder import overlap
from fedfit_core.model.slicing import slice_model
from fedfit_core.model.tensors import MAX_MAGNITUDE, Array
from fedfit_core.privacy.shells import Shells
from fedfit_core.support.errors import FormatError, WorkerError
from fedfit_core.support.records import OpenRecord
from fedfit_export.inputs import modality_of

if TYPE_CHECKING:
    from edge_sdk.data.sources import Source
    from edge_sdk.worker.link import Link
    from fedfit_core.messages.federation import FederationSpec


# Past this, the warm-up's one-off costs are too small a part to be worth a second pass.
_LONG_WARM_UP_SECONDS = 5.0
_MOST_TIMED_STEPS = 64
_TIMED_SECONDS = 0.15


class TrainingCost(OpenRecord):
    step_seconds: float
    overhead_seconds: float
    """The rest of a round: building the network, and encoding the update."""
    peak_bytes: int
    """Of the whole worker."""
    upload_bytes: int


@dataclass(frozen=True)
class RoundRequest:
    spec: FederationSpec
    task: Task
    offer: bytes
    images: LocalSamples
    memory: bytes | None = None
    remainder: bytes | None = None
    most_seconds: float = math.inf
    most_bytes: float = math.inf
    steps: int | None = None
    """By default, as many as the federation's settings give."""
    smaller: Sequence[bytes] | None = None
    """Only in a round of sums: each smaller rung, as it is served."""
    threads: int = 1
    engine: Engine = Engine.ONNX


@dataclass(frozen=True)
class TrainedRound:
    update: bytes
    memory: bytes | None
    remainder: bytes | None
    effort: Effort
    peak_bytes: int
    images: int = 0


def load_images(
    link: Link,
    spec: FederationSpec,
    cache: Path,
    sources: Sequence[Source],
    verify: bool = True,
    is_complete: bool = True,
) -> LocalSamples:
    images = SampleCache(cache, modality_of(spec.blueprint.image), spec.class_index)
    return images.load(sources, link.progress, verify=verify, is_complete=is_complete)


def start_engine(link: Link, engine: Engine) -> None:
    load_engine(engine)


def train(link: Link, request: RoundRequest) -> TrainedRound:
    finish_by = link.now() + request.most_seconds
    half, examples = device_half(request.spec), request.images.training.labelled()
    offer, facts = half.open_download(request.offer)
    work = Assignment(
        task=request.task,
        offer=offer,
        memory=wire.decode(request.memory)[0] if request.memory else None,
        examples=examples,
        steps=request.steps or half.settings.steps_for(len(examples)),
        link=link,
        finish_by=finish_by,
        hold_out=request.images.hold_out.labelled(),
        smaller=[half.open_download(served)[0] for served in request.smaller or ()],
        version=facts.version,
        threads=request.threads,
        engine=request.engine,
    )
    outcome = half.train(work) if request.smaller is None else half.sum_features(work)
    effort = outcome.effort
    _require_finite([effort.loss, *outcome.update.arrays.values()])
    # A round that was cut short counts for the images that it reached.
    images = outcome.images or min(len(examples), effort.steps * half.settings.batch_size)
    report = UpdateReport(
        images=max(1, images),
        steps=effort.steps,
        loss=effort.loss,
        seconds=effort.seconds,
        base_version=facts.version,
        roster_id=facts.roster_id,
        download_bytes=sum(map(len, (request.offer, *(request.smaller or ())))),
    )
    kept = wire.encode(outcome.memory) if outcome.memory else None
    upload, remainder = compress(
        outcome.update, report, half.settings, request.remainder, request.most_bytes
    )
    return TrainedRound(upload, kept, remainder, effort, peak_resident_bytes(), images)


def fine_tune(
    link: Link,
    spec: FederationSpec,
    rung: int,
    served: bytes,
    memory: bytes | None,
    examples: Examples,
    threads: int,
    engine: Engine,
) -> bytes:
    """The model that this device would personalise, cut to the rung and trained on its images."""
    half = device_half(spec)
    payload, _ = half.open_download(served)
    own = half.own_model(payload, wire.decode(memory)[0] if memory else None)
    source = own or half.shared_model(payload)
    widths = overlap(source.layout.widths, spec.ladder[rung])
    changes = {"learning_rate": half.settings.fine_tuning_rate, "schedule": "cosine"}
    settings = half.settings.model_copy(update=changes)
    task = Task(id=0, round=1, last_round=1, rung=rung, seed=spec.seed, seconds_left=0)
    steps = half.steps_to_fine_tune(examples)
    work = Assignment(task, payload, None, examples, steps, link, threads=threads, engine=engine)
    trained, _ = DeviceHalf(spec, settings).fit_plainly(slice_model(source, widths), work)
    _require_finite(trained.values())
    return wire.encode(wire.Payload.of(spec.layout, widths, trained))


def _require_finite(values: Iterable[Array | float]) -> None:
    if not all((np.abs(value) <= MAX_MAGNITUDE).all() for value in values):
        raise WorkerError("training diverged: the federation's learning rate may be too high")


def measure_training(
    link: Link, spec: FederationSpec, rung: int, threads: int = 1, engine: Engine = Engine.ONNX
) -> TrainingCost:
    """Rehearse a short round with the method's real code, on noise."""
    half, widths = device_half(spec), spec.ladder[rung]
    facts = ModelFacts(version=0, trained=False)
    offer = wire.encode(half.stand_in(widths), facts, half.settings.download_bits)
    examples = Examples.noise(half.settings.batch_size, spec.blueprint.image, len(spec.classes))
    images = LocalSamples(examples, examples)
    task = Task(id=0, round=1, last_round=None, rung=rung, seed=0, seconds_left=0)
    if not method_named(spec.method).needs_engine:
        stand_ins = map(half.served_stand_in, spec.ladder[rung + 1 :])
        smaller = [wire.encode(one, facts) for one in stand_ins]
        images = LocalSamples(examples, examples[:0])
        return _rehearse(
            link, RoundRequest(spec, task, offer, images, smaller=smaller, threads=threads)
        )[0]
    cycle = half.steps_to_measure(widths)

    remainder = None

    def rehearse(steps: int) -> TrainingCost:
        nonlocal remainder
        request = RoundRequest(
            spec, task, offer, images, None, remainder, steps=steps, threads=threads, engine=engine
        )
        cost, remainder = _rehearse(link, request)
        return cost

    cost = rehearse(cycle)
    if cycle * cost.step_seconds < _LONG_WARM_UP_SECONDS:
        cost = rehearse(cycle)
    # A few quick steps would say more about the first one, and about chance, than about a round.
    if (repeats := math.ceil(_TIMED_SECONDS / (cycle * cost.step_seconds))) > 1:
        cost = rehearse(min(repeats, -(-_MOST_TIMED_STEPS // cycle)) * cycle)
    return cost


def _rehearse(link: Link, request: RoundRequest) -> tuple[TrainingCost, bytes | None]:
    began = link.now()
    result = train(link, request)
    cost = TrainingCost(
        # Summing one batch stands for a step.
        step_seconds=result.effort.seconds / max(1, result.effort.steps),
        overhead_seconds=link.now() - began - result.effort.seconds,
        peak_bytes=result.peak_bytes,
        upload_bytes=len(result.update),
    )
    return cost, result.remainder


def public_keys(link: Link, secret: bytes) -> str:
    from fedfit_core.privacy.masking import Masker

    return Masker(secret).public_keys


def answer_group(
    link: Link, spec: FederationSpec, secret: bytes, view: GroupView, update: bytes | None
) -> bytes:
    """Raises `FormatError` if the view asks for what could expose the update."""
    from fedfit_core.privacy.masking import Masker

    if view.plan is None:
        raise FormatError("its group has no plan")
    masker, shells = Masker(secret), Shells(spec, view.plan)
    if view.phase == Phase.SHARE:
        return masker.shares(shells)
    if update is None:
        return masker.revealed(shells, view.sharers, view.survivors, view.share_messages)
    (payload, facts), rng = wire.decode(update), np.random.default_rng(masker.rounding_seed())
    loss = UpdateReport.model_validate(facts).loss
    plain = shells.encode(masker.place_in(shells), payload, loss, rng)
    return masker.masked(shells, view.sharers, plain)


def plan_serving(
    link: Link, spec: FederationSpec, limits: ServingLimits, earlier: ServingPlan | None
) -> ServingPlan:
    from edge_sdk.personal import search

    return search.plan_serving(spec, limits, earlier)


def measure_personalising(link: Link, spec: FederationSpec, rung: int, int8: bool) -> int:
    """The worker's peak memory after personalising, cutting and quantising this size."""
    from edge_sdk.personal.personalise import rehearse

    rehearse(spec, rung, int8)
    return peak_resident_bytes()


def personalise(link: Link, request: PersonalRequest) -> tuple[PersonalResult, int]:
    """The result, and the worker's peak memory."""
    from edge_sdk.personal import personalise

    return personalise.personalise(request), peak_resident_bytes()
