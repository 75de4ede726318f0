"""Send batches of a backbone's features, at each rung that the device can run."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from edge_sdk.data.examples import Examples, Indices, LocalSamples
from edge_sdk.learners.backbones import open_backbone
from edge_sdk.learners.base import DeviceLearner, RoundRequest, TrainingCost
from edge_sdk.learning.batching import Batch, form_batches, mean_of
from edge_sdk.learning.features import Backbone, Joined
from edge_sdk.learning.fit import Engine, FitConfig, FitResult, Metrics
from edge_sdk.state.batch_ledger import tags_in
from edge_sdk.worker.link import Link
from fedfit_core.formats import wire
from fedfit_core.messages.batches import LEAST_SAMPLES, MOST_BATCHES
from fedfit_core.messages.protocol import Learner, ModelFacts
from fedfit_core.methods.batches import SUMS, Batches, batch_forms
from fedfit_core.model.class_rows import head_tensors
from fedfit_core.model.tensors import Array

# An update's header names each sample, and has a limit of its own.
_TAG_BYTES, _MOST_TAGS = 20, 50_000
# Each smaller rung costs about half of the one before it.
_FIRST_RUNGS_SHARE = 0.45


class Statistics(DeviceLearner):
    """For one round of a schedule, whose other rounds change the backbone."""

    name = Learner.STATISTICS

    def compute(
        self, request: RoundRequest, work: FitConfig, facts: ModelFacts
    ) -> FitResult | None:
        # The backbone will change, so its features are not worth keeping.
        return self._batched(replace(request, features=None), work, facts, work.examples)

    def can_send(self, rung: int, most_bytes: float) -> bool:
        # All who share a masked sum have to send the same kind of update.
        is_bound = self.spec.privacy.secure_aggregation
        return is_bound or self._most_batches(rung, most_bytes) >= len(self.spec.classes)

    def rehearse(self, link: Link, rung: int, threads: int, engine: Engine) -> TrainingCost:
        head = head_tensors(self.spec.blueprint)
        backbones = [
            wire.encode(model.only(model.arrays.keys() - set(head)))
            for model in map(self.half.served_stand_in, self._sizes_from(rung))
        ]
        global_model = self._with_extras(
            self.half.served_stand_in(self.spec.ladder[rung]).only(head), rung
        )
        request = self._stand_in(rung, global_model, backbones=(64 * "0",) * len(backbones))
        # One batch, as that is the least that an upload can be cut to.
        noise = request.images.training
        noise = Examples.noise(max(LEAST_SAMPLES, len(noise)), self.spec.blueprint.image, 1)
        request = replace(request, images=LocalSamples(noise, noise[:0]), most_bytes=1)
        return self._timed(link, replace(request, backbones=backbones, threads=threads))[0]

    def _sizes_from(self, rung: int) -> tuple[dict[str, int], ...]:
        return self.spec.ladder[rung:]

    def _with_extras(self, head: wire.Payload, rung: int) -> wire.Payload:
        """Stand-ins for whatever else a task's download holds."""
        return head

    def _backbones(
        self, request: RoundRequest, facts: ModelFacts
    ) -> Iterator[tuple[int, Backbone | Joined]]:
        """One at a time, with its rung, so that only one is ever open."""
        named = zip(request.backbones, facts.backbones, strict=True)
        how = (request.features, request.teacher, request.threads)
        for rung, (content, name) in enumerate(named, request.task.rung):
            yield rung, open_backbone(self.half, self.spec.ladder[rung], content, name, *how)

    def _most_batches(self, rung: int, most_bytes: float) -> int:
        one, none = (wire.size_of(batch_forms(self.spec, rung, count)) for count in (1, 0))
        return int(min(MOST_BATCHES * (one - none), most_bytes - none) // (one - none))

    def _batched(
        self, request: RoundRequest, work: FitConfig, facts: ModelFacts, examples: Examples
    ) -> FitResult | None:
        """What time or bytes do not allow is left for the next round."""
        spec, link, began = self.spec, work.link, work.link.now()
        weight, bias = (work.global_model.arrays[name] for name in head_tensors(spec.blueprint))
        first, is_masked = request.task.rung, spec.privacy.secure_aggregation
        # Tags take room too.
        spare = request.most_bytes - _TAG_BYTES * min(len(examples), _MOST_TAGS) * self.can_withdraw
        most = MOST_BATCHES if is_masked else max(1, self._most_batches(first, spare))
        batches, means, losses = list[Batch](), dict[int, Array](), list[float]()
        stop_at = began + _FIRST_RUNGS_SHARE * (work.finish_by - began)

        def features(rung: int, backbone: Backbone | Joined, places: Indices) -> Array:
            link.checkpoint()
            rows = backbone.features(part := examples[places])
            link.spend(len(part), spec.macs(spec.ladder[rung]))
            if rung == first:
                right = (logits := rows @ weight.T + bias)[np.arange(len(part)), part.labels]
                losses.extend(np.logaddexp.reduce(logits, axis=1) - right)
            return rows

        for rung, backbone in self._backbones(request, facts):
            read = partial(features, rung, backbone)
            if rung == first:
                formed = islice(form_batches(examples, request.history, most, read), most)
                if not (batches := _until(formed, lambda: link.now() > stop_at)):
                    return None
            rows = [one.mean if rung == first else mean_of(one.samples, read) for one in batches]
            means[rung] = np.stack(rows)
            del backbone, read
        labels, counts = np.array([(one.label, len(one.samples)) for one in batches]).T
        found = Batches(labels, counts, means).for_sending(spec)
        members = tuple(one.members for one in batches)
        arrays = found.in_slots(len(spec.classes)) if is_masked else found.pack()
        update = wire.Payload(work.global_model.selection).with_extras(arrays, SUMS)
        metrics = Metrics(0, float(np.mean(losses)), link.now() - began)
        return FitResult(update, metrics, images=len(tags_in(members)), batches=members)


def _until(batches: Iterable[Batch], is_late: Callable[[], bool]) -> list[Batch]:
    taken, tags = [], 0
    for batch in batches:
        taken.append(batch)
        if (tags := tags + sum(map(len, batch.members))) > _MOST_TAGS or is_late():
            break
    return taken
