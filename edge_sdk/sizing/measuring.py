"""Measure this device in its worker, and hold the results against its memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from edge_sdk import jobs
from edge_sdk.budget import MEGABYTE, Budget
from edge_sdk.learners import main_learner
from edge_sdk.learners.base import TrainingCost
from edge_sdk.learning.fit import Engine
from edge_sdk.sizing.measurements import (
    MEMORY_MARGIN,
    MeasurementCache,
    Measurements,
    MemoryAllowance,
    conditions_of,
)
from edge_sdk.worker.link import Worker
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Costs, DeviceProfile
from fedfit_core.support.errors import BudgetError

# The libraries that any two of the app, training and personalising have in common.
_SHARED_BYTES = 45 * MEGABYTE

# A rehearsal can peak 6% above its extrapolation, which is more than `MEMORY_MARGIN` covers.
_EXTRAPOLATION_MARGIN = 1.04


class WorkerMemory:
    """What earlier jobs left in the worker, whose memory does not shrink until it ends."""

    def __init__(self, worker: Worker, *, loads_engine: bool) -> None:
        self._worker, self._loads_engine = worker, loads_engine
        self._largest_rung: int | None = None
        self._did_light_work = False

    @property
    def holds_engine(self) -> bool:
        return self._largest_rung is not None

    def clear(self) -> None:
        self._worker.stop()
        self._largest_rung, self._did_light_work = None, False

    def inflates(self, rung: int) -> bool:
        """Whether the worker's peak may be above what training this rung needs."""
        return self._did_light_work or (
            self._largest_rung is not None and self._largest_rung < rung
        )

    def prepare_training(self, rung: int, engine: Engine, *, alone: bool) -> None:
        if alone and self.inflates(rung):
            self.clear()
        self._largest_rung = rung if self._largest_rung is None else min(rung, self._largest_rung)
        if self._loads_engine:
            self._worker.run(jobs.start_engine, engine)

    def prepare_light_work(self, *, alone: bool) -> None:
        """Before decoding, planning or personalising, none of which needs an engine."""
        if alone and self.holds_engine:
            self.clear()
        self._did_light_work = True


class Measurer:
    """Training and personalising take turns in one worker, so their sizers share one measurer."""

    def __init__(
        self,
        spec: FederationSpec,
        budget: Budget,
        threads: int,
        read_profile: Callable[[], DeviceProfile],
        cache: MeasurementCache,
        worker: Worker,
        on_measuring: Callable[[str], None],
        engines: Sequence[Engine] = (Engine.ONNX,),
    ) -> None:
        self.engines = engines
        self.spec, self.budget, self.threads, self.worker = spec, budget, threads, worker
        self._cache, self._on_measuring, self._read_profile = cache, on_measuring, read_profile
        self._memory = MemoryAllowance.of(budget, read_profile(), spec.layout, engines)
        limits = asdict(budget) | {"memory_mb": self._memory.total_bytes / MEGABYTE}
        self.limits = Costs(
            **{key: limits[key] and min(limits[key], 1e18) for key in Costs.model_fields}
        )
        self.used = Costs()
        """By the last round, and by the model in use."""
        self.worker_memory = WorkerMemory(worker, loads_engine=main_learner(spec).takes_steps)
        self.smallest = len(spec.ladder) - 1
        self.training_rung = self.serving_rung = self.smallest
        """What the sizers last chose to train, and to personalise from."""
        self._sharing_failed = False
        self.observe()

    def observe(self) -> None:
        """Switch to the measurements that belong to the device's present conditions."""
        profile = self._read_profile()
        self.cpu_features, self._free_disk_bytes = profile.cpu_features, profile.free_disk_bytes
        self.known = self._cache.under(
            conditions_of(self.spec, profile, self.threads, self.engines)
        )

    @property
    def engine(self) -> Engine:
        return self.known.engine or next(iter(self.engines), Engine.ONNX)

    def has_disk(self, size_bytes: int) -> bool:
        """With as much again to spare."""
        return self._free_disk_bytes is None or self._free_disk_bytes > 2 * size_bytes

    def save(self) -> None:
        self._cache.save()

    @contextmanager
    def trying(self, engine: Engine) -> Iterator[Measurements]:
        """Measure another engine on a blank sheet, which is not saved."""
        known = self.known
        self.known = trial = Measurements(
            taken_at=known.taken_at, engine=engine, training_ceiling=known.training_ceiling
        )
        self.worker_memory.clear()
        try:
            yield trial
        finally:
            self.known = known
            self.worker_memory.clear()

    def prepare_training(self, rung: int) -> None:
        """Starts the worker afresh if what it holds would break the memory budget."""
        self.worker_memory.prepare_training(rung, self.engine, alone=not self._may_share())

    def prepare_light_work(self) -> None:
        self.worker_memory.prepare_light_work(alone=not self._may_share())

    def learn_from_sharing(self, peak_bytes: int, rung: int) -> None:
        """`peak_bytes` is that of a worker which has done other work besides training `rung`."""
        if self.training_breach(peak_bytes / MEMORY_MARGIN, rung):
            self._sharing_failed = True

    def training_cost(self, rung: int) -> TrainingCost:
        """A round only reads what the teacher has stored, so it costs what the full CNN's does."""
        if (rung := max(rung, self.spec.full_rung)) not in self.known.training:
            self._on_measuring(
                f"timing training steps with {self.engine}, to find a size that fits"
            )
            self.worker_memory.prepare_training(rung, self.engine, alone=True)
            self.known.training[rung] = self.worker.run(
                jobs.measure_training, self.spec, rung, self.threads, self.engine
            )
            self.save()
        return self.known.training[rung]

    def personalising_peak(self, rung: int) -> int:
        peaks, budget = self.known.personalising_bytes, self.budget
        if rung not in peaks:
            self.worker_memory.clear()
            self.worker_memory.prepare_light_work(alone=True)
            int8 = budget.int8 and bool(budget.latency_ms or budget.file_bytes)
            peaks[rung] = self.worker.run(jobs.measure_personalising, self.spec, rung, int8)
            self.save()
        return peaks[rung]

    def personalising_bound(self, rung: int) -> float:
        """Generous, so that a device with memory to spare need not measure it."""
        layout, widths = self.spec.layout, self.spec.ladder[rung]
        values = 24 * layout.parameters(widths) + 8 * self.spec.activations(widths)
        return 110 * MEGABYTE + 4 * values

    def expected_peak(self, peaks: Mapping[int, int], rung: int, batch_size: int) -> float:
        """Measured, or else extrapolated from smaller rungs. Zero while there is no telling."""

        def values(index: int) -> int:
            layout, widths = self.spec.layout, self.spec.ladder[index]
            return batch_size * self.spec.activations(widths) + 4 * layout.parameters(widths)

        below, smallest = rung + 1, self.smallest
        if rung in peaks:
            return peaks[rung]
        if below == smallest or not {below, smallest} <= peaks.keys():
            return 0
        slope = (peaks[below] - peaks[smallest]) / (values(below) - values(smallest))
        return _EXTRAPOLATION_MARGIN * (peaks[below] + slope * (values(rung) - values(below)))

    def training_breach(self, worker_bytes: float, rung: int) -> BudgetError | None:
        return self._memory.breach(worker_bytes, self.spec.ladder[min(rung, self.serving_rung)])

    def personalising_breach(self, worker_bytes: float, rung: int) -> BudgetError | None:
        """A worker without torch maps the same libraries as the app, and they count once."""
        return self._memory.breach(worker_bytes - _SHARED_BYTES, self.spec.ladder[rung])

    def note_use(self, **costs: float | None) -> None:
        self.used = Costs(**self.used.model_dump() | costs)

    def memory_mb(self, worker_bytes: int, rung: int) -> float:
        """The worker's measured peak, and an estimate for the SDK in the app."""
        return self._memory.needed(worker_bytes / MEMORY_MARGIN, self.spec.ladder[rung]) / MEGABYTE

    def _may_share(self) -> bool:
        """Whether there is room for one worker to train and to personalise."""
        cost = self.known.training.get(self.training_rung)
        if cost is None or self._sharing_failed:
            return False
        both = cost.peak_bytes + self.personalising_bound(self.serving_rung) - _SHARED_BYTES
        return self.training_breach(both, self.training_rung) is None
