"""A method's device half: how it trains, and which model it personalises.

These modules load on devices without torch, so they import `edge_sdk.training` inside `train`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.worker.link import Link
from fedfit_core.federation import FederationSpec
from fedfit_core.layout import Widths, layout_of
from fedfit_core.methods import TrainingSettings, load_part, method_named
from fedfit_core.model import Array, Model, initial_model
from fedfit_core.protocol import Task
from fedfit_core.slicing import check_selection, resize_blueprint, widths_of
from fedfit_core.wire import Payload, check_tensors, weight_forms

Settings = TypeVar("Settings", bound=TrainingSettings)


@dataclass(frozen=True)
class Assignment:
    task: Task
    offer: Payload
    memory: Payload | None
    """What this method's last accepted round kept on the device."""
    examples: Examples
    steps: int
    link: Link
    finish_by: float = math.inf
    """On the link's clock."""


@dataclass(frozen=True)
class Effort:
    steps: int
    loss: float
    seconds: float


@dataclass(frozen=True)
class Outcome:
    update: Payload
    effort: Effort
    memory: Payload | None = None


class DeviceHalf(ABC, Generic[Settings]):
    def __init__(self, spec: FederationSpec, settings: Settings) -> None:
        self.spec, self.settings, self.layout = spec, settings, spec.layout

    @abstractmethod
    def train(self, work: Assignment) -> Outcome: ...

    def model_from(self, payload: Payload) -> Model:
        """Raises `InputError` unless the payload is a slice of the federation's model."""
        check_selection(payload.selection, within=self.layout.widths)
        check_tensors(payload, weight_forms(self.layout, payload.selection))
        widths = widths_of(payload.selection)
        return Model(resize_blueprint(self.spec.blueprint, widths), payload.arrays)

    def own_model(self, served: Payload, memory: Payload | None) -> Model | None:
        """A trained model kept on the device, to personalise instead of the served one."""
        return None

    def logit_offset(self, examples: Examples) -> Array:
        """What the personal model adds to its logits, for this device's label mix."""
        return np.zeros(len(self.spec.classes), np.float32)

    def stand_in(self, widths: Widths) -> Payload:
        """An offer to measure on, which costs what a real one of this size does."""
        model = initial_model(resize_blueprint(self.spec.blueprint, widths), seed=0)
        return Payload.of(layout_of(model.blueprint), widths, model.weights)

    def steps_to_measure(self, widths: Widths) -> int:
        """Enough steps to meet every shape that a round does."""
        return 4


def device_half(spec: FederationSpec) -> DeviceHalf[Any]:
    # A later coordinator may have settings that this release does not know.
    settings = method_named(spec.method).settings.model_validate(spec.settings, extra="ignore")
    half: DeviceHalf[Any] = load_part("device_halves", spec.method)(spec, settings)
    return half
