"""All that a run asks about sizes, and all that it tells of how they did. Each is one call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from edge_sdk.budget import Budget
from edge_sdk.learners.base import TrainedRound
from edge_sdk.learning.fit import Engine
from edge_sdk.personal.plan import ServingPlan
from edge_sdk.sizing.measurements import MeasurementCache
from edge_sdk.sizing.measuring import Measurer
from edge_sdk.sizing.serving import ServingSizer
from edge_sdk.sizing.training import TrainingSizer
from edge_sdk.worker.link import Worker
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Costs, DeviceProfile
from fedfit_export import ModelInfo


class RoundLimits(NamedTuple):
    starts_at: float
    """When the worker was ready. Its own start is no part of a round's time."""
    seconds: float
    upload_bytes: float


class Sizer:
    def __init__(
        self,
        spec: FederationSpec,
        budget: Budget,
        threads: int,
        cache_file: Path,
        worker: Worker,
        read_profile: Callable[[], DeviceProfile],
        clock: Callable[[], float],
        on_measuring: Callable[[str], None],
        engines: Sequence[Engine],
    ) -> None:
        self._read_profile, self._clock = read_profile, clock
        self._measurer = measurer = Measurer(
            spec,
            budget,
            threads,
            read_profile(),
            MeasurementCache(cache_file),
            worker,
            on_measuring,
            engines,
        )
        self._training, self._serving = TrainingSizer(measurer), ServingSizer(measurer)
        limits = asdict(budget) | {"memory_mb": measurer.memory_limit_mb()}
        self.limits = Costs(
            **{key: limits[key] and min(limits[key], 1e18) for key in Costs.model_fields}
        )
        self.used = Costs()
        """By the last round, and by the model in use."""

    @property
    def engine(self) -> Engine | None:
        """None if this device has none that can run the method."""
        return self._measurer.engine if self._measurer.engines else None

    def training_rung(self, image_count: int, deadline_seconds: float) -> int:
        self._measurer.observe(self._read_profile())
        return self._training.rung(image_count, deadline_seconds)

    def before_round(self, rung: int, lease_ends_at: float) -> RoundLimits:
        self.before_training(rung)
        now = self._clock()
        seconds = self._training.time_limit(rung, lease_ends_at - now)
        return RoundLimits(now, seconds, self.limits.upload_bytes or math.inf)

    def after_round(self, rung: int, trained: TrainedRound, seconds: float) -> None:
        memory_mb = self._measurer.memory_mb(trained.peak_bytes, rung)
        self._use(memory_mb=memory_mb, round_seconds=seconds, upload_bytes=len(trained.update))
        self._training.learn_from_round(rung, trained.metrics, trained.peak_bytes)

    def after_upload(self, rung: int, *, missed_deadline: bool) -> None:
        self._training.learn_from_upload(rung, missed_deadline=missed_deadline)

    def can_train_smaller(self, rung: int) -> bool:
        """After the worker has run out of memory at this rung, which is then given up."""
        return self._training.step_down(rung, "ran out of memory")

    def serving_plan(self, *, has_images: bool) -> tuple[ServingPlan, int]:
        """The plan, and the rung to download for it."""
        self._measurer.observe(self._read_profile())
        return self._serving.plan(has_images=has_images)

    def can_personalise_smaller(self, rung: int) -> bool:
        return self._serving.step_down(rung)

    def after_personalising(
        self, rung: int, peak_bytes: int, plan: ServingPlan, model: ModelInfo, file_bytes: int
    ) -> None:
        size = plan.int8 if plan.int8 and model.precision == "int8" else plan.float32
        share = model.macs / self._measurer.spec.layout.macs()
        self._use(latency_ms=size.latency_ms, file_bytes=file_bytes, macs_fraction=share)
        self._serving.learn_from_personalising(rung, peak_bytes)

    def before_training(self, rung: int) -> None:
        """Starts the worker afresh if what it holds would break the memory budget."""
        self._measurer.prepare_training(rung)

    def before_light_work(self) -> None:
        self._measurer.prepare_light_work()

    def _use(self, **costs: float | None) -> None:
        self.used = Costs(**self.used.model_dump() | costs)
