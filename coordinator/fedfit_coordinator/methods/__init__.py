"""A method's server half: what each device gets, and how updates combine. No SQL, no HTTP."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from fedfit_coordinator.store.records import SharedState, Update
from fedfit_core.formats.wire import Payload, TensorForm, change_forms, check_tensors, size_limit
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods import TrainingSettings, load_part, settings_of
from fedfit_core.methods.batches import Batches
from fedfit_core.methods.statistics import features_at
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.blueprint import initial_model
from fedfit_core.model.class_rows import ClassRows, head_tensors
from fedfit_core.model.repairs import repair_name, repaired_slice
from fedfit_core.model.slicing import (
    Selection,
    check_selection,
    is_inside,
    slice_weights,
    widths_of,
)
from fedfit_core.model.tensors import Arrays, Widths
from fedfit_core.model.transformer import TEACHER
from fedfit_core.support.errors import InputError

__all__ = ["ServerHalf", "SharedState", "Update", "server_half"]

Settings = TypeVar("Settings", bound=TrainingSettings)


class ServerHalf(Generic[Settings]):
    """The defaults give every device a nested slice, and take the partial average of its changes.

    States are shared between threads: build a new one, never change one in place.
    """

    is_nested = True
    """Whether a device holds only channels of its own size's prefix."""

    def __init__(self, spec: FederationSpec, settings: Settings) -> None:
        self.spec, self.settings, self.layout = spec, settings, spec.layout

    @property
    def offers_alike(self) -> bool:
        """Whether all devices of one size get the same offer, which is then encoded only once."""
        return type(self).offer is ServerHalf.offer

    def initial_state(self) -> SharedState:
        return SharedState(initial_model(self.spec.blueprint, self.spec.seed).weights)

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        """The model of this size to predict with, its most useful channels first."""
        return self.sliced(state, widths)

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        """What a device of this size trains from. `previous` is what its last update held."""
        return self.serve(state, widths)

    def check(self, update: Payload, widths: Widths) -> None:
        """Raise `InputError` unless a device of this size could have sent it."""
        check_selection(update.selection, within=widths if self.is_nested else self.layout.widths)
        if not is_inside(widths_of(update.selection), widths):
            raise InputError("the selection is wider than the task's size")
        check_tensors(update, self.update_forms(update.selection))

    def caution(self, state: SharedState) -> str | None:
        """Why this version may be poor, for admins and devices to read."""
        return None

    def size_limit(self, widths: Widths) -> int:
        """Of an update, in bytes."""
        return size_limit(self.layout, widths)

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        return change_forms(self.layout, selection)

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        """A method that must see single updates replaces this, and not `sum` and `step`."""
        return self.step(state, self.sum(updates))

    def sum(self, updates: Iterable[Update]) -> PartialAverage:
        total = PartialAverage(self.layout)
        for update in updates:
            payload = update.payload
            total.add(payload.selection, payload.arrays, update.report.images, payload.masks)
            del update, payload  # Or two would be in memory while the next is read.
        return total

    def step(self, state: SharedState, total: PartialAverage) -> SharedState:
        """The next version, from the sum alone."""
        return SharedState(total.applied_to(state.weights), state.extras)

    def solve(self, state: SharedState, updates: Iterable[Batches]) -> SharedState | None:
        """The next version from statistics, for a schedule that mixes them with gradients."""
        return None

    def rounds_trained(
        self, state: SharedState, before: Sequence[int], rungs: Iterable[int]
    ) -> list[int]:
        """Add a round to the largest rung that an update came from, and to all inside it."""
        largest = min(rungs, default=len(before))
        return [rounds + (rung >= largest) for rung, rounds in enumerate(before)]

    def at_rest(self, state: SharedState) -> SharedState:
        """Without momentum, to start again from after a rollback."""
        return state

    def state_from(self, earlier: FederationSpec, state: SharedState) -> SharedState:
        """A version from before a change of the classes, for the classes of today."""
        rows = ClassRows(earlier.class_index.numbers, self.spec.class_index.numbers)
        weights = rows.carried_model(state.weights, self.spec.blueprint)
        extras, batches = self.carried_extras(state.extras, rows), state.batches
        return SharedState(weights, extras, batches=batches and batches._replace(mark=""))

    def carried_extras(self, extras: Arrays, rows: ClassRows) -> Arrays:
        """By default, those that are named after a tensor of the head have a row for each class."""
        head = head_tensors(self.spec.blueprint)
        return rows.carried(extras, [name for name in extras if name.rpartition("/")[2] in head])

    def carried_update(self, update: Update) -> Update:
        """For the classes of today."""
        if update.class_numbers is None:
            return update
        rows = ClassRows(update.class_numbers, self.spec.class_index.numbers)
        payload, head = update.payload, head_tensors(self.spec.blueprint)
        arrays = rows.carried(payload.arrays, head)
        masks = dict(payload.masks)
        for name in masks.keys() & head:
            masks[name] = rows.with_zeros(masks[name])
            arrays[name] *= masks[name]
        return replace(update, payload=replace(payload, arrays=arrays, masks=masks))

    def sliced(self, state: SharedState, selection: Selection) -> Payload:
        ladder = self.spec.ladder[self.spec.full_rung :]
        name = repair_name(ladder.index(dict(selection))) if selection in ladder else None
        if name in state.repairs:
            widths, repair = widths_of(selection), state.repairs[name]
            arrays = repaired_slice(self.spec.blueprint, state.weights, widths, repair)
        else:
            arrays = slice_weights(self.layout, state.weights, selection)
        if TEACHER in selection:
            weight, bias = head_tensors(self.spec.blueprint)
            shape = (len(self.spec.classes), features_at(self.spec, widths_of(selection)))
            arrays |= {weight: np.zeros(shape, np.float32), bias: 0 * arrays[bias]}
        return Payload.of(self.layout, selection, arrays)


def server_half(spec: FederationSpec) -> ServerHalf[Any]:
    half: ServerHalf[Any] = load_part("server_halves", spec.method)(spec, settings_of(spec))
    return half
