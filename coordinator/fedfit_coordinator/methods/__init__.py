"""A method's server half: what each device gets, and how updates combine. No SQL, no HTTP."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from fedfit_core.federation import FederationSpec
from fedfit_core.layout import Widths
from fedfit_core.methods import TrainingSettings, load_part, method_named
from fedfit_core.model import Arrays, initial_model
from fedfit_core.protocol import UpdateReport
from fedfit_core.slicing import check_selection, slice_weights
from fedfit_core.wire import Payload, check_tensors, weight_forms

Settings = TypeVar("Settings", bound=TrainingSettings)


@dataclass(frozen=True)
class SharedState:
    """One version: the full model, and whatever else the method carries between rounds."""

    weights: Arrays
    extras: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class Update:
    payload: Payload
    report: UpdateReport


class ServerHalf(ABC, Generic[Settings]):
    """The defaults give every device a nested slice, and take back a change to each tensor.

    States are shared between threads: build a new one, never change one in place.
    """

    def __init__(self, spec: FederationSpec, settings: Settings) -> None:
        self.spec, self.settings, self.layout = spec, settings, spec.layout

    def initial_state(self) -> SharedState:
        return SharedState(initial_model(self.spec.blueprint, self.spec.seed).weights)

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        """The model of this size to predict with, its most useful channels first."""
        return Payload.of(self.layout, widths, slice_weights(self.layout, state.weights, widths))

    def offer(self, state: SharedState, widths: Widths, rng: np.random.Generator) -> Payload:
        """What a device of this size trains from."""
        return self.serve(state, widths)

    def check(self, update: Payload, widths: Widths) -> None:
        """Raise `InputError` unless a device that was offered this size could have sent it."""
        check_selection(update.selection, within=widths)
        check_tensors(update, weight_forms(self.layout, update.selection))

    @abstractmethod
    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState: ...


def server_half(spec: FederationSpec) -> ServerHalf[Any]:
    settings = method_named(spec.method).settings.model_validate(spec.settings)
    half: ServerHalf[Any] = load_part("server_halves", spec.method)(spec, settings)
    return half
