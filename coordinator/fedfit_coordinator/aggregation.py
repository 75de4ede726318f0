"""The arithmetic that guards a version: checks of updates and results, and bounds."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

import numpy as np

from fedfit_coordinator.store.records import SharedState, Update, UpdateSummary
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.model.blueprint import Layout
from fedfit_core.model.slicing import tensor_index
from fedfit_core.model.tensors import MAX_MAGNITUDE, STATISTIC, WEIGHT, Array, Arrays
from fedfit_core.options import Policy
from fedfit_core.support.errors import Refusal, RefusedError

# Far above an honest round's, so that even a federation's first update has a limit.
_LARGEST_USUAL_CHANGE = 1.0

_VALUES_AT_ONCE = 4_000_000


class Aggregate(NamedTuple):
    state: SharedState
    clipped: int
    rungs: list[int]
    """Of the updates that were not left out."""
    flaw: str | None
    """Why the result was thrown away. The state is then the round's base."""


def require_roster(spec: FederationSpec, report: UpdateReport) -> None:
    if report.roster_id != spec.roster_id:
        raise RefusedError(Refusal.ROUND_CLOSED, "an admin changed the classes")


def change_size(layout: Layout, payload: Payload) -> float:
    """The root mean square of the changes to trained values. It compares across model sizes."""
    changes = [array for name, array in payload.arrays.items() if _is_trained(layout, name)]
    squares = sum(float(np.vdot(array, array)) for array in changes)
    return math.sqrt(squares / max(1, sum(array.size for array in changes)))


def _is_trained(layout: Layout, name: str) -> bool:
    return name in layout.tensors and layout.tensors[name].kind == WEIGHT


def checked_result(
    layout: Layout, state: SharedState, base: SharedState, clipped: int, rungs: list[int]
) -> Aggregate:
    # As it will be stored, so that the replica which made it goes on from the same numbers.
    weights, extras = (
        {name: np.asarray(array, np.float32, order="C") for name, array in part.items()}
        for part in (state.weights, state.extras)
    )
    for name, array in weights.items():
        if layout.tensors[name].role == "variance":
            # A stale change can take a variance below zero. It then stays as it was.
            weights[name] = np.where(array < 0, base.weights[name], array)
    for name, array in (*weights.items(), *extras.items()):
        if not -MAX_MAGNITUDE <= array.min(initial=0) <= array.max(initial=0) <= MAX_MAGNITUDE:
            flaw = f"{name!r} came out as NaN, or beyond {MAX_MAGNITUDE:g}"
            return Aggregate(base, clipped, rungs, flaw)
    return Aggregate(
        SharedState(weights, extras, base.repairs, state.batches), clipped, rungs, None
    )


class Bounds:
    """On an update's say. The lower median of two is the smaller, so neither can inflate it."""

    def __init__(
        self,
        layout: Layout,
        policy: Policy,
        base: Arrays,
        own: Sequence[UpdateSummary],
        earlier: Sequence[UpdateSummary] = (),
        *,
        has_scale: bool = True,
    ) -> None:
        """Without a scale, `own` are compared only with each other."""
        recent = [*own, *earlier] if has_scale else own
        self._layout, self._policy, self._base = layout, policy, base
        usual_size = median_low([one.size for one in recent if one.size] or [0])
        self._usual_size = min(usual_size, _LARGEST_USUAL_CHANGE if has_scale else math.inf)
        # All of a round can grow at once, as when more rounds raise the learning rate again.
        self._agreed_size = max(self._usual_size, median_low(one.size for one in own))
        self._most_images = policy.max_weight * median_low(one.images for one in recent) or math.inf
        self._usual_steps = max(1, median_low(one.steps for one in recent))

    def share_kept(self, size: float, steps: int) -> float:
        """Of an update's changes: 1 if it is within all bounds, and 0 if it is to be left out."""
        policy = self._policy
        # A device with more images takes more steps, and honestly gets further.
        more_steps = max(1, min(policy.max_weight or math.inf, steps / self._usual_steps))
        size /= math.sqrt(more_steps)
        if policy.discard and size > policy.discard * self._agreed_size:
            return 0
        return min(1, policy.clip * self._usual_size / size) if policy.clip and size else 1

    def applied_to(self, update: Update) -> Update:
        """Clipped, and then discounted for the rounds that it has missed."""
        payload, report = update.payload, update.report
        share = self.share_kept(update.size, report.steps)
        scale = np.float32(share / math.sqrt(1 + update.staleness))
        arrays = dict(payload.arrays)
        for name in arrays.keys() & self._layout.tensors.keys():
            if self._layout.tensors[name].kind == STATISTIC and self._policy.clip:
                arrays[name] = self._bounded_statistic(name, arrays[name])
            if scale != 1:
                arrays[name] = scale * arrays[name]
        report = report.model_copy(update={"images": int(min(report.images, self._most_images))})
        return replace(update, payload=replace(payload, arrays=arrays), report=report, weight=share)

    def _bounded_statistic(self, name: str, change: Array) -> Array:
        """Statistics are on the scale of their layer's outputs, not on that of the weights."""
        spec = self._layout.tensors[name]
        spread = math.sqrt(max(1e-3, float(self._base[f"{spec.node}.variance"].mean())))
        limit = (self._policy.clip * spread) ** (2 if spec.role == "variance" else 1)
        return change.clip(-limit, limit)


def robust_changes(
    layout: Layout, trim: float, read: Callable[[str], Iterable[Payload]], *, sparse: bool = False
) -> Arrays:
    """Each coordinate's trimmed mean over its holders. A `trim` of a half gives their median.

    `read` gives one tensor of each update. They wait in a file, and values are taken from it a few
    at a time, so memory does not grow with their number. In `sparse` updates a zero is a change
    that was held back, and not a vote for none.
    """
    result: Arrays = {}
    for name, spec in layout.tensors.items():
        if spec.frozen:
            continue
        whole = result[name] = np.zeros(spec.shape(layout.widths), np.float32)
        with tempfile.SpooledTemporaryFile(4 * _VALUES_AT_ONCE) as file:
            largest = []
            for payload in read(name):
                file.write(_spread(layout, name, payload).data)
                largest.append(float(np.abs(payload.arrays[name]).max()))
            count, values = file.tell() // whole.nbytes, whole.reshape(-1)
            step = max(1, _VALUES_AT_ONCE // max(1, count))
            for start in range(0, values.size if count else 0, step):
                part, held = values[start : start + step], []
                for index in range(count):
                    file.seek(index * whole.nbytes + 4 * start)
                    held.append(np.frombuffer(file.read(part.nbytes), np.float32))
                stacked = np.stack(held, axis=-1)
                if sparse:
                    part[:] = _trimmed_over_senders(stacked, trim, median_low(largest))
                else:
                    part[:] = _trimmed_mean(stacked, trim)
    return result


def _spread(layout: Layout, name: str, payload: Payload) -> Array:
    """At full size, and infinite where the update does not hold it, which sorts last."""
    spec, values = layout.tensors[name], payload.arrays[name]
    full = np.full(spec.shape(layout.widths), np.inf, np.float32)
    held = np.where(payload.masks[name], values, np.inf) if name in payload.masks else values
    full[tensor_index(spec, payload.selection, layout.widths)] = held
    return full


def _trimmed_mean(values: Array, trim: float) -> Array:
    values.sort(axis=-1)
    holders = np.isfinite(values).sum(axis=-1, keepdims=True)
    dropped = np.minimum(np.ceil(trim * holders - 1e-9), (holders - 1) // 2)
    ranks = np.arange(values.shape[-1])
    kept = (dropped <= ranks) & (ranks < holders - dropped) & (holders > 0)
    total = np.where(kept, values, 0).sum(axis=-1)
    return np.asarray(total / np.maximum(1, kept.sum(axis=-1)), np.float32)


def _trimmed_over_senders(values: Array, trim: float, limit: float) -> Array:
    """A lone sender cannot be trimmed, so no value may exceed the usual update's largest."""
    is_held = np.isfinite(values)
    is_sent = is_held & (values != 0)
    share = is_sent.sum(axis=-1) / np.maximum(1, is_held.sum(axis=-1))
    sent = np.where(is_sent, values.clip(-limit, limit), np.inf)
    return np.asarray(share * _trimmed_mean(sent, trim), np.float32)


def agreeing_on(layout: Layout, changes: Arrays, updates: Iterable[Update]) -> Iterator[Update]:
    """The updates with `changes` for their own, so that any method's mean of them is `changes`."""
    for update in updates:
        payload, arrays = update.payload, dict(update.payload.arrays)
        for name in arrays.keys() & changes.keys():
            own = changes[name][
                tensor_index(layout.tensors[name], payload.selection, layout.widths)
            ]
            arrays[name] = own * payload.masks[name] if name in payload.masks else own
        yield replace(update, payload=replace(payload, arrays=arrays))
