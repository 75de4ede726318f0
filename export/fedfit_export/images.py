"""The one way from an image to a model's input, for training, calibration and prediction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast, get_args

import numpy as np

from fedfit_core.model.blueprint import ImageFormat, ResizeRule
from fedfit_core.model.signals import Signal, dtype_of
from fedfit_core.support.errors import InputError
from fedfit_export.pixels import ChannelOrder, ImageLike, ImageShape, Pixels

# A square keeps 56% of a 16:9 frame, and two thirds of a 3:2 photo.
_LITTLE_KEPT = 0.6


@dataclass
class Decoder:
    """Gives upright uint8 pixels of `shape` (H, W, C). `channel_order` is that of arrays."""

    shape: ImageShape
    resize: ResizeRule = "crop"
    channel_order: ChannelOrder = "rgb"
    much_cropped: int = 0
    """How many images so far have lost much of themselves."""
    signal: Signal | None = None

    @staticmethod
    def of(image: ImageFormat, channel_order: ChannelOrder = "rgb") -> "Decoder":
        return decoder_for(image.shape, image.resize, image.signal, channel_order)

    @property
    def dtype(self) -> str:
        return dtype_of(self.signal)

    @property
    def reads_logs(self) -> bool:
        """Whether a CSV file is a recording, and not a note or a table of labels."""
        return self.signal is not None and self.signal.kind == "motion"

    def examples(self, image: ImageLike) -> Iterator[Pixels]:
        """All that there is to learn from in one file or array. A recording may give many."""
        yield self(image)

    def views(self, image: ImageLike) -> Pixels:
        """The batch whose mean answer is the prediction."""
        return self(image)[None]

    def __call__(self, image: ImageLike) -> Pixels:
        if isinstance(image, np.ndarray) and image.dtype == np.uint8:
            if image.shape == self.shape:
                return image[:, :, ::-1].copy() if self.channel_order == "bgr" else image
            if (*image.shape, 1) == self.shape:
                return image[:, :, None]
        # Late, so that a process which meets only ready arrays does not hold Pillow in memory.
        from fedfit_export.decoding import decode

        pixels, share_kept = decode(image, self.shape, self.resize, self.channel_order)
        self.much_cropped += share_kept < _LITTLE_KEPT
        return pixels

    def warnings_for(self, total: int) -> list[str]:
        """What the user should know, once so many examples have been read."""
        if 2 * self.much_cropped <= total:
            return []
        return [
            f"cropping to {self.shape[0]} x {self.shape[1]} pixels drops over "
            f"{1 - _LITTLE_KEPT:.0%} of most images ({self.much_cropped:,} of {total:,}). To keep "
            "the whole picture, create the federation with --resize pad, or with an --image-size "
            "HEIGHTxWIDTH of their shape"
        ]


def decoder_for(
    shape: ImageShape,
    resize: ResizeRule,
    signal: Signal | None,
    channel_order: ChannelOrder = "rgb",
) -> Decoder:
    if signal is None:
        return Decoder(shape, resize, channel_order)
    from fedfit_export.signals.motion import MotionDecoder
    from fedfit_export.signals.sound import SoundDecoder

    return (SoundDecoder if signal.kind == "sound" else MotionDecoder)(shape, signal=signal)


def decode_image(image: ImageLike, shape: ImageShape) -> Pixels:
    """Cropped to the centre, then scaled."""
    return Decoder(shape)(image)


def checked_order(order: object) -> ChannelOrder:
    if (lower := str(order).lower()) in get_args(ChannelOrder):
        return cast(ChannelOrder, lower)
    raise InputError(f"channel_order is 'rgb' or 'bgr', not {order!r}")
