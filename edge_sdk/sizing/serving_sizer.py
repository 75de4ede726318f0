"""Pick the size to predict with, from among those that there is memory to personalise."""

import logging

from edge_sdk.sizing.allowance import MEMORY_MARGIN
from edge_sdk.sizing.costs import ServingLimits, ServingPlan
from edge_sdk.sizing.gauge import Gauge
from edge_sdk.worker import jobs
from fedfit_core.errors import OutOfMemoryError
from fedfit_core.ladder import is_inside

logger = logging.getLogger(__name__)


class ServingSizer:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge

    def plan(self, *, has_images: bool) -> tuple[ServingPlan, int]:
        """The plan, and the rung to download for it."""
        gauge, budget, spec = self._gauge, self._gauge.budget, self._gauge.spec
        limits = ServingLimits(
            threads=gauge.threads,
            rung=self._largest_to_personalise(),
            latency_ms=budget.latency_ms,
            file_bytes=budget.file_bytes,
            macs_fraction=budget.macs_fraction,
            int8=budget.int8,
            cpu_features=gauge.cpu_features,
        )
        gauge.prepare_light_work()
        plan = gauge.worker.run(jobs.plan_serving, spec, limits, gauge.known.serving)
        if plan != gauge.known.serving:
            gauge.known.serving = plan
            gauge.save()
        if spec.origin.repaired and not has_images:
            # With nothing to repair on, only the coordinator's own sizes are any good.
            plan = plan.on_the_ladder(spec.ladder)
        # The next size up is the best to cut from, and the cheapest to download.
        ladder = enumerate(spec.ladder)
        gauge.serving_rung = max(rung for rung, widths in ladder if is_inside(plan.largest, widths))
        return plan, gauge.serving_rung

    def learn_from_personalising(self, rung: int, peak_bytes: int) -> None:
        gauge = self._gauge
        if gauge.residue.holds_torch:
            gauge.learn_from_sharing(peak_bytes, gauge.training_rung)
        elif breach := gauge.personalising_breach(peak_bytes / MEMORY_MARGIN, rung):
            logger.warning("personalising needed about memory_mb=%g", breach.smallest)
            self.step_down(rung)

    def step_down(self, rung: int) -> bool:
        """False if there is no smaller size."""
        gauge = self._gauge
        gauge.residue.clear()
        if rung == gauge.smallest:
            return False
        logger.warning("personalising rung %d needs too much memory; stepping down", rung)
        gauge.known.serving_ceiling = rung + 1
        gauge.save()
        return True

    def _largest_to_personalise(self) -> int:
        gauge, rung = self._gauge, self._gauge.smallest
        if not gauge.personalising_breach(gauge.personalising_bound(0), 0):
            return gauge.known.serving_ceiling
        if breach := gauge.personalising_breach(gauge.personalising_peak(rung), rung):
            raise breach
        while rung > gauge.known.serving_ceiling and self._fits(rung - 1):
            rung -= 1
        return rung

    def _fits(self, rung: int) -> bool:
        gauge = self._gauge
        expected = gauge.expected_peak(gauge.known.personalising_bytes, rung, batch_size=1)
        if gauge.personalising_breach(expected, rung):
            return False
        try:
            return gauge.personalising_breach(gauge.personalising_peak(rung), rung) is None
        except OutOfMemoryError:
            self.step_down(rung)
            return False
