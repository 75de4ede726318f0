"""What an admin says about the model to start from."""

from typing import Literal

from fedfit_core.support.records import StrictRecord


class ModelChoice(StrictRecord):
    model: str | None = None
    """A built-in model, or `package.module:factory`."""
    weights: str | None = None
    """A safetensors file, or a name on Hugging Face."""
    pretrained: bool | None = None
    """By default: if there are weights, calibration images or used batch-norm statistics."""
    freeze: tuple[str, ...] = ()
    batch_norm: Literal["fixed", "shared"] | None = None
    """By default fixed in a pre-trained model."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
