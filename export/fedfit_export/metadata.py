"""What an exported model says about itself."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal

from fedfit_core.model.blueprint import Model
from fedfit_core.model.signals import ResizeRule, Signal
from fedfit_core.model.tensors import Array
from fedfit_core.model.transformer import TEACHER
from fedfit_core.support.classes import ClassIndex, Roster
from fedfit_core.support.errors import FormatError, blaming
from fedfit_core.support.records import OpenRecord, validating
from fedfit_export.inputs import Modality, modality_for
from fedfit_export.inputs.samples import ChannelOrder, Samples

FORMAT = 2
INPUT = "image"
OUTPUT = "probabilities"
FAMILIARITY = "familiarity"
RESIZE_RULE = "center_crop_bilinear"

_RULES: dict[str, ResizeRule] = {
    RESIZE_RULE: "crop",
    "pad_bilinear": "pad",
    "stretch_bilinear": "stretch",
}
_FORMAT_KEY = "fedfit_format"
_PLAIN_TEXT_KEYS = ("federation", "resize", "precision")

TeacherFeatures = Callable[[Samples], Array]


def inputs_for(batch: Samples, teacher: TeacherFeatures | None) -> dict[str, Any]:
    return {INPUT: batch, TEACHER: teacher(batch)} if teacher else {INPUT: batch}


class Provenance(OpenRecord):
    classes: tuple[str, ...]
    roster: Roster = ()
    """If the federation's classes have changed, all that it has had."""
    federation: str = ""
    version: int = 0
    """The federation's version that the weights come from."""
    trained: bool = False
    personalised: bool = False
    repaired: bool = False
    """Cut on the device, with the kept channels refitted to stand in for the others."""
    precision: Literal["float32", "int8"] = "float32"


class ModelInfo(Provenance):
    resize: str = RESIZE_RULE
    image_shape: tuple[int, int, int]
    signal: Signal | None = None
    """For sound and motion, whose shape is 1 x samples x channels."""
    widths: dict[str, int]
    parameters: int
    macs: int

    @classmethod
    def of(cls, folded: Model, provenance: Provenance) -> "ModelInfo":
        return cls(
            **provenance.model_dump(),
            resize=next(n for n, rule in _RULES.items() if rule == folded.blueprint.image.resize),
            image_shape=folded.blueprint.image.shape,
            signal=folded.blueprint.image.signal,
            widths=folded.widths,
            parameters=folded.layout.parameters(),
            macs=folded.layout.macs(),
        )

    @property
    def has_teacher(self) -> bool:
        return TEACHER in self.widths

    def to_properties(self) -> dict[str, str]:
        return {_FORMAT_KEY: str(FORMAT)} | {
            key: value if key in _PLAIN_TEXT_KEYS else json.dumps(value)
            for key, value in self.model_dump(mode="json").items()
        }

    def modality(self, channel_order: ChannelOrder = "rgb") -> Modality:
        if self.resize not in _RULES:
            raise FormatError(f"its resize rule is {self.resize!r}: upgrade fedfit to read it")
        return modality_for(self.image_shape, _RULES[self.resize], self.signal, channel_order)

    @property
    def class_index(self) -> ClassIndex:
        return ClassIndex(self.classes, self.roster)

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> "ModelInfo":
        if _FORMAT_KEY not in properties:
            raise FormatError("it was not exported by fedfit")
        if properties[_FORMAT_KEY] not in map(str, range(1, FORMAT + 1)):
            raise FormatError(f"it has format {properties[_FORMAT_KEY]}: upgrade fedfit to read it")
        with blaming("its metadata is damaged", ValueError, raises=FormatError):
            values = {
                key: text if key in _PLAIN_TEXT_KEYS else json.loads(text)
                for key, text in properties.items()
                if key in cls.model_fields
            }
        with validating("its metadata is damaged", FormatError):
            return cls.model_validate(values)
