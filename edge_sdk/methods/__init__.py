"""A method's device half: how it trains, and which model it personalises.

These modules load on devices without torch, so they import `edge_sdk.training` inside `train`.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.worker.link import Link
from fedfit_core.errors import FormatError
from fedfit_core.federation import FederationSpec
from fedfit_core.layout import Widths, layout_of
from fedfit_core.methods import TrainingSettings, load_part, method_named
from fedfit_core.model import Array, Arrays, Model, initial_model
from fedfit_core.protocol import ModelFacts, Task
from fedfit_core.records import validating
from fedfit_core.slicing import Selection, check_selection, resize_blueprint, widths_of
from fedfit_core.wire import (
    Payload,
    check_tensors,
    check_variances,
    decode,
    size_limit,
    weight_forms,
)

if TYPE_CHECKING:
    from edge_sdk.training.network import Network
    from edge_sdk.training.trainer import Objective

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
    hold_out: Examples | None = None
    """For a method's own gates. It may be empty."""

    def opening(self, steps: int) -> "Assignment":
        """A stage before the main training, which may take up to half of the time."""
        now = self.link.now()
        return replace(self, steps=steps, finish_by=now + (self.finish_by - now) / 2)


@dataclass(frozen=True)
class Effort:
    steps: int
    loss: float
    seconds: float

    def after(self, opening: "Effort") -> "Effort":
        return replace(self, seconds=opening.seconds + self.seconds)


@dataclass(frozen=True)
class Outcome:
    update: Payload
    effort: Effort
    memory: Payload | None = None


class DeviceHalf(Generic[Settings]):
    def __init__(self, spec: FederationSpec, settings: Settings) -> None:
        self.spec, self.settings, self.layout = spec, settings, spec.layout

    def train(self, work: Assignment) -> Outcome:
        """By default, plain training of what was offered."""
        model = self.model_from(work.offer)
        trained, effort = self.fit_plainly(model, work)
        return Outcome(self.changes(work.offer.selection, model.weights, trained), effort)

    def fit_plainly(self, model: Model, work: Assignment) -> tuple[Arrays, Effort]:
        from edge_sdk.training.network import Network
        from edge_sdk.training.trainer import fit

        network = Network(model)
        effort = fit(network, work, self.settings, self.objective(network, work))
        return network.arrays(), effort

    def objective(self, network: "Network", work: Assignment) -> "Objective":
        """A function of the network, uint8 images and labels. It yields each term of the loss."""
        from edge_sdk.training.trainer import cross_entropy

        return cross_entropy

    def changes(self, selection: Selection, before: Arrays, after: Arrays) -> Payload:
        tensors = self.layout.tensors
        arrays = {name: after[name] - before[name] for name in after if not tensors[name].frozen}
        return Payload.of(self.layout, selection, arrays)

    def open_download(self, data: bytes) -> tuple[Payload, ModelFacts]:
        payload, facts = decode(data, size_limit(self.layout, self.layout.widths))
        with validating("the downloaded model", FormatError):
            return payload, ModelFacts.model_validate(facts)

    def model_from(self, payload: Payload) -> Model:
        """Raises `InputError` unless the payload is a slice of the federation's model."""
        check_selection(payload.selection, within=self.layout.widths)
        check_tensors(payload, weight_forms(self.layout, payload.selection))
        check_variances(self.layout, payload.arrays)
        widths = widths_of(payload.selection)
        return Model(resize_blueprint(self.spec.blueprint, widths), payload.arrays)

    def shared_model(self, served: Payload) -> Model:
        """What a device that has not trained predicts with."""
        return self.model_from(served)

    def own_model(self, served: Payload, memory: Payload | None) -> Model | None:
        """A trained model kept on the device, to personalise instead of the served one."""
        return None

    def logit_offset(self, examples: Examples) -> Array:
        """What the personal model adds to its logits, for this device's label mix."""
        return np.zeros(len(self.spec.classes), np.float32)

    def stand_in(self, widths: Widths) -> Payload:
        """An offer to measure on, which costs what a real one of this size does."""
        return self.served_stand_in(widths)

    def served_stand_in(self, widths: Widths) -> Payload:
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
