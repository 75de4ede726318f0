"""Learn from a backbone's features, at each rung that the device can run. No step is taken."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.learners.base import DeviceLearner, RoundRequest, TrainingCost
from edge_sdk.learning.features import Backbone
from edge_sdk.learning.fit import Engine, FitConfig, FitResult, Metrics
from edge_sdk.worker.link import Link
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import Learner, ModelFacts
from fedfit_core.methods.statistics import SUMS, FeatureStatistics, feature_count, sums_forms
from fedfit_core.model.blueprint import Model
from fedfit_core.model.class_rows import head_tensors
from fedfit_core.model.folding import fold

_SAMPLES_A_PRODUCT = 64
# Each smaller rung costs about half of the one before it.
_FIRST_RUNGS_SHARE = 0.45


class Statistics(DeviceLearner):
    """For one round of a schedule, whose other rounds change the backbone."""

    name = Learner.STATISTICS

    def compute(
        self, request: RoundRequest, work: FitConfig, facts: ModelFacts
    ) -> FitResult | None:
        # The backbone will change, so its features are not worth keeping.
        return self._summed(replace(request, features=None), work, facts, work.examples)

    def can_send(self, rung: int, most_bytes: float) -> bool:
        # All who share a masked sum have to send the same kind of update.
        is_bound = self.spec.privacy.secure_aggregation
        return is_bound or wire.size_of(sums_forms(self.spec, self.spec.ladder[rung])) <= most_bytes

    def rehearse(self, link: Link, rung: int, threads: int, engine: Engine) -> TrainingCost:
        head, bits = head_tensors(self.spec.blueprint), self.half.settings.download_bits
        backbones = [
            wire.encode(model.only(model.arrays.keys() - set(head)), bits=bits)
            for model in map(self.half.served_stand_in, self._sizes_from(rung))
        ]
        global_model = self._with_extras(
            self.half.served_stand_in(self.spec.ladder[rung]).only(head), rung
        )
        request = self._stand_in(rung, global_model, backbones=(64 * "0",) * len(backbones))
        return self._timed(link, replace(request, backbones=backbones, threads=threads))[0]

    def _sizes_from(self, rung: int) -> tuple[dict[str, int], ...]:
        return self.spec.ladder[rung:]

    def _with_extras(self, head: wire.Payload, rung: int) -> wire.Payload:
        """Stand-ins for whatever else a task's download holds."""
        return head

    def _backbones(
        self, request: RoundRequest, facts: ModelFacts
    ) -> Iterator[tuple[int, Backbone]]:
        """One at a time, with its rung, so that only one is ever open."""
        named = zip(facts.backbones, request.backbones, strict=True)
        for rung, (name, content) in enumerate(named, request.task.rung):
            folded = partial(self._folded, content, rung)
            yield rung, Backbone(folded, name, request.features, request.threads)

    def _folded(self, backbone: bytes, rung: int) -> Model:
        """With a head of zeros, as a model has to have one."""
        spec, payload = self.spec, self.half.open_payload(backbone)[0]
        shape = (len(spec.classes), feature_count(spec.blueprint, spec.ladder[rung]))
        zeros = (np.zeros(shape, np.float32), np.zeros(shape[0], np.float32))
        arrays = payload.arrays | dict(zip(head_tensors(spec.blueprint), zeros, strict=True))
        return fold(self.half.model_from(wire.Payload.of(spec.layout, payload.selection, arrays)))

    def _summed(
        self, request: RoundRequest, work: FitConfig, facts: ModelFacts, examples: Examples
    ) -> FitResult:
        """Near-copies count as one sample. If time runs out, all rungs leave out the same ones."""
        shuffled = np.random.default_rng(0).permutation(examples.groups.max() + 1)
        examples = examples[np.argsort(shuffled[examples.groups], kind="stable")]
        spec, link, update = self.spec, work.link, wire.Payload(work.global_model.selection)
        weight, bias = (work.global_model.arrays[name] for name in head_tensors(spec.blueprint))
        began, losses = link.now(), list[float]()
        stop_at = began + _FIRST_RUNGS_SHARE * (work.finish_by - began)
        for rung, backbone in self._backbones(request, facts):
            widths, done, is_first = spec.ladder[rung], 0, not losses
            macs = spec.macs(widths)
            sums = FeatureStatistics.empty(len(spec.classes), feature_count(spec.blueprint, widths))
            while done < len(examples) and not (is_first and done and link.now() > stop_at):
                link.checkpoint()
                features = backbone.features(part := _whole_groups(examples[done:]))
                sums.add_images(features, part.labels, part.group_weights())
                if is_first:
                    logits = features @ weight.T + bias
                    right = logits[np.arange(len(part)), part.labels]
                    losses += (np.logaddexp.reduce(logits, axis=1) - right).tolist()
                link.spend(len(part), macs)
                done += len(part)
            examples, update = examples[:done], update.with_extras(sums.pack(rung), SUMS)
            del backbone, sums
        metrics = Metrics(0, float(np.mean(losses)), link.now() - began)
        return FitResult(update, metrics, images=len(examples))


def _whole_groups(examples: Examples) -> Examples:
    """The first few samples, up to the end of a duplicate group."""
    last = examples.groups[:_SAMPLES_A_PRODUCT][-1]
    return examples[: np.flatnonzero(examples.groups == last)[-1] + 1]
