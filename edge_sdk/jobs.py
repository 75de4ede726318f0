"""What the worker can be asked to do. The app imports this too, so heavy imports stay inside."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edge_sdk.data.cache import SampleCache
from edge_sdk.data.duplicates import duplicate_groups, linked_groups
from edge_sdk.data.examples import Examples, LocalSamples
from edge_sdk.engines import load_engine
from edge_sdk.learners import learners_of, main_learner
from edge_sdk.learners.base import RoundRequest, TrainedRound, TrainingCost, require_finite
from edge_sdk.learning.features import FeatureStore
from edge_sdk.learning.fit import Engine, FitConfig
from edge_sdk.methods import DeviceHalf, device_half
from edge_sdk.personal.plan import (
    PersonalRequest,
    PersonalResult,
    Served,
    ServingLimits,
    ServingPlan,
    Size,
)
from edge_sdk.worker.link import peak_resident_bytes
from fedfit_core.formats import wire
from fedfit_core.messages.groups import GroupView, Phase
from fedfit_core.messages.protocol import Task, UpdateReport
from fedfit_core.model.slicing import overlap, slice_model
from fedfit_core.model.tensors import Widths
from fedfit_core.privacy.mask_layout import MaskLayout
from fedfit_core.support.errors import FormatError
from fedfit_export.inputs import modality_of

if TYPE_CHECKING:
    from edge_sdk.data.sources import Source
    from edge_sdk.worker.link import Link
    from fedfit_core.messages.federation import FederationSpec


def load_samples(
    link: Link,
    spec: FederationSpec,
    cache: Path,
    sources: Sequence[Source],
    verify: bool = True,
    is_complete: bool = True,
    features: FeatureStore | None = None,
    backbones: Collection[str] = (),
    barred: Collection[int] = (),
) -> LocalSamples:
    """The features of a sample that has gone, or of a backbone that has, go too."""
    grouping = linked_groups if spec.privacy.epsilon else duplicate_groups
    images = SampleCache(cache, modality_of(spec.blueprint.image), spec.class_index, grouping)
    try:
        return images.load(
            sources, link.progress, verify=verify, is_complete=is_complete, barred=barred
        )
    finally:
        if features:
            features.keep_only(images.ids(), backbones)


def start_engine(link: Link, engine: Engine) -> None:
    load_engine(engine)


def train(link: Link, request: RoundRequest) -> TrainedRound | None:
    return learners_of(request.spec)[request.task.learner].fit(link, request)


def fine_tune(
    link: Link,
    spec: FederationSpec,
    rung: int,
    served: Served,
    memory: bytes | None,
    examples: Examples,
    threads: int,
    engine: Engine,
) -> bytes:
    """The model that this device would personalise, cut to the rung and trained on its images."""
    half = device_half(spec)
    payload, _ = half.open_download(*served)
    own = half.own_model(payload, wire.decode(memory)[0] if memory else None)
    source = own or half.shared_model(payload)
    widths = overlap(source.layout.widths, spec.ladder[rung])
    changes = {"learning_rate": half.settings.fine_tuning_rate, "schedule": "cosine"}
    settings = half.settings.model_copy(update=changes)
    task = Task(id=0, round=1, last_round=1, rung=rung, seed=spec.seed, seconds_left=0)
    steps = half.steps_to_fine_tune(examples)
    work = FitConfig(task, payload, None, examples, steps, link, threads=threads, engine=engine)
    trained, _ = DeviceHalf(spec, settings).fit_plainly(slice_model(source, widths), work)
    require_finite(trained.values())
    return wire.encode(wire.Payload.of(spec.layout, widths, trained))


def measure_training(
    link: Link, spec: FederationSpec, rung: int, threads: int = 1, engine: Engine = Engine.ONNX
) -> TrainingCost:
    return main_learner(spec).rehearse(link, rung, threads, engine)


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
    masker, masks = Masker(secret), MaskLayout(spec, view.plan)
    if view.phase == Phase.SHARE:
        return masker.shares(masks)
    if update is None:
        return masker.revealed(masks, view.sharers, view.survivors, view.share_messages)
    (payload, facts), rng = wire.decode(update), np.random.default_rng(masker.rounding_seed())
    loss = UpdateReport.model_validate(facts).loss
    plain = masks.encode(masker.place_in(masks), payload, loss, rng)
    return masker.masked(masks, view.sharers, plain)


def plan_serving(
    link: Link, spec: FederationSpec, limits: ServingLimits, earlier: ServingPlan | None
) -> ServingPlan:
    from edge_sdk.personal import search

    return search.plan_serving(spec, limits, earlier)


def plan_teacher(
    link: Link,
    spec: FederationSpec,
    sizes: Sequence[Widths],
    latency_ms: float | None,
    file_bytes: float | None,
    threads: int,
) -> Size | None:
    from edge_sdk.personal import search

    return search.plan_teacher(spec, sizes, latency_ms, file_bytes, threads)


def measure_personalising(link: Link, spec: FederationSpec, rung: int, int8: bool) -> int:
    """The worker's peak memory after personalising, cutting and quantising this size."""
    from edge_sdk.personal.personalise import rehearse

    rehearse(spec, rung, int8)
    return peak_resident_bytes()


def personalise(link: Link, request: PersonalRequest) -> tuple[PersonalResult, int]:
    """The result, and the worker's peak memory."""
    from edge_sdk.personal import personalise

    return personalise.personalise(request), peak_resident_bytes()
