"""Methods are plug-ins: a declaration, a server half and a device half under one name."""

import math
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from fedfit_core.formats.encodings import EXACT
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Learner
from fedfit_core.model.blueprint import Blueprint
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import StrictRecord


def _known_precision(bits: float) -> float:
    if bits != EXACT and not 1 <= bits <= 8:
        raise ValueError(f"give 1 to 8 bits, or {EXACT} for exact values")
    return bits


Bits = Annotated[float, AfterValidator(_known_precision)]
"""About how many a weight takes on the wire."""


Schedule = Literal["cosine", "plateau", "constant"]


class TrainingSettings(StrictRecord):
    """What every method's settings include."""

    epochs: int = Field(default=1, ge=1, le=10_000, description="Passes over the images a round")
    min_steps: int = Field(
        default=16, ge=1, le=100_000, description="Devices with few images make more passes"
    )
    batch_size: int = Field(default=32, ge=2, le=4096, description="Images in one step")
    learning_rate: float = Field(default=0.05, gt=0, le=100, description="Of SGD on the device")
    body_rate: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Replaces the learning rate below the head: a step, over the tensor's own norm",
    )
    target_loss: float | None = Field(
        default=None, ge=0, description="Size each such step to bring its batch's loss down to this"
    )
    momentum: float = Field(default=0.9, ge=0, lt=1, description="Of SGD on the device")
    weight_decay: float = Field(default=5e-4, ge=0, le=1, description="Of SGD on the device")
    max_gradient_norm: float = Field(
        default=2.0, gt=0, description="A longer gradient is shortened to this"
    )
    shift: float = Field(
        default=1 / 16, ge=0, le=0.5, description="Largest random shift, as a share of the side"
    )
    flips: bool = Field(default=False, description="Mirror at random; wrong for digits and text")
    distortion: float = Field(
        default=1, ge=0, le=3, description="How far sound and motion are changed at random"
    )
    schedule: Schedule = Field(default="cosine", description="How the rates fall to the last round")
    personal_head: bool = Field(default=True, description="Refit the last layer on each device")
    fine_tuning_epochs: int = Field(
        default=0, ge=0, le=1000, description="Train the whole personal model on each device"
    )
    fine_tuning_steps: int = Field(
        default=0, ge=0, le=100_000, description="The same, but only on a device with every class"
    )
    fine_tuning_rate: float = Field(
        default=0.01, gt=0, le=100, description="The learning rate for that"
    )
    download_bits: Bits = Field(default=EXACT, description="For a weight that is sent to train")
    upload_bits: Bits = Field(default=EXACT, description="For a weight's change")
    upload_fraction: float = Field(
        default=1, gt=0, le=1, description="Of a tensor's changes, the largest share that is sent"
    )

    @model_validator(mode="after")
    def _can_leave_changes_out(self) -> Self:
        if self.upload_fraction < 1 and self.upload_bits == EXACT:
            raise ValueError("upload_fraction needs upload_bits of 1 to 8")
        return self

    @classmethod
    def defaults_for(cls, *, pretrained: bool, asynchronous: bool) -> dict[str, JsonValue]:
        """Those that differ for a pre-trained model, or in asynchronous rounds."""
        gentle: dict[str, JsonValue] = {
            "learning_rate": 0.005,
            "body_rate": 2e-4,
            "weight_decay": 0,
            "min_steps": 8,
            "schedule": "cosine",
        }
        return gentle if pretrained else {}

    def check_model(self, blueprint: Blueprint) -> None:
        """Raise `InputError` if the method cannot run on this model with these settings."""

    def learner_for(self, round_number: int, last_round: int | None) -> Learner:
        return Learner.GRADIENTS

    @property
    def learners(self) -> frozenset[Learner]:
        """All that `learner_for` can give."""
        return frozenset({Learner.GRADIENTS})

    @property
    def has_frozen_backbone(self) -> bool:
        """Statistics then never go out of date, so each version is made from all that are kept."""
        return Learner.GRADIENTS not in self.learners

    def steps_to_fine_tune(self, image_count: int, *, has_every_class: bool) -> int:
        """Fine-tuning on some of the classes makes a model forget the others."""
        if self.fine_tuning_epochs:
            return self.model_copy(update={"epochs": self.fine_tuning_epochs}).steps_for(
                image_count
            )
        return self.fine_tuning_steps if has_every_class else 0

    def steps_for(self, image_count: int) -> int:
        return max(self.min_steps, self.epochs * math.ceil(image_count / self.batch_size))


@dataclass(frozen=True)
class Method:
    """What the engine may know of a method. It never asks for the name."""

    settings: type[TrainingSettings]
    default_model: str = "cnn"
    shares_model: bool = True
    """Whether rounds train the coordinator's weights."""
    shares_statistics: bool = True
    """If not, a device that has not trained collects batch-norm statistics on its own images."""
    takes_weights: bool = True
    """Whether it can start from weights that the admin gives."""
    can_freeze: bool = True
    allows_stale_updates: bool = False
    """Whether an update still makes sense on a later version than it was trained from."""
    keeps_rungs: bool = True
    """Whether a device always holds one whole rung, so that a searched ladder suits it."""
    needs_torch: bool = True
    """False if its device half states its loss as data, so that any engine can run it."""
    sums_securely: bool = False
    """Whether it needs only the sum of its updates, each of which holds one whole rung."""

    @property
    def has_whole_model(self) -> bool:
        """Whether the coordinator alone has all that a prediction needs."""
        return self.shares_model and self.shares_statistics

    @property
    def has_frozen_backbone(self) -> bool:
        """With its default settings, for a caller that has no federation yet."""
        return self.settings.model_construct().has_frozen_backbone


@cache
def load_part(part: Literal["methods", "server_halves", "device_halves"], name: str) -> Any:
    installed = entry_points(group=f"fedfit.{part}")
    if name not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise InputError(f"unknown method {name!r}; the installed ones are: {known}")
    return installed[name].load()


def method_named(name: str) -> Method:
    method: Method = load_part("methods", name)
    return method


def settings_of(spec: FederationSpec) -> TrainingSettings:
    return method_named(spec.method).settings.model_validate(spec.settings)
