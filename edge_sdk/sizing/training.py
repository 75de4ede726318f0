"""Pick the rung to train, and correct that from real rounds."""

import logging
import math
import statistics

from edge_sdk.budget import MEGABYTE
from edge_sdk.learning.fit import Metrics
from edge_sdk.personal.plan import SUGGESTION_ROOM, TIME_MARGIN, macs_breach, round_up
from edge_sdk.sizing.measurements import MEMORY_MARGIN
from edge_sdk.sizing.measuring import Measurer
from fedfit_core.formats import wire
from fedfit_core.methods import settings_of
from fedfit_core.methods.batches import batch_forms
from fedfit_core.support.errors import BudgetError, OutOfMemoryError, WorkerError

logger = logging.getLogger(__name__)

# The rest of a round's deadline is for the download and the upload.
_DEADLINE_SHARE = 0.8
_MISSES_BEFORE_STEPPING_DOWN = 2
_PACES_KEPT = 3

# Torch is not even measured where it cannot fit, or where loading it takes longer than a round.
_LEAST_TORCH_BYTES = 250 * MEGABYTE
_SHORT_ROUND_SECONDS = 1.5
_CLEARLY_FASTER = 0.85
_NOTHING_FITS = (math.inf, math.inf)

# An update's header also holds its report, whose digits vary.
_REPORT_SLACK_BYTES = 40


class TrainingSizer:
    def __init__(self, measurer: Measurer) -> None:
        self._measurer, self._budget = measurer, measurer.budget
        self._settings = settings_of(measurer.spec)
        self._has_trained = False
        # Under epsilon, one size's sums serve all.
        privacy = measurer.spec.privacy
        self._runs_every_size = self._settings.has_frozen_backbone and not privacy.epsilon

    def rung(self, image_count: int, deadline_seconds: float) -> int:
        """The largest that fits, with the engine that does best."""
        measurer, steps = self._measurer, self._settings.steps_for(image_count)
        if self._runs_every_size:
            # What one round has no time for goes in the next.
            steps, deadline_seconds = 1, math.inf
        measurer.observe()
        if len(measurer.engines) > 1:
            self._reconsider_engine(steps, deadline_seconds)
        measurer.training_rung = self._largest(steps, deadline_seconds)
        return measurer.training_rung

    def _reconsider_engine(self, steps: int, deadline_seconds: float) -> None:
        """A choice holds for its budget, and for as long as some size fits."""
        measurer, known = self._measurer, self._measurer.known
        if known.engine and (
            known.engine_budget != repr(self._budget)
            or self._outcome(steps, deadline_seconds) == _NOTHING_FITS
        ):
            if known.engine != measurer.engines[0]:
                measurer.worker_memory.clear()
                known.training, known.paces = {}, []
            known.engine = None
        if known.engine is None:
            self._choose_engine(steps, deadline_seconds)

    def _choose_engine(self, steps: int, deadline_seconds: float) -> None:
        """The heavier one has to reach a larger size, or be clearly faster at the same."""
        measurer, known, (light, heavy) = (
            self._measurer,
            self._measurer.known,
            self._measurer.engines,
        )
        if measurer.training_breach(_LEAST_TORCH_BYTES, measurer.smallest):
            return
        rung, seconds = self._outcome(steps, deadline_seconds)
        # A larger size that was measured and not taken may be within the other engine's reach.
        is_held_back = rung > known.training_ceiling and rung - 1 in known.training
        if seconds < _SHORT_ROUND_SECONDS and not is_held_back:
            return
        with measurer.trying(heavy) as trial:
            rival = self._outcome(steps, deadline_seconds)
        if rival < (rung, _CLEARLY_FASTER * seconds):
            known.engine, known.training, known.paces = heavy, trial.training, []
            known.training_ceiling = trial.training_ceiling
        elif (rung, seconds) != _NOTHING_FITS:
            known.engine = light
        known.engine_budget = repr(self._budget)
        measurer.save()

    def _outcome(self, steps: int, deadline_seconds: float) -> tuple[float, float]:
        """The rung that the engine reaches, and a round's seconds there."""
        try:
            rung = self._largest(steps, deadline_seconds)
        except BudgetError:
            return _NOTHING_FITS
        except WorkerError as error:
            logger.warning("cannot train with %s: %s", self._measurer.engine, error)
            return _NOTHING_FITS
        return rung, self._round_seconds(rung, steps)

    def _largest(self, steps: int, deadline_seconds: float) -> int:
        """It climbs, so that measuring itself keeps to the budget."""
        self._require_smallest(steps)
        measurer, rung = self._measurer, self._measurer.smallest
        top = max(measurer.known.training_ceiling, measurer.spec.full_rung)
        while rung > top and self._fits(rung - 1, steps, deadline_seconds):
            rung -= 1
        return rung

    def can_send_teacher(self) -> bool:
        spec, most = self._measurer.spec, self._budget.upload_bytes or math.inf
        every, own = (wire.size_of(batch_forms(spec, rung)) for rung in (0, spec.full_rung))
        return self._measurer.training_cost(0).upload_bytes * every / own <= most

    def time_limit(self, rung: int, seconds_left: float) -> float:
        """The seconds after which training must stop short."""
        seconds = min(self._budget.round_seconds or math.inf, _DEADLINE_SHARE * seconds_left)
        return 0.97 * seconds - self._measurer.training_cost(rung).overhead_seconds

    def learn_from_round(self, rung: int, metrics: Metrics, peak_bytes: int) -> None:
        measurer, cost = self._measurer, self._measurer.training_cost(rung)
        self._has_trained = True
        if metrics.steps:
            pace = metrics.seconds / metrics.steps / cost.step_seconds
            measurer.known.paces = [*measurer.known.paces, pace][-_PACES_KEPT:]
        if measurer.worker_memory.inflates(rung):
            measurer.learn_from_sharing(peak_bytes, rung)
        elif peak_bytes > MEMORY_MARGIN * cost.peak_bytes:
            truer = {"peak_bytes": round(peak_bytes / MEMORY_MARGIN)}
            measurer.known.training[max(rung, measurer.spec.full_rung)] = cost.model_copy(
                update=truer
            )
        measurer.save()

    def learn_from_upload(self, rung: int, *, missed_deadline: bool) -> None:
        known = self._measurer.known
        misses = known.missed_deadlines + 1 if missed_deadline else 0
        if misses >= _MISSES_BEFORE_STEPPING_DOWN:
            self.step_down(rung, "keeps missing the deadline")
        elif misses != known.missed_deadlines:
            known.missed_deadlines = misses
            self._measurer.save()

    def step_down(self, rung: int, reason: str) -> bool:
        """False if there is no smaller size."""
        measurer = self._measurer
        measurer.worker_memory.clear()
        if rung == measurer.smallest:
            return False
        logger.warning("training rung %d %s; stepping down to rung %d", rung, reason, rung + 1)
        measurer.known.training_ceiling, measurer.known.missed_deadlines = rung + 1, 0
        measurer.save()
        return True

    def _require_smallest(self, steps: int) -> None:
        smallest = self._measurer.smallest
        breach = self._breach(smallest, steps)
        if breach and breach.field == "round_seconds":
            # One slow moment must not refuse a budget, still less for as long as it is cached.
            del self._measurer.known.training[smallest]
            breach = self._breach(smallest, steps)
        if breach:
            raise breach

    def _fits(self, rung: int, steps: int, deadline_seconds: float) -> bool:
        try:
            if self._breach(rung, steps):
                return False
        except OutOfMemoryError:
            self.step_down(rung, "ran out of memory")
            return False
        return self._round_seconds(rung, steps) <= _DEADLINE_SHARE * deadline_seconds

    def _breach(self, rung: int, steps: int) -> BudgetError | None:
        measurer, budget, spec = self._measurer, self._budget, self._measurer.spec
        # That limit is on the model to predict with, and a sample's features are computed once.
        limited = spec.ladder[measurer.smallest if self._runs_every_size else rung]
        if breach := macs_breach(spec, limited, budget.macs_fraction):
            return breach
        peaks = {known: cost.peak_bytes for known, cost in measurer.known.training.items()}
        expected = measurer.expected_peak(peaks, rung, self._settings.batch_size)
        if rung != measurer.smallest and (breach := measurer.training_breach(expected, rung)):
            return breach
        cost = measurer.training_cost(rung)
        upload_bytes = cost.upload_bytes + _REPORT_SLACK_BYTES
        if budget.upload_bytes and upload_bytes > budget.upload_bytes:
            return BudgetError("upload_bytes", budget.upload_bytes, upload_bytes)
        seconds = self._round_seconds(rung, steps) / TIME_MARGIN
        # Once rounds are under way, a slow spell cuts them short instead of ending the run.
        is_last_resort = rung == measurer.smallest and self._has_trained
        if budget.round_seconds and seconds > budget.round_seconds and not is_last_resort:
            needed = round_up(SUGGESTION_ROOM * seconds)
            return BudgetError("round_seconds", budget.round_seconds, needed)
        return measurer.training_breach(cost.peak_bytes, rung)

    def _round_seconds(self, rung: int, steps: int) -> float:
        cost, paces = self._measurer.training_cost(rung), self._measurer.known.paces
        pace = statistics.median(paces) if len(paces) > 1 else 1.0
        return cost.overhead_seconds + steps * cost.step_seconds * pace
