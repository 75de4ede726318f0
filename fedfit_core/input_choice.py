"""What an admin says about a federation's input: pictures, sound or motion."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from fedfit_core.messages.federation import Label
from fedfit_core.model.blueprint import ImageFormat, ResizeRule
from fedfit_core.model.builtin import usual_format
from fedfit_core.model.operations import MAX_IMAGE_SIDE, Side
from fedfit_core.model.signals import (
    KINDS,
    MOST_CHANNELS,
    MOST_SAMPLES,
    MOST_SOUND_RATE,
    InputKind,
    Signal,
)
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import StrictRecord, validating


def _from_sides(value: object) -> object:
    """Checked here, as a union would report a mistake once for each of its forms."""
    sides = re.split("[xX\u00d7]", value) if isinstance(value, str) else value
    sides = sides if isinstance(sides, list | tuple) else [sides]
    texts = [str(side).strip().removesuffix(".0") for side in sides]
    if len(texts) not in (1, 2) or not all(
        text.isdecimal() and 1 <= int(text[:9]) <= MAX_IMAGE_SIDE for text in texts
    ):
        raise ValueError(
            f"give a side from 1 to {MAX_IMAGE_SIDE}, or a height and width like 48x96"
        )
    return tuple(map(int, texts)) if len(texts) == 2 else int(texts[0])


class InputChoice(StrictRecord):
    input: InputKind = Field(default="image", description="What the model classifies")
    image_size: Annotated[Side | tuple[Side, Side], BeforeValidator(_from_sides)] = Field(
        default=32, description="A side, or a height and a width, as in 48x96"
    )
    resize: ResizeRule = Field(default="crop", description="For another shape")
    channels: int = Field(default=3, ge=1, le=MOST_CHANNELS, description="Of an image or of motion")
    seconds: float | None = Field(
        default=None, gt=0, le=86_400, description="Of a clip (1) or a window of motion (2.56)"
    )
    rate: float | None = Field(
        default=None,
        ge=0.01,
        le=MOST_SOUND_RATE,
        description="Samples a second of sound (16000) or motion (50)",
    )
    columns: tuple[Label, ...] = Field(
        default=(), max_length=MOST_CHANNELS, description="The headings of motion's channels"
    )

    @model_validator(mode="before")
    @classmethod
    def _with_a_channel_for_each_column(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(columns := given.get("columns"), list | tuple):
            return {"channels": len(columns), **given} if columns else given
        return given

    @model_validator(mode="after")
    def _suits_the_kind(self) -> Self:
        for key, field in InputChoice.model_fields.items():
            is_idle = key not in ("input", *KINDS[self.input].choices)
            is_mono = (key, self.input, self.channels) == ("channels", "sound", 1)
            if is_idle and not is_mono and getattr(self, key) != field.default:
                raise ValueError(f"{key} has no meaning with input {self.input!r}")
        if self.input == "image" and self.channels not in (1, 3):
            raise ValueError("channels: an image has 1 or 3; for sensors, add input 'motion'")
        if self.input != "image" and self._samples() > MOST_SAMPLES:
            raise ValueError(f"seconds x rate can be at most {MOST_SAMPLES:,} samples")
        return self

    def input_format(self) -> ImageFormat:
        if self.input == "image":
            image = usual_format(self.image_size, self.channels)
            return image.model_copy(update={"resize": self.resize})
        kind = KINDS[self.input]
        channels = self.channels if "channels" in kind.choices else 1
        with validating("the input"):
            return ImageFormat(
                height=1,
                width=max(1, self._samples()),
                channels=channels,
                mean=(0,) * channels,
                std=(1,) * channels,
                signal=Signal(
                    kind=self.input,
                    rate=self._value("rate"),
                    front_end=kind.front_ends[0],
                    columns=self.columns,
                ),
            )

    def require_agreement_with(self, weights: ImageFormat) -> None:
        """Weights for a signal fix its form, so an admin can only repeat it."""
        if signal := weights.signal:
            stored = {"input": signal.kind, "rate": signal.rate, "channels": weights.channels}
            stored["seconds"] = weights.width / signal.rate
            if any(getattr(self, key) != stored[key] for key in self.model_fields_set & {*stored}):
                raise InputError(f"the weights are for {signal.describe(*weights.shape[1:])}")

    def _samples(self) -> int:
        return round(self._value("seconds") * self._value("rate"))

    def _value(self, key: str) -> float:
        return float(getattr(self, key) or KINDS[self.input].usual[key])
