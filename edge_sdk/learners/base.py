"""What every learner does. `fit` and `rehearse` run in the worker, and the rest in the app."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from edge_sdk.data.examples import Examples, LocalSamples
from edge_sdk.learning.batching import History
from edge_sdk.learning.compression import compress
from edge_sdk.learning.features import FeatureStore
from edge_sdk.learning.fit import Engine, FitConfig, FitResult, Metrics
from edge_sdk.learning.teacher import TeacherFiles
from edge_sdk.methods import DeviceHalf
from edge_sdk.state.saved import Kept, PendingUpdate
from edge_sdk.worker.link import Link, peak_resident_bytes
from fedfit_core.formats import wire
from fedfit_core.messages.batches import Members
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Learner, ModelFacts, Task, UpdateReport
from fedfit_core.model.tensors import MAX_MAGNITUDE, Array
from fedfit_core.support.errors import WorkerError
from fedfit_core.support.records import OpenRecord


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
    global_model: bytes
    images: LocalSamples
    memory: bytes | None = None
    error_feedback: bytes | None = None
    most_seconds: float = math.inf
    most_bytes: float = math.inf
    steps: int | None = None
    """By default, as many as the federation's settings give."""
    threads: int = 1
    engine: Engine = Engine.ONNX
    backbones: Sequence[bytes] = ()
    """Those that the download names."""
    features: FeatureStore | None = None
    teacher: TeacherFiles | None = None
    download_bytes: int = 0
    history: History = History()  # noqa: RUF009
    family: str | None = None


@dataclass(frozen=True)
class TrainedRound:
    update: bytes
    memory: bytes | None
    error_feedback: bytes | None
    metrics: Metrics
    peak_bytes: int
    images: int = 0
    batches: tuple[Members, ...] = ()


class DeviceLearner(ABC):
    """By default an update counts in its own round, and the coordinator then lets it go."""

    name: ClassVar[Learner]
    takes_steps: ClassVar[bool] = False
    """If so, it runs on an engine, and each round learns more from the same samples."""
    can_withdraw: ClassVar[bool] = False
    """Whether the coordinator keeps its batches apart, so that each can be taken back."""

    def __init__(self, half: DeviceHalf[Any]) -> None:
        self.half, self.spec = half, half.spec

    @abstractmethod
    def compute(
        self, request: RoundRequest, work: FitConfig, facts: ModelFacts
    ) -> FitResult | None:
        """None if there is nothing to add to the last update."""

    @abstractmethod
    def rehearse(self, link: Link, rung: int, threads: int, engine: Engine) -> TrainingCost:
        """A short round with the real code, on noise."""

    def fit(self, link: Link, request: RoundRequest) -> TrainedRound | None:
        finish_by = link.now() + request.most_seconds
        settings, examples = self.half.settings, request.images.training.labelled()
        global_model, facts = self.half.open_download(request.global_model)
        work = FitConfig(
            task=request.task,
            global_model=global_model,
            memory=wire.decode(request.memory)[0] if request.memory else None,
            examples=examples,
            steps=request.steps or settings.steps_for(len(examples)),
            link=link,
            finish_by=finish_by,
            hold_out=request.images.hold_out.labelled(),
            threads=request.threads,
            engine=request.engine,
        )
        if (outcome := self.compute(request, work, facts)) is None:
            return None
        metrics, images = outcome.metrics, outcome.images or len(examples)
        require_finite([metrics.loss, *outcome.update.arrays.values()])
        # A round that was cut short counts for the images that it reached.
        reached = outcome.images or min(images, metrics.steps * settings.batch_size)
        report = UpdateReport(
            images=max(1, reached),
            steps=metrics.steps,
            loss=metrics.loss,
            seconds=metrics.seconds,
            base_version=facts.version,
            roster_id=facts.roster_id,
            download_bytes=request.download_bytes or len(request.global_model),
            family=request.family if self.can_withdraw else None,
            members=outcome.batches if self.can_withdraw else (),
        )
        kept = wire.encode(outcome.memory) if outcome.memory else None
        upload, error_feedback = compress(
            outcome.update, report, settings, request.error_feedback, request.most_bytes
        )
        return TrainedRound(
            upload, kept, error_feedback, metrics, peak_resident_bytes(), images, outcome.batches
        )

    def has_enough(self, examples: Examples) -> bool:
        """To take part in a round."""
        return True

    def can_send(self, rung: int, most_bytes: float) -> bool:
        """False only for a learner that the device was not sized for."""
        return True

    def has_new_samples(self, kept: Kept, fingerprint: str) -> bool:
        return fingerprint not in ("", (kept.source or "").partition("/")[2])

    def is_up_to_date(self, kept: Kept, source: str) -> bool:
        """Whether the coordinator keeps an update that these samples would only give again."""
        return False

    def is_lost(self, kept: Kept, standing_digest: str | None) -> bool:
        """Whether the coordinator lacks an update that it should keep, as after a restore."""
        return False

    def after_forgetting(self, pending: PendingUpdate) -> PendingUpdate | None:
        """None if it should be made again, without a sample that has gone."""
        return pending

    def _stand_in(self, rung: int, global_model: wire.Payload, **facts: Any) -> RoundRequest:
        spec, settings = self.spec, self.half.settings
        noise = Examples.noise(settings.batch_size, spec.blueprint.image, len(spec.classes))
        task = Task(
            id=0, round=1, last_round=None, rung=rung, seed=0, seconds_left=0, learner=self.name
        )
        known = ModelFacts(version=0, trained=False, **facts)
        hold_out = noise if self.takes_steps else noise[:0]
        download = wire.encode(global_model, known, settings.download_bits)
        return RoundRequest(spec, task, download, LocalSamples(noise, hold_out))

    def _timed(self, link: Link, request: RoundRequest) -> tuple[TrainingCost, bytes | None]:
        began = link.now()
        if (result := self.fit(link, request)) is None:
            raise WorkerError("a rehearsal gave no update")
        cost = TrainingCost(
            # The statistics of one batch stand for a step.
            step_seconds=result.metrics.seconds / max(1, result.metrics.steps),
            overhead_seconds=link.now() - began - result.metrics.seconds,
            peak_bytes=result.peak_bytes,
            upload_bytes=len(result.update),
        )
        return cost, result.error_feedback


def require_finite(values: Iterable[Array | float]) -> None:
    if not all((np.abs(value) <= MAX_MAGNITUDE).all() for value in values):
        raise WorkerError("training diverged: the federation's learning rate may be too high")
