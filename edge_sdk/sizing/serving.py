"""Pick the size to predict with, from among those that there is memory to personalise."""

import logging

from edge_sdk import jobs
from edge_sdk.personal.plan import ServingLimits, ServingPlan
from edge_sdk.sizing.measurements import MEMORY_MARGIN
from edge_sdk.sizing.measuring import Measurer
from fedfit_core.support.errors import OutOfMemoryError

logger = logging.getLogger(__name__)


class ServingSizer:
    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer

    def plan(self, *, has_images: bool) -> tuple[ServingPlan, int]:
        """The plan, and the rung to download for it."""
        measurer, budget, spec = self._measurer, self._measurer.budget, self._measurer.spec
        measurer.observe()
        limits = ServingLimits(
            threads=measurer.threads,
            rung=self._largest_to_personalise(),
            latency_ms=budget.latency_ms,
            file_bytes=budget.file_bytes,
            macs_fraction=budget.macs_fraction,
            int8=budget.int8,
            cpu_features=measurer.cpu_features,
        )
        measurer.prepare_light_work()
        plan = measurer.worker.run(jobs.plan_serving, spec, limits, measurer.known.serving)
        if plan != measurer.known.serving:
            measurer.known.serving = plan
            measurer.save()
        if spec.origin.repaired and not has_images:
            # With nothing to repair on, only the coordinator's own sizes are any good.
            plan = plan.on_the_ladder(spec.ladder)
        # The next size up is the best to cut from, and the cheapest to download.
        measurer.serving_rung = spec.rung_around(plan.largest)
        return plan, measurer.serving_rung

    def learn_from_personalising(self, rung: int, peak_bytes: int) -> None:
        measurer = self._measurer
        if measurer.worker_memory.holds_engine:
            measurer.learn_from_sharing(peak_bytes, measurer.training_rung)
        elif breach := measurer.personalising_breach(peak_bytes / MEMORY_MARGIN, rung):
            logger.warning("personalising needed about memory_mb=%g", breach.smallest)
            self.step_down(rung)

    def step_down(self, rung: int) -> bool:
        """False if there is no smaller size."""
        measurer = self._measurer
        measurer.worker_memory.clear()
        if rung == measurer.smallest:
            return False
        logger.warning("personalising rung %d needs too much memory; stepping down", rung)
        measurer.known.serving_ceiling = rung + 1
        measurer.save()
        return True

    def _largest_to_personalise(self) -> int:
        measurer, rung = self._measurer, self._measurer.smallest
        full = measurer.spec.full_rung
        top = max(measurer.known.serving_ceiling, full)
        if not measurer.personalising_breach(measurer.personalising_bound(full), full):
            return top
        if breach := measurer.personalising_breach(measurer.personalising_peak(rung), rung):
            raise breach
        while rung > top and self._fits(rung - 1):
            rung -= 1
        return rung

    def _fits(self, rung: int) -> bool:
        measurer = self._measurer
        expected = measurer.expected_peak(measurer.known.personalising_bytes, rung, batch_size=1)
        if measurer.personalising_breach(expected, rung):
            return False
        try:
            return measurer.personalising_breach(measurer.personalising_peak(rung), rung) is None
        except OutOfMemoryError:
            self.step_down(rung)
            return False
