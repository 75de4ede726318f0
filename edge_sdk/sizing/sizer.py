"""Pick the rung to train and the plan to serve, measure what that takes, and learn from rounds."""

import logging
import math
import statistics
from collections.abc import Mapping

from edge_sdk.budget import MEGABYTE, Budget
from edge_sdk.control import Control
from edge_sdk.methods import Effort, device_half
from edge_sdk.sizing.allowance import MEMORY_MARGIN, MemoryAllowance
from edge_sdk.sizing.costs import (
    SUGGESTION_ROOM,
    TIME_MARGIN,
    ServingLimits,
    ServingPlan,
    TrainingCost,
    macs_breach,
    round_up,
)
from edge_sdk.sizing.measurements import MeasurementCache, conditions_of
from edge_sdk.sizing.residue import Residue
from edge_sdk.status import Phase
from edge_sdk.worker import jobs
from edge_sdk.worker.link import Worker
from fedfit_core.errors import BudgetError, OutOfMemoryError
from fedfit_core.federation import FederationSpec
from fedfit_core.ladder import is_inside
from fedfit_core.protocol import DeviceProfile

logger = logging.getLogger(__name__)

# The rest of a round's deadline is for the download and the upload.
_DEADLINE_SHARE = 0.8
_MISSES_BEFORE_STEPPING_DOWN = 2
_PACES_KEPT = 3

# An update's header also holds its report, whose digits vary.
_REPORT_SLACK_BYTES = 40

# The libraries that any two of the app, training and personalising have in common.
_SHARED_BYTES = 45 * MEGABYTE


class Sizer:
    def __init__(
        self,
        spec: FederationSpec,
        budget: Budget,
        threads: int,
        profile: DeviceProfile,
        cache: MeasurementCache,
        worker: Worker,
        control: Control,
    ) -> None:
        self._spec, self._layout, self._budget, self._threads = spec, spec.layout, budget, threads
        self._cache, self._worker, self._control = cache, worker, control
        self._settings = device_half(spec).settings
        self._memory = MemoryAllowance.of(budget, profile, spec.layout)
        self._residue = Residue(worker)
        self._smallest = len(spec.ladder) - 1
        self._training_rung = self._source_rung = self._smallest
        self._sharing_failed = self._has_trained = False
        self.observe(profile)

    def observe(self, profile: DeviceProfile) -> None:
        """Switch to the measurements that belong to the device's present conditions."""
        self._cpu_features = profile.cpu_features
        self._known = self._cache.under(conditions_of(self._spec, profile, self._threads))

    def training_rung(self, samples: int, deadline_seconds: float) -> int:
        """The largest that fits. It climbs, so that measuring itself keeps to the budget."""
        steps = self._settings.steps_for(samples)
        breach = self._training_breach(self._smallest, steps)
        if breach and breach.field == "round_seconds":
            # One slow moment must not refuse a budget, still less for as long as it is cached.
            del self._known.training[self._smallest]
            breach = self._training_breach(self._smallest, steps)
        if breach:
            raise breach
        rung = self._smallest
        while rung > self._known.training_ceiling:
            try:
                if self._training_breach(rung - 1, steps):
                    break
            except OutOfMemoryError:
                self.step_down_training(rung - 1, "ran out of memory")
                break
            if self._round_seconds(rung - 1, steps) > _DEADLINE_SHARE * deadline_seconds:
                break
            rung -= 1
        self._training_rung = rung
        return rung

    def prepare_training(self, rung: int) -> None:
        self._residue.prepare_training(rung, alone=not self._may_share())

    def time_limit(self, rung: int, seconds_left: float) -> float:
        """The seconds after which training must stop short."""
        seconds = min(self._budget.round_seconds or math.inf, _DEADLINE_SHARE * seconds_left)
        return 0.97 * seconds - self._training_cost(rung).overhead_seconds

    def prepare_light_work(self) -> None:
        self._residue.prepare_light_work(alone=not self._may_share())

    def serving_plan(self, *, has_images: bool) -> tuple[ServingPlan, int]:
        """The plan, and the rung to download for it."""
        budget = self._budget
        limits = ServingLimits(
            threads=self._threads,
            rung=self._largest_to_personalise(),
            latency_ms=budget.latency_ms,
            file_bytes=budget.file_bytes,
            macs_fraction=budget.macs_fraction,
            int8=budget.int8,
            cpu_features=self._cpu_features,
        )
        self.prepare_light_work()
        plan = self._worker.run(jobs.plan_serving, self._spec, limits, self._known.serving)
        if plan != self._known.serving:
            self._known.serving = plan
            self._cache.save()
        if self._spec.origin.repaired and not has_images:
            # With nothing to repair on, only the coordinator's own sizes are any good.
            plan = plan.on_the_ladder(self._spec.ladder)
        # The next size up is the best to cut from, and the cheapest to download.
        ladder = enumerate(self._spec.ladder)
        self._source_rung = max(rung for rung, widths in ladder if is_inside(plan.largest, widths))
        return plan, self._source_rung

    def memory_limit_mb(self) -> float:
        """The app's budget, or else the share that the SDK allows itself."""
        return self._memory.total_bytes / MEGABYTE

    def memory_mb(self, worker_bytes: int, rung: int) -> float:
        """The worker's measured peak, and an estimate for the SDK in the app."""
        return self._memory.needed(worker_bytes / MEMORY_MARGIN, self._spec.ladder[rung]) / MEGABYTE

    def learn_from_round(self, rung: int, effort: Effort, peak_bytes: int) -> None:
        known, cost = self._known, self._training_cost(rung)
        self._has_trained = True
        pace = effort.seconds / effort.steps / cost.step_seconds
        known.paces = [*known.paces, pace][-_PACES_KEPT:]
        if self._residue.inflates(rung):
            self._sharing_failed |= (
                self._memory_breach(peak_bytes / MEMORY_MARGIN, rung) is not None
            )
        elif peak_bytes > MEMORY_MARGIN * cost.peak_bytes:
            truer = {"peak_bytes": round(peak_bytes / MEMORY_MARGIN)}
            known.training[rung] = cost.model_copy(update=truer)
        self._cache.save()

    def learn_from_personalising(self, rung: int, peak_bytes: int) -> None:
        if self._residue.holds_torch:
            breach = self._memory_breach(peak_bytes / MEMORY_MARGIN, self._training_rung)
            self._sharing_failed |= breach is not None
        elif breach := self._light_breach(peak_bytes / MEMORY_MARGIN, rung):
            logger.warning("personalising needed about memory_mb=%g", breach.smallest)
            self.step_down_serving(rung)

    def learn_from_upload(self, rung: int, *, missed_deadline: bool) -> None:
        known = self._known
        misses = known.missed_deadlines + 1 if missed_deadline else 0
        if misses >= _MISSES_BEFORE_STEPPING_DOWN:
            self.step_down_training(rung, "keeps missing the deadline")
        elif misses != known.missed_deadlines:
            known.missed_deadlines = misses
            self._cache.save()

    def step_down_training(self, rung: int, reason: str) -> bool:
        """False if there is no smaller size."""
        self._residue.clear()
        if rung == self._smallest:
            return False
        logger.warning("training rung %d %s; stepping down to rung %d", rung, reason, rung + 1)
        self._known.training_ceiling, self._known.missed_deadlines = rung + 1, 0
        self._cache.save()
        return True

    def step_down_serving(self, rung: int) -> bool:
        self._residue.clear()
        if rung == self._smallest:
            return False
        logger.warning("personalising rung %d needs too much memory; stepping down", rung)
        self._known.serving_ceiling = rung + 1
        self._cache.save()
        return True

    def _training_breach(self, rung: int, steps: int) -> BudgetError | None:
        budget = self._budget
        if breach := macs_breach(self._layout, self._spec.ladder[rung], budget.macs_fraction):
            return breach
        peaks = {known: cost.peak_bytes for known, cost in self._known.training.items()}
        expected = self._expected_peak(peaks, rung, self._settings.batch_size)
        if rung != self._smallest and (breach := self._memory_breach(expected, rung)):
            return breach
        cost = self._training_cost(rung)
        upload_bytes = cost.upload_bytes + _REPORT_SLACK_BYTES
        if budget.upload_bytes and upload_bytes > budget.upload_bytes:
            return BudgetError("upload_bytes", budget.upload_bytes, upload_bytes)
        seconds = self._round_seconds(rung, steps) / TIME_MARGIN
        # Once rounds are under way, a slow spell cuts them short instead of ending the run.
        is_last_resort = rung == self._smallest and self._has_trained
        if budget.round_seconds and seconds > budget.round_seconds and not is_last_resort:
            needed = round_up(SUGGESTION_ROOM * seconds)
            return BudgetError("round_seconds", budget.round_seconds, needed)
        return self._memory_breach(cost.peak_bytes, rung)

    def _training_cost(self, rung: int) -> TrainingCost:
        if rung not in self._known.training:
            self._control.report(Phase.MEASURING, f"timing training steps at rung {rung}")
            self._residue.prepare_training(rung, alone=True)
            self._known.training[rung] = self._worker.run(jobs.measure_training, self._spec, rung)
            self._cache.save()
        return self._known.training[rung]

    def _round_seconds(self, rung: int, steps: int) -> float:
        cost, paces = self._training_cost(rung), self._known.paces
        pace = statistics.median(paces) if len(paces) > 1 else 1.0
        return cost.overhead_seconds + steps * cost.step_seconds * pace

    def _largest_to_personalise(self) -> int:
        known = self._known
        if not self._light_breach(self._personalising_bound(0), 0):
            return known.serving_ceiling
        fitting = None
        for rung in range(self._smallest, known.serving_ceiling - 1, -1):
            expected = self._expected_peak(known.personalising_bytes, rung, 1)
            if fitting is not None and self._light_breach(expected, rung):
                break
            try:
                peak = self._personalising_peak(rung)
            except OutOfMemoryError:
                if not self.step_down_serving(rung):
                    raise
                break
            if breach := self._light_breach(peak, rung):
                if fitting is None:
                    raise breach
                break
            fitting = rung
        return self._smallest if fitting is None else fitting

    def _personalising_peak(self, rung: int) -> int:
        peaks, budget = self._known.personalising_bytes, self._budget
        if rung not in peaks:
            self._residue.clear()
            self._residue.prepare_light_work(alone=True)
            int8 = budget.int8 and bool(budget.latency_ms or budget.file_bytes)
            peaks[rung] = self._worker.run(jobs.measure_personalising, self._spec, rung, int8)
            self._cache.save()
        return peaks[rung]

    def _personalising_bound(self, rung: int) -> float:
        """Generous, so that a device with memory to spare need not measure it."""
        widths = self._spec.ladder[rung]
        values = 24 * self._layout.parameters(widths) + 8 * self._layout.activations(widths)
        return 110 * MEGABYTE + 4 * values

    def _expected_peak(self, peaks: Mapping[int, int], rung: int, batch_size: int) -> float:
        """Measured, or else extrapolated from smaller rungs. Zero while there is no telling."""
        if rung in peaks:
            return peaks[rung]
        if rung + 1 == self._smallest or not {rung + 1, self._smallest} <= peaks.keys():
            return 0
        low, last, wanted = (
            batch_size * self._layout.activations(widths) + 4 * self._layout.parameters(widths)
            for widths in (self._spec.ladder[index] for index in (self._smallest, rung + 1, rung))
        )
        slope = (peaks[rung + 1] - peaks[self._smallest]) / (last - low)
        return peaks[rung + 1] + slope * (wanted - last)

    def _memory_breach(self, worker_bytes: float, rung: int) -> BudgetError | None:
        return self._memory.breach(worker_bytes, self._spec.ladder[min(rung, self._source_rung)])

    def _light_breach(self, worker_bytes: float, rung: int) -> BudgetError | None:
        """A worker without torch maps the same libraries as the app, and they count once."""
        return self._memory.breach(worker_bytes - _SHARED_BYTES, self._spec.ladder[rung])

    def _may_share(self) -> bool:
        """Whether there is room for one worker to hold torch and ONNX Runtime at once."""
        cost = self._known.training.get(self._training_rung)
        if cost is None or self._sharing_failed:
            return False
        both = cost.peak_bytes + self._personalising_bound(self._source_rung) - _SHARED_BYTES
        return self._memory_breach(both, self._training_rung) is None
