"""What defines a federation: its description for devices, and the policy of its rounds."""

import math
import unicodedata
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    StringConstraints,
    model_validator,
)

from fedfit_core.model.blueprint import Blueprint, Layout, layout_of, scaled_down
from fedfit_core.model.slicing import is_inside, resize_blueprint
from fedfit_core.model.tensors import Widths
from fedfit_core.support.classes import ClassIndex, Roster
from fedfit_core.support.records import OpenRecord, StrictRecord

JOIN_TOKEN_DAYS = 30
MOST_CLASSES = 10_000
LEAST_EPSILON, MOST_EPSILON = 0.01, 1e6
MOST_DIRECTIONS = 256


def _printable(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("must not contain control characters")
    return text


def _federation_name(name: str) -> str:
    if not (name[0].isalnum() and all(part.isalnum() or part in "._-" for part in name)):
        raise ValueError("use letters, digits, '.', '_' and '-', starting with a letter or digit")
    return name


def _from_fraction(value: object) -> object:
    if not isinstance(value, str):
        return value
    numerator, slash, denominator = value.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a share like 0.25 or 1/4") from None


Label = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=200),
    AfterValidator(_printable),
]
FederationName = Annotated[
    str, Field(min_length=1, max_length=64), AfterValidator(_federation_name)
]
MacsShare = Annotated[float, BeforeValidator(_from_fraction), Field(gt=0, le=1)]
"""Of the full model's multiply-accumulates."""


class Origin(OpenRecord):
    """Where a federation's first weights come from."""

    given: bool = False
    """By the admin. If not, they follow from the seed."""
    pretrained: bool = False
    trained: bool = False
    """Its head is too, so it predicts well before the first round."""
    repaired: bool = False
    """Each smaller size comes with a repair, and a plain slice of it is useless."""


class Privacy(OpenRecord):
    """What protects the devices' images. It is fixed at creation."""

    epsilon: float | None = Field(default=None, ge=LEAST_EPSILON, le=MOST_EPSILON)
    secure_aggregation: bool = False
    directions: int = Field(default=0, ge=0, le=MOST_DIRECTIONS)
    """With `epsilon`, how many numbers an image's features are reduced to."""

    @property
    def is_on(self) -> bool:
        return self.epsilon is not None or self.secure_aggregation

    def describe(self) -> str:
        if self.epsilon is None:
            unprotected = "none: the coordinator sees each update"
            return "secure aggregation" if self.secure_aggregation else unprotected
        noise = "added on each device"
        if self.secure_aggregation:
            noise = "shared out under secure aggregation"
        return f"differential privacy at epsilon {self.epsilon:g}, with noise {noise}"


class FederationSpec(OpenRecord):
    """Everything that a device needs to train. After creation, only its classes change."""

    format: Literal[1] = 1
    name: str
    classes: tuple[str, ...]
    blueprint: Blueprint
    ladder: tuple[dict[str, int], ...]
    method: str
    settings: dict[str, JsonValue]
    seed: int
    origin: Origin = Origin()
    privacy: Privacy = Privacy()
    sides: tuple[int, ...] = ()
    """If the ladder was searched, the rows of pixels that each rung works on."""
    roster: Roster = ()
    roster_id: str = ""
    """New with each change of the classes. Both are empty until the first."""

    @property
    def class_index(self) -> ClassIndex:
        return ClassIndex(self.classes, self.roster)

    @property
    def layout(self) -> Layout:
        return layout_of(self.blueprint)

    def rung_around(self, widths: Widths) -> int:
        """The smallest that contains these widths."""
        return max(rung for rung, own in enumerate(self.ladder) if is_inside(widths, own))

    def side_at(self, widths: Widths) -> int:
        return self.sides[self.rung_around(widths)] if self.sides else self.blueprint.image.height

    def blueprint_at(self, widths: Widths) -> Blueprint:
        return resize_blueprint(scaled_down(self.blueprint, self.side_at(widths)), widths)

    def macs(self, widths: Widths) -> int:
        return self._layout_around(widths).macs(widths)

    def macs_fraction(self, widths: Widths) -> float:
        return self.macs(widths) / self.layout.macs()

    def activations(self, widths: Widths) -> int:
        return self._layout_around(widths).activations(widths)

    def _layout_around(self, widths: Widths) -> Layout:
        return layout_of(scaled_down(self.blueprint, self.side_at(widths)))


class PolicyChange(StrictRecord):
    """What an admin may change at any time. In a request, a key left out keeps its value."""

    rounds: int | None = Field(
        default=None, ge=1, le=10**9, description="Finish after so many; by default, never"
    )
    updates_per_round: int | None = Field(
        default=None, ge=1, le=10**6, description="That close a round; by default, one a device"
    )
    quorum: int = Field(default=1, ge=1, le=10**6, description="Fewest updates that close a round")
    deadline_seconds: float = Field(
        default=300, gt=0, le=30 * 86_400, description="A round's longest wait"
    )
    over_selection: float = Field(
        default=0, ge=0, le=100, description="Spare places, as a share of updates_per_round"
    )
    max_staleness: int = Field(default=10, ge=1, le=1000, description="In asynchronous rounds")
    patience: int = Field(
        default=20,
        ge=0,
        le=10_000,
        description="With no last round, rest when so many have not lowered the loss; 0 is never",
    )
    keep_rounds: int = Field(
        default=1000, ge=0, le=10**9, description="Delete older rounds' tasks; 0 keeps them all"
    )
    clip: float = Field(
        default=5, ge=0, description="Largest change, in times the median one; 0 is no limit"
    )
    discard: float = Field(
        default=0, ge=0, description="Leave out a change past so many times the median; 0 is off"
    )
    max_weight: float = Field(
        default=5, ge=0, description="Most images counted, in times the median; 0 is no limit"
    )
    average: Literal["mean", "trimmed", "median"] = Field(
        default="mean", description="Of each coordinate"
    )
    trim: float = Field(
        default=0.2, gt=0, lt=0.5, description="The share that `trimmed` drops at each end"
    )


class Policy(PolicyChange):
    asynchronous: bool = Field(default=False, description="A late update counts in a later round")

    @model_validator(mode="after")
    def _can_close_a_round(self) -> Self:
        if self.updates_per_round is None:
            if self.asynchronous or self.over_selection:
                raise ValueError("asynchronous and over_selection need updates_per_round")
        elif self.quorum > self.updates_per_round:
            raise ValueError("the quorum cannot be above updates_per_round")
        if any(0 < factor < 1 for factor in (self.clip, self.discard, self.max_weight)):
            raise ValueError("clip, discard and max_weight are 0, or at least 1")
        return self

    @property
    def allowed_staleness(self) -> int:
        """How many rounds an update may miss and still count."""
        return self.max_staleness if self.asynchronous else 0

    @property
    def places(self) -> int | None:
        """How many devices may work at once."""
        wanted = self.updates_per_round
        return wanted and math.ceil(round(wanted * (1 + self.over_selection), 6))
