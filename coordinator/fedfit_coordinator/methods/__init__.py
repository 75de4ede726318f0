"""A method's server half: what each device gets, and how updates combine. No SQL, no HTTP."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from fedfit_core.averaging import PartialAverage
from fedfit_core.errors import InputError
from fedfit_core.federation import FederationSpec
from fedfit_core.ladder import is_inside
from fedfit_core.layout import Widths
from fedfit_core.methods import TrainingSettings, load_part, method_named
from fedfit_core.model import Arrays, initial_model
from fedfit_core.protocol import UpdateReport
from fedfit_core.repairs import repair_name, repaired_slice
from fedfit_core.slicing import Selection, check_selection, slice_weights, widths_of
from fedfit_core.wire import Payload, TensorForm, change_forms, check_tensors

Settings = TypeVar("Settings", bound=TrainingSettings)


@dataclass(frozen=True)
class SharedState:
    """One version: the full model, and whatever else the method carries between rounds."""

    weights: Arrays
    extras: Arrays = field(default_factory=dict)
    repairs: Arrays = field(default_factory=dict)
    """The federation's, which never change. A method need not pass them on."""


@dataclass(frozen=True)
class Update:
    payload: Payload
    report: UpdateReport
    size: float = 0
    """The root mean square of its changes."""
    staleness: int = 0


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

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        return change_forms(self.layout, selection)

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        average = PartialAverage(self.layout)
        for update in updates:
            payload = update.payload
            average.add(payload.selection, payload.arrays, update.report.images, payload.masks)
        return SharedState(average.applied_to(state.weights), state.extras)

    def at_rest(self, state: SharedState) -> SharedState:
        """Without momentum, to start again from after a rollback."""
        return state

    def sliced(self, state: SharedState, selection: Selection) -> Payload:
        ladder = self.spec.ladder
        name = repair_name(ladder.index(dict(selection))) if selection in ladder else None
        if name in state.repairs:
            widths, repair = widths_of(selection), state.repairs[name]
            arrays = repaired_slice(self.spec.blueprint, state.weights, widths, repair)
        else:
            arrays = slice_weights(self.layout, state.weights, selection)
        return Payload.of(self.layout, selection, arrays)


def server_half(spec: FederationSpec) -> ServerHalf[Any]:
    settings = method_named(spec.method).settings.model_validate(spec.settings)
    half: ServerHalf[Any] = load_part("server_halves", spec.method)(spec, settings)
    return half
