"""Sum a device's features at each rung that it can run. This takes forward passes alone."""

from collections.abc import Mapping

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.learning.assignment import Assignment, Effort, Outcome
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.sums import SUMS, FeatureSums, feature_count
from fedfit_core.model.folding import fold
from fedfit_core.model.layout import Model
from fedfit_export.intermediates import batch_size, open_intermediates

_IMAGES_A_PRODUCT = 64
# Each smaller rung costs about half of the one before it.
_FIRST_RUNGS_SHARE = 0.45


def sum_features(models: Mapping[int, Model], examples: Examples, work: Assignment) -> Outcome:
    """A duplicate group counts once. If time runs out, all rungs leave out the same groups."""
    shuffled = np.random.default_rng(0).permutation(examples.groups.max() + 1)
    examples = examples[np.argsort(shuffled[examples.groups], kind="stable")]
    link, update, seconds, losses = work.link, Payload(work.offer.selection), 0.0, list[float]()
    stop_at = link.now() + _FIRST_RUNGS_SHARE * (work.finish_by - link.now())
    for rung, model in sorted(models.items()):
        folded, head = fold(model), model.blueprint.head
        read, size = (
            open_intermediates(folded, [*head.inputs, head.name], work.threads),
            batch_size(folded),
        )
        sums = FeatureSums.empty(head.channels, feature_count(model.blueprint))
        began, done, is_first = link.now(), 0, not losses
        while done < len(examples) and not (is_first and done and link.now() > stop_at):
            link.checkpoint()
            part = _whole_groups(examples[done:])
            features, logits = map(np.concatenate, zip(*map(read, part.batches(size)), strict=True))
            sums.add_images(features, part.labels, part.group_weights())
            if is_first:
                right = logits[np.arange(len(part)), part.labels]
                losses += (np.logaddexp.reduce(logits, axis=1) - right).tolist()
            link.spend(len(part), folded.layout.macs())
            done += len(part)
        examples, seconds = examples[:done], seconds + link.now() - began
        update = update.with_extras(sums.pack(rung), SUMS)
        del read, sums
    return Outcome(update, Effort(0, float(np.mean(losses)), seconds), images=len(examples))


def _whole_groups(examples: Examples) -> Examples:
    """The first few images, up to the end of a duplicate group."""
    last = examples.groups[:_IMAGES_A_PRODUCT][-1]
    return examples[: np.flatnonzero(examples.groups == last)[-1] + 1]
