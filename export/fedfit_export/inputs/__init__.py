"""Images, sound and motion. Whatever depends on the kind of input asks the model's `Modality`."""

from fedfit_core.model.blueprint import ImageFormat
from fedfit_core.model.signals import InputKind, ResizeRule, Signal, kind_of
from fedfit_export.inputs.images import ImageModality
from fedfit_export.inputs.modality import Modality
from fedfit_export.inputs.samples import ChannelOrder, SampleShape
from fedfit_export.inputs.signals.motion import MotionModality
from fedfit_export.inputs.signals.sound import SoundModality

__all__ = ["MODALITIES", "ImageModality", "Modality", "modality_for", "modality_of"]

MODALITIES: dict[InputKind, type[Modality]] = {
    "image": ImageModality,
    "sound": SoundModality,
    "motion": MotionModality,
}


def modality_of(image: ImageFormat, channel_order: ChannelOrder = "rgb") -> Modality:
    return modality_for(image.shape, image.resize, image.signal, channel_order)


def modality_for(
    shape: SampleShape,
    resize: ResizeRule,
    signal: Signal | None,
    channel_order: ChannelOrder = "rgb",
) -> Modality:
    """From the parts of the format that an exported file and a federation's status tell."""
    return MODALITIES[kind_of(signal)](shape, resize, channel_order, signal=signal)
