"""Lay a group's updates out as whole numbers that add up, and read their sum again.

A shell is what one size adds to the next smaller one in the group. Sums of features have a single
shell, as their sizes are of the same images, and one sum less another would single devices out.
"""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_core.formats.wire import Payload, TensorForm, change_forms
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.groups import FEWEST_HOLDERS, LARGEST_GROUP, GroupPlan, Phase
from fedfit_core.methods.batches import slot_forms
from fedfit_core.methods.directions import noisy_forms
from fedfit_core.model.slicing import tensor_index
from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import FormatError

SECRET_BYTES = 16
# A nonce and a tag.
_SEAL_BYTES = 28
# Each shell ends in the loss, and in zeros that a mask which did not cancel would spoil.
_CHECK_WORDS = 4
_LARGEST_LOSS = 12.0


def threshold_of(members: int) -> int:
    """Over half, so that two different lists of survivors cannot both get enough answers."""
    return max(FEWEST_HOLDERS, math.ceil(2 * members / 3))


LARGEST_THRESHOLD = threshold_of(LARGEST_GROUP)


def rounded_count(images: int) -> int:
    """To a power of two."""
    return 1 << round(math.log2(images))


class GroupSum(NamedTuple):
    payload: Payload
    """Sums of features, or the weighted mean of the changes, at the largest size that opened."""
    images: dict[int, int]
    """For each size that opened, the images behind it."""
    loss: float


class MaskLayout:
    def __init__(self, spec: FederationSpec, plan: GroupPlan) -> None:
        rungs = [member.rung for member in plan.members]
        if max(rungs) >= len(spec.ladder) or (plan.is_sums and len(set(rungs)) > 1):
            raise FormatError("its group's sizes do not suit the federation")
        self.plan, self._spec, self.threshold = plan, spec, threshold_of(len(rungs))
        self.identity = hashlib.sha256(plan.model_dump_json().encode()).hexdigest()
        self.word = np.dtype("<u4" if plan.is_sums else "<u2")
        self._signed = np.dtype(self.word.str.replace("u", "i"))
        self._most = int(np.iinfo(self._signed).max) // len(rungs)
        self.levels = sorted(set(sorted(rungs)[FEWEST_HOLDERS - 1 :]))
        """Each shell's rung."""
        self.first_shells = [sum(level < rung for level in self.levels) for rung in rungs]
        values = [_count(group_forms(spec, level, plan.is_sums)) for level in self.levels]
        self.sizes = [
            outer - inner + 1 + _CHECK_WORDS
            for outer, inner in zip(values, [*values[1:], 0], strict=True)
        ]

    def first_open(self, places: Collection[int]) -> int:
        """The outermost shell that enough of these members hold."""
        firsts = sorted(
            self.first_shells[place] for place in places if place < len(self.first_shells)
        )
        return firsts[FEWEST_HOLDERS - 1] if len(firsts) >= FEWEST_HOLDERS else len(self.sizes)

    def sent_by(self, place: int, sharers: Collection[int]) -> range:
        return range(max(self.first_shells[place], self.first_open(sharers)), len(self.sizes))

    def require_enough(self, places: Sequence[int], among: Collection[int], own: int) -> None:
        is_sound = list(places) == sorted(set(places) & set(among)) and own in places
        if not is_sound or len(places) < self.threshold:
            raise FormatError("its group has too few devices left, or others than before")

    @property
    def share_bytes(self) -> int:
        """Of one member's message to another."""
        return _SEAL_BYTES + SECRET_BYTES * (1 + len(self.sizes))

    def answer_bytes(self, phase: Phase, place: int, sharers: Collection[int]) -> int:
        if phase == Phase.SHARE:
            return self.share_bytes * len(self.plan.members)
        if phase == Phase.UNMASK:
            return SECRET_BYTES * len(sharers)
        return self.word.itemsize * sum(self.sizes[shell] for shell in self.sent_by(place, sharers))

    def split(self, upload: bytes, place: int, sharers: Collection[int]) -> dict[int, NDArray[Any]]:
        sent = self.sent_by(place, sharers)
        ends = np.cumsum([self.sizes[shell] for shell in sent])
        return dict(zip(sent, np.split(np.frombuffer(upload, self.word), ends[:-1]), strict=True))

    def encode(
        self, place: int, update: Payload, loss: float, rng: np.random.Generator
    ) -> dict[int, NDArray[Any]]:
        """Changes are rounded up or down at random, so that no rounding builds up over rounds."""
        rung, first = self.plan.members[place].rung, self.first_shells[place]
        parts = {shell: list[NDArray[Any]]() for shell in range(first, len(self.sizes))}
        for name, form in group_forms(self._spec, rung, self.plan.is_sums).items():
            if name not in update.arrays or update.arrays[name].shape != form.shape:
                raise FormatError("its group is for another kind of update")
            step = self._step(name)
            if self.plan.is_sums:
                steps = np.rint(update.arrays[name].astype(np.float64) / step)
                if np.abs(steps).max() > self._most:
                    raise FormatError("its features are too large for secure aggregation")
            else:
                steps = update.arrays[name] * np.float32(self._weight(place) / step)
                steps = np.floor(steps + rng.random(steps.shape, np.float32))
            words = steps.clip(-self._most, self._most).astype(self._signed)
            for shell, where in self._places(name, form, rung, first):
                parts[shell].append(words[where])
        share = np.clip(loss / _LARGEST_LOSS, 0, 1)
        ending = np.zeros(1 + _CHECK_WORDS, self._signed)
        ending[0] = min(self._most, math.floor(share * self._most + rng.random()))
        return {
            shell: np.concatenate([*own, ending * (shell == len(self.sizes) - 1)]).view(self.word)
            for shell, own in parts.items()
        }

    def decode(self, sums: Mapping[int, NDArray[Any]], survivors: Sequence[int]) -> GroupSum:
        if any(words[-_CHECK_WORDS:].any() for words in sums.values()):
            raise FormatError("the masks did not cancel, so a device must have sent nonsense")
        first, members = min(sums), self.plan.members
        holders = {shell: [p for p in survivors if self.first_shells[p] <= shell] for shell in sums}
        rest = {shell: words.view(self._signed) for shell, words in sums.items()}
        forms = group_forms(self._spec, rung := self.levels[first], self.plan.is_sums)
        arrays: Arrays = {}
        for name, form in forms.items():
            arrays[name] = np.zeros(form.shape, np.float32)
            for shell, where in self._places(name, form, rung, first):
                words, rest[shell] = np.split(rest[shell], [np.count_nonzero(where)])
                weight = 1 if self.plan.is_sums else sum(map(self._weight, holders[shell]))
                arrays[name][where] = words * (self._step(name) / weight)
        return GroupSum(
            Payload(self._spec.ladder[rung], arrays, {name: forms[name].kind for name in forms}),
            {self.levels[s]: sum(members[p].images for p in holders[s]) for s in sums},
            _LARGEST_LOSS * int(rest[max(sums)][0]) / self._most / len(survivors),
        )

    def _weight(self, place: int) -> float:
        return self.plan.members[place].images / max(one.images for one in self.plan.members)

    def _step(self, name: str) -> float:
        """Noisy sums are whole numbers already."""
        if self._spec.privacy.epsilon:
            return 1
        if name not in self.plan.limits:
            raise FormatError("its group is for another kind of update")
        return self.plan.limits[name] / self._most

    def _places(
        self, name: str, form: TensorForm, rung: int, first: int
    ) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        """Where each shell lies in a tensor of that rung."""
        depth, ladder = (
            np.full(form.shape, 0 if self.plan.is_sums else -1, np.int8),
            self._spec.ladder,
        )
        shells = range(first, len(self.levels))
        for shell in () if self.plan.is_sums else shells:
            tensor = self._spec.layout.tensors[name]
            depth[tensor_index(tensor, ladder[self.levels[shell]], ladder[rung])] = shell
        return ((shell, depth == shell) for shell in shells)


def group_forms(spec: FederationSpec, rung: int, is_sums: bool) -> dict[str, TensorForm]:
    if spec.privacy.epsilon:
        return noisy_forms(spec)
    return slot_forms(spec, rung) if is_sums else change_forms(spec.layout, spec.ladder[rung])


def _count(forms: Mapping[str, TensorForm]) -> int:
    return sum(math.prod(form.shape) for form in forms.values())
