"""Form the groups of secure aggregation, and turn their sums into updates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_low

import numpy as np

from fedfit_coordinator.store.records import Member, Update
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.groups import FEWEST_HOLDERS, LARGEST_GROUP, GroupMember, GroupPlan
from fedfit_core.messages.protocol import Learner, UpdateReport
from fedfit_core.methods.batches import COUNTS, SUMS, Batches
from fedfit_core.model.slicing import tensor_index, widths_of
from fedfit_core.model.tensors import STATISTIC
from fedfit_core.options import Policy
from fedfit_core.privacy.mask_layout import GroupSum, group_forms
from fedfit_core.support.records import OpenRecord

# The mean of one feature, which sums must stay within.
_LARGEST_FEATURE = 256
_HEADROOM = 4
# Limits for a first round, and for ever. The last bound what a faulty device can do.
_FIRST_LIMIT, _FIRST_PRETRAINED_LIMIT, _LARGEST_LIMIT = 1.0, 1 / 16, 4.0
_STATISTICS_FACTOR = 32


class _Facts(OpenRecord):
    images: dict[int, int]


def partition(spec: FederationSpec, members: Sequence[Member], is_sums: bool) -> list[list[Member]]:
    """The largest devices together, so that their outer channels have enough holders."""
    ordered = sorted(members, key=lambda one: (one.rung, one.id))
    parts = [list[Member]()]
    for position, member in enumerate(ordered):
        # Plain sums are of a group's smallest size, so each size gets a group if it can.
        is_apart = is_sums and not spec.privacy.epsilon and member.rung > ordered[position - 1].rung
        if is_apart and min(len(parts[-1]), len(ordered) - position) >= FEWEST_HOLDERS:
            parts.append([])
        parts[-1].append(member)
    return [
        part[piece * len(part) // pieces : (piece + 1) * len(part) // pieces]
        for part in parts
        for pieces in [math.ceil(len(part) / LARGEST_GROUP)]
        for piece in range(pieces)
    ]


def plan_for(
    spec: FederationSpec,
    policy: Policy,
    members: Sequence[Member],
    is_sums: bool,
    last_largest: dict[str, float],
) -> GroupPlan:
    smallest, counts = max(one.rung for one in members), [one.images for one in members]
    most = math.inf if is_sums else policy.max_weight * median_low(counts) or math.inf
    listed = tuple(
        GroupMember(
            keys=one.public_keys,
            rung=smallest if is_sums else one.rung,
            images=int(min(one.images, most)),
        )
        for one in members
    )

    def limit(name: str, kind: str) -> float:
        if is_sums:
            # A rounded count is within a factor of 1.5.
            return float(1.5 * max(counts) * (1 if name == COUNTS else _LARGEST_FEATURE))
        factor = _STATISTICS_FACTOR if kind == STATISTIC else 1
        first = factor * (_FIRST_PRETRAINED_LIMIT if spec.origin.pretrained else _FIRST_LIMIT)
        # One device's change is larger than the mean, in which much of it cancels.
        usual = _HEADROOM * math.sqrt(len(members)) * last_largest.get(name, 0)
        return min(usual or first, factor * _LARGEST_LIMIT)

    forms = {} if spec.privacy.epsilon else group_forms(spec, smallest, is_sums)
    limits = {name: limit(name, form.kind) for name, form in forms.items()}
    return GroupPlan(members=listed, is_sums=is_sums, limits=limits)


def encode_total(total: GroupSum) -> bytes:
    payload = total.payload
    if COUNTS in payload.arrays:
        payload = wire.Payload(payload.selection).with_extras(batches_in(total).pack(), SUMS)
    return wire.encode(payload, _Facts(images=total.images))


def batches_in(total: GroupSum) -> Batches:
    return Batches.from_slots(total.payload.arrays)


def largest_changes(total: GroupSum) -> dict[str, float] | None:
    if SUMS in total.payload.kinds.values():
        return None
    return {name: float(np.abs(array).max()) for name, array in total.payload.arrays.items()}


def as_updates(
    spec: FederationSpec, learner: Learner, total: bytes, class_numbers: list[int]
) -> Iterator[tuple[int, Update]]:
    """One for each rung, whose weighted mean is the group's again. Each is a slice of that mean.

    There are none if the sum is another learner's.
    """
    packed, facts = wire.read(total)
    if (is_sums := SUMS in packed.kinds.values()) != (learner == Learner.STATISTICS):
        return
    payload, outer_images, largest = packed.opened(), 0, widths_of(packed.selection)
    earlier = None if class_numbers == spec.class_index.numbers else class_numbers
    for rung, images in sorted(_Facts.model_validate(facts).images.items()):
        if images == outer_images:
            continue
        widths, own = spec.ladder[rung], payload
        if not is_sums:
            arrays = {
                name: array[tensor_index(spec.layout.tensors[name], widths, largest)]
                for name, array in payload.arrays.items()
            }
            own = replace(payload, selection=widths, arrays=arrays)
        report = UpdateReport.model_construct(
            images=images - outer_images, steps=int(not is_sums), loss=0, seconds=0
        )
        yield rung, Update(own, report, class_numbers=earlier)
        outer_images = images
