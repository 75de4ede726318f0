"""Learn by steps of gradient descent on a slice of the global model, and send the change."""

import math
from dataclasses import replace

from edge_sdk.data.examples import Examples
from edge_sdk.learners.base import DeviceLearner, RoundRequest, TrainingCost
from edge_sdk.learning.fit import Engine, FitConfig, FitResult
from edge_sdk.worker.link import Link
from fedfit_core.messages.batches import LEAST_SAMPLES
from fedfit_core.messages.protocol import Learner, ModelFacts

# Past this, the warm-up's one-off costs are too small a part to be worth a second pass.
_LONG_WARM_UP_SECONDS = 5.0
_MOST_TIMED_STEPS = 64
_TIMED_SECONDS = 0.15


class Gradients(DeviceLearner):
    name = Learner.GRADIENTS
    takes_steps = True

    def has_enough(self, examples: Examples) -> bool:
        """The change that fewer samples make describes each. A recording has many windows."""
        is_signal = self.spec.blueprint.image.has_front_end
        return len(examples.rows if is_signal else set(examples.groups)) >= LEAST_SAMPLES

    def compute(self, request: RoundRequest, work: FitConfig, facts: ModelFacts) -> FitResult:
        return self.half.train(work)

    def rehearse(self, link: Link, rung: int, threads: int, engine: Engine) -> TrainingCost:
        widths = self.spec.ladder[rung]
        request = self._stand_in(rung, self.half.stand_in(widths))
        cycle, error_feedback = self.half.steps_to_measure(widths), None

        def timed(steps: int) -> TrainingCost:
            nonlocal error_feedback
            cost, error_feedback = self._timed(
                link,
                replace(
                    request,
                    error_feedback=error_feedback,
                    steps=steps,
                    threads=threads,
                    engine=engine,
                ),
            )
            return cost

        cost = timed(cycle)
        if cycle * cost.step_seconds < _LONG_WARM_UP_SECONDS:
            cost = timed(cycle)
        # A few quick steps would say more about the first one, and about chance, than a round.
        if (repeats := math.ceil(_TIMED_SECONDS / (cycle * cost.step_seconds))) > 1:
            cost = timed(min(repeats, -(-_MOST_TIMED_STEPS // cycle)) * cycle)
        return cost
